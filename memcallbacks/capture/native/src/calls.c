// Records outermost ops with their inputs, autograd's nodes, and other ranges such as compiled regions.
#include <string.h>

#include "recorder.h"

static Id stack_of(const Thread *thread) {
  return current_stack(innermost(thread)->base_frame, innermost(thread)->base);
}

Place place_of(const Thread *thread) {
  bool in_op = innermost(thread)->kind == OP, in_forward = thread->forward_pass == recorder.pass;
  return (Place){in_op ? thread->op : 0, in_op ? thread->op_stack : stack_of(thread), in_forward};
}

// ---- which op made a node

static Maker *slot_of(uint16_t thread, int64_t sequence, uint32_t *key) {
  *key = sequence + thread * 0x9E3779B9u;
  return &recorder.makers[*key & (recorder.maker_count - 1)];
}

// An op has the number of the next node, so it made all up to the number of the op after it.
void note_maker(Thread *thread, int64_t sequence, Id stack) {
  int64_t made = thread->sequence < 0 ? 0 : sequence - thread->sequence;
  for (int64_t back = made > 0 && made < (int64_t)recorder.maker_count ? made - 1 : 0; back >= 0; back--) {
    uint32_t key;
    Maker *slot = slot_of(thread->id, sequence - back, &key);
    *slot = (Maker){key, back ? thread->sequence_stack : stack};
  }
  thread->sequence = sequence;
  thread->sequence_stack = stack;
}

static Id find_maker(uint16_t thread, int64_t sequence) {
  uint32_t key;
  const Maker *slot = slot_of(thread, sequence, &key);
  return slot->key == key ? slot->stack : 0;
}

// ---- ops and ranges

// As `classify` in `events/model.py`: `aten::add` is an op, and `torch::autograd::CopySlices` is not.
static Kind kind_of(const char *name) {
  if (!strncmp(name, "aten::", 6)) return OP;
  // The engine's range around a node also holds its hooks, and the frees of what it saved.
  if (!strncmp(name, "autograd::engine::evaluate_function", 35)) return NODE;
  size_t length = strcspn(name, ": /.");
  bool is_op = length && !strncmp(name + length, "::", 2) && strncmp(name, "torch::", 7) &&
               strncmp(name, "autograd::", 10) && strncmp(name, "profiler::", 10);
  return is_op ? OP : RANGE;
}

static void add_input(const Tensor *tensor, Thread *thread) {
  if (tensor->device == OTHER_DEVICE) return;
  bool is_empty = false, fits = tensor->dims <= MAX_DIMS;
  for (size_t dim = 0; dim < tensor->dims; dim++) {
    is_empty |= !tensor->sizes[dim];
    fits &= (uint64_t)tensor->sizes[dim] <= UINT32_MAX;
  }
  if (!tensor->address) {  // a wrapper such as DTensor: the ops inside this one get its data
    thread->has_wrapper |= !is_empty;
    return;
  }
  Record *record = add_record(thread, TENSOR, tensor->device);
  record->tensor.address = tensor->address;
  record->dtype = tensor->dtype;
  record->dims = fits ? tensor->dims : UINT8_MAX;
  for (size_t dim = 0; fits && dim < tensor->dims; dim++) record->tensor.sizes[dim] = tensor->sizes[dim];
}

// The op's first letter is written last, so that a kill leaves either all or nothing.
static void write_page(char *page, const char *op, const char *source) {
  size_t length = strnlen(op, PAGE_OP_BYTES - 1);
  page[0] = 0;
  __atomic_signal_fence(__ATOMIC_SEQ_CST);
  strcpy(page + PAGE_OP_BYTES, source);
  memcpy(page + 1, op + 1, length - 1);
  page[length] = 0;
  __atomic_signal_fence(__ATOMIC_SEQ_CST);
  page[0] = op[0];
}

static void begin_op(Thread *thread, Id name, Id stack) {
  thread->op = name;
  thread->op_stack = stack;
  thread->has_wrapper = false;
  Id source = stack ? ((const Frame *)interned(stack))->source : 0;
  for (Reader *reader = recorder.readers; reader; reader = reader->next) {
    bool is_own = reader->thread == thread->id;
    if (is_own) reader->signature = mix(reader->signature, (uint64_t)name << 32 | stack);
    // Another thread that runs none of the user's code, such as the one that pins memory, is of no interest.
    if (reader->page && name && (is_own || source))
      write_page(reader->page, interned(name), interned(source));
  }
}

bool dispatching(Dispatch dispatch) {
  Thread *thread = enter();
  if (!thread) return false;
  const Cue *cue = thread->is_paused ? NULL : follow_dispatch(thread, dispatch);
  if (cue && cue->line) begin_op(thread, cue->op, cue->stack);
  bool is_wanted = !cue && (innermost(thread)->kind == OP ? thread->has_wrapper : !thread->is_paused);
  unlock();
  return is_wanted;
}

static Record *record_of(const Scope *scope) {
  return recorder.head - scope->position <= recorder.capacity ? record_at(scope->position) : NULL;
}

static void begin_scope(Thread *thread, const void *call, Kind kind, const char *name) {
  Scope scope = {call, kind, recorder.head, innermost(thread)->base_frame, innermost(thread)->base};
  Record *record = add_record(thread, kind, CPU);
  record->call.time = now();
  record->call.name = intern(name, strlen(name));
  int64_t sequence = record->call.sequence = sequence_of(call);
  if (kind == NODE) {
    scope.base_frame = top_frame();
    scope.base = record->stack = thread->node;
    thread->runs_nodes = true;
    recorder.pass++;
  } else {
    record->stack = stack_of(thread);
    bool in_module = record->stack && ((const Frame *)interned(record->stack))->in_module;
    bool made_node = thread->sequence >= 0 && sequence > thread->sequence;
    if (!scope.base && (in_module || made_node)) thread->forward_pass = recorder.pass;
    if (sequence >= 0) note_maker(thread, sequence, record->stack);
  }
  thread->scopes[thread->depth++] = scope;
  if (kind == OP) {
    begin_op(thread, record->call.name, record->stack);
    cue_op(thread);
    visit_inputs(call, add_input, thread);
  }
}

void end_scope(Thread *thread) {
  const Scope *scope = &thread->scopes[--thread->depth];
  Record *record = record_of(scope);
  if (!record) return;
  record->call.length = recorder.head - scope->position;
  if (scope->kind == OP && scope->call) record->call.end_time = now();
}

void call_began(const void *call) {
  const char *name = name_of(call);
  Kind kind = kind_of(name);
  Thread *thread = enter();
  if (!thread) return;
  if (!recorder.is_following && !thread->is_paused) {
    settle(thread, kind == NODE);
    if (innermost(thread)->kind != OP) {
      if (thread->depth < MAX_SCOPES) begin_scope(thread, call, kind, name);
    } else if (thread->has_wrapper) {
      visit_inputs(call, add_input, thread);
    }
  }
  unlock();
}

void call_ended(const void *call) {
  Thread *thread = enter();
  if (!thread) return;
  int depth = thread->depth;
  while (depth && thread->scopes[depth - 1].call != call) depth--;
  while (depth && thread->depth >= depth) end_scope(thread);
  unlock();
}

// ---- nodes, whose own range lies inside the engine's, and alone has their number

void node_began(const void *call) {
  Thread *thread = enter();
  if (!thread) return;
  Scope *scope = innermost(thread)->kind == NODE ? &thread->scopes[thread->depth - 1] : NULL;
  Record *record = scope && !recorder.is_following ? record_of(scope) : NULL;
  if (record && !record->call.maker) {
    int64_t sequence = record->call.sequence = sequence_of(call);
    record->call.maker = (uint16_t)maker_of(call);
    // A gradient is accumulated right after the node that made it, and has no number of its own.
    if (sequence >= 0 || !thread->node) {
      Id maker = find_maker(maker_of(call), sequence);
      thread->node = node_stack(maker ? maker : current_stack(NULL, 0));
    }
    scope->base = record->stack = thread->node;
    thread->accumulation = strcmp(name_of(call), "torch::autograd::AccumulateGrad") ? NULL : call;
    thread->parameter = NULL;
  }
  unlock();
}

// The node holds its parameter, so both pointers are good until it ends.
void gradient_wanted(const void *parameter, const void *const *gradient) {
  Thread *thread = this_thread();
  if (thread->accumulation && !thread->parameter) {
    thread->parameter = parameter;
    thread->gradient = gradient;
  }
}

void node_ended(const void *call) {
  Thread *thread = this_thread();
  if (thread->accumulation != call) return;
  thread->accumulation = NULL;
  Tensor parameter, gradient;
  if (!thread->parameter || !read_tensor(thread->parameter, &parameter) || !parameter.address) return;
  if (!read_tensor(*thread->gradient, &gradient) || !gradient.address || gradient.device == OTHER_DEVICE)
    return;
  if (!enter()) return;
  if (!recorder.is_following && (gradient.device != CPU || recorder.wants_cpu)) {
    table_set(&recorder.gradients, gradient.address, parameter.address);
    add_gradient(thread, gradient.device, gradient.address, parameter.address);
  }
  unlock();
}
