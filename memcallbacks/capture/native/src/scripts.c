// Spares a step that repeats an earlier one the cost of torch's callbacks, which is most of the recorder's.
//
// A script is an earlier step's records and cues. While each cue of this step is the script's next, the
// callbacks are off, and only blocks, levels and times are noted. At the first one that is not, the ring
// catches up: it gets the script's records so far, with what was noted, and recording goes on from there.
#include <stdlib.h>
#include <string.h>
#include <unwind.h>

#include "recorder.h"

_Static_assert(sizeof(Cue) >= 3 * sizeof(uint64_t), "what is noted of a block takes its cue's place");

enum { MAX_SCRIPTS = 16, MAX_ENDINGS = 64, MAX_OPEN = 2 * MAX_SCOPES };

// In a script, an allocation has for its level the parameter whose gradient it becomes, or else 0.
typedef struct {
  uint32_t seed, ending;  // the hashes before its first cue and after its last
  int64_t sequence;       // autograd's, as it began
  size_t cue_count, record_count;
  Cue *cues;
  Record records[];
} Script;

static struct {
  Script *known[MAX_SCRIPTS];  // the oldest first
  size_t count, room;
  uint32_t endings[MAX_ENDINGS];  // of the last steps that were no script's
  size_t ending_count;
  bool is_steady;  // the last step was a repeat
} scripts;

static struct {
  bool is_cueing;
  uint32_t seed, hash;
  uint16_t thread;
  int64_t sequence;
  uint64_t first, cues_before;  // the records and the cues of earlier steps
  size_t count, capacity;
  union {
    Cue *cues;
    uint64_t *noted;  // while it follows a script, which has the cues
  };
  size_t noted_count;
  const Script *script;     // until the ring has caught up with it
  uint64_t open[MAX_OPEN];  // where the scopes are that were open then
  int open_count;
  uint64_t catch_ups;
} step;

// ---- learning

static size_t size_of(size_t record_count, size_t cue_count) {
  return sizeof(Script) + record_count * sizeof(Record) + cue_count * sizeof(Cue);
}

static void forget_oldest(void) {
  scripts.room += size_of(scripts.known[0]->record_count, scripts.known[0]->cue_count);
  free(scripts.known[0]);
  memmove(scripts.known, scripts.known + 1, --scripts.count * sizeof *scripts.known);
}

bool scripts_open(size_t cue_capacity, size_t bytes) {
  scripts.room = bytes;
  step.capacity = cue_capacity;
  return (step.cues = calloc(cue_capacity, sizeof(Cue)));
}

void scripts_close(void) {
  while (scripts.count) forget_oldest();
  free(step.cues);
  memset(&scripts, 0, sizeof scripts);
  memset(&step, 0, sizeof step);
}

// A block's record comes after those of its reserved level and its gradient.
static size_t block_of(const Script *script, const Cue *cue) {
  size_t at = cue->position;
  while (script->records[at].kind != BLOCK) at++;
  return at;
}

static void mark_gradients(Script *script) {
  Table births = {0};
  for (Record *record = script->records; record < script->records + script->record_count; record++) {
    if (record->kind == BLOCK) {
      record->block.level = 0;
      table_set(&births, record->block.address, record->block.size > 0 ? (uintptr_t)record : 0);
    } else if (record->kind == GRADIENT) {
      Record *birth = (Record *)table_get(&births, record->tensor.address);
      if (birth) birth->block.level = record->tensor.parameter;
    }
  }
  table_clear(&births);
  for (Cue *cue = script->cues; cue < script->cues + script->cue_count; cue++) {
    cue->is_gradient = cue->is_block && script->records[block_of(script, cue)].block.level;
  }
}

static void learn(void) {
  size_t record_count = recorder.head - step.first, size = size_of(record_count, step.count);
  while (scripts.count && (scripts.count == MAX_SCRIPTS || size > scripts.room)) forget_oldest();
  Script *script = size <= scripts.room ? malloc(size) : NULL;
  if (!script) return;
  Cue *cues = (Cue *)(script->records + record_count);
  *script = (Script){step.seed, step.hash, step.sequence, step.count, record_count, cues};
  memcpy(script->records, record_at(step.first), record_count * sizeof(Record));
  memcpy(cues, step.cues, step.count * sizeof(Cue));
  mark_gradients(script);
  scripts.known[scripts.count++] = script;
  scripts.room -= size;
}

// Only a step that has come twice becomes a script, since with batches of changing size most never do.
static bool is_repeat(void) {
  for (size_t index = 0; index < scripts.count; index++) {
    if (scripts.known[index]->ending == step.hash) return true;
  }
  for (size_t index = 0; index < MAX_ENDINGS && index < scripts.ending_count; index++) {
    if (scripts.endings[index] == step.hash) return learn(), true;
  }
  scripts.endings[scripts.ending_count++ % MAX_ENDINGS] = step.hash;
  return false;
}

static void add_cue(Thread *thread, uint64_t key) {
  step.is_cueing &= step.count < step.capacity;
  if (!step.is_cueing) return;
  step.hash = mix(step.hash, key + thread->id);
  step.cues[step.count++] = (Cue){step.hash, .position = recorder.head - step.first};
  thread->cue = step.cues_before + step.count;
}

// The thread's last cue, if it is the last of all.
static Cue *own_cue(const Thread *thread) {
  bool is_last = step.is_cueing && step.count && thread->cue == step.cues_before + step.count;
  return is_last ? &step.cues[step.count - 1] : NULL;
}

// It includes how many nodes the step has made, so that a script's numbers are right for its follower.
static uint32_t line_of(const Thread *thread) {
  return mix(hash_of_line(), thread->id == step.thread ? next_sequence() - step.sequence : 0) | 1;
}

// The last dispatch has turned out to begin an outermost op, whose record is the last.
void cue_op(Thread *thread) {
  Cue *cue = own_cue(thread);
  if (!cue || cue->is_block) return;
  // Other threads may have added records since the dispatch. If this one has, that was another call's.
  for (uint64_t at = step.first + cue->position; at < recorder.head - 1; at++) {
    if (record_at(at)->thread == thread->id) return;
  }
  cue->position = recorder.head - 1 - step.first;
  cue->line = line_of(thread);
  cue->op = thread->op;
  cue->stack = thread->op_stack;
  cue->in_forward = thread->forward_pass == recorder.pass;
  cue->in_bare_node = cue->stack == innermost(thread)->base;
  step.hash += cue->line;
}

void cue_block(Thread *thread, Place place) {
  Cue *cue = own_cue(thread);
  if (cue)
    *cue = (Cue){cue->hash, 0, cue->position, place.op, place.stack, place.in_forward, .is_block = true};
}

// ---- catching up

static void copy_noted(const Script *script) {
  const uint64_t *noted = step.noted;
  for (const Cue *cue = script->cues; cue < script->cues + step.count; cue++) {
    if (cue->is_block) {
      Record *record = record_at(step.first + block_of(script, cue));
      record->block.address = *noted++;
      record->block.size = *noted++;
      record->block.level = *noted++;
    } else if (cue->line) {
      record_at(step.first + cue->position)->call.time = *noted++;
    }
  }
}

static void adapt_call(Record *record, Thread *maker, const Script *script, bool is_open) {
  if (record->kind == OP) record->call.end_time = 0;
  bool is_own = (record->kind == NODE ? record->call.maker : record->thread) == step.thread;
  if (is_own && record->call.sequence >= 0) {
    record->call.sequence += step.sequence - script->sequence;
    if (record->kind != NODE && recorder.is_following)
      note_maker(maker, record->call.sequence, record->stack);
  }
  if (is_open) record->call.length = 0;
}

// A tensor gets the address of the block that stands for its own. Where an older one is now is unknown.
static void adapt_tensor(Record *record, const Record *original, const Table *addresses, bool has_next) {
  bool is_freed = has_next && record->kind == GRADIENT && original[1].kind == BLOCK &&
                  original[1].block.address == original->tensor.address;
  record->tensor.address = is_freed ? record[1].block.address : table_get(addresses, record->tensor.address);
  if (!record->tensor.address) record->kind = NOTHING;
}

static size_t records_so_far(void) {
  const Script *script = step.script;
  return step.count < script->cue_count ? script->cues[step.count].position : script->record_count;
}

void catch_up(void) {
  const Script *script = step.script;
  if (!script || recorder.head - step.first > recorder.capacity) return;
  size_t count = records_so_far();
  Record *records = memcpy(record_at(step.first), script->records, count * sizeof(Record));
  for (size_t at = 0; at < count; at++) {
    if (records[at].kind != TENSOR && records[at].kind != GRADIENT) records[at].call.time = 0;
  }
  copy_noted(script);
  memcpy(step.cues, script->cues, step.count * sizeof(Cue));

  Table addresses = {0};
  Thread maker = {.id = step.thread, .sequence = -1};
  step.open_count = 0;
  for (size_t at = 0; at < count; at++) {
    Record *record = &records[at];
    const Record *original = &script->records[at];
    if (record->kind == BLOCK) {
      table_set(&addresses, original->block.address, record->block.size > 0 ? record->block.address : 0);
    } else if (record->kind == TENSOR || record->kind == GRADIENT) {
      adapt_tensor(record, original, &addresses, at + 1 < count);
    } else if (record->kind == OP || record->kind == NODE || record->kind == RANGE) {
      bool is_open = recorder.is_following && at + record->call.length >= count && step.open_count < MAX_OPEN;
      if (is_open) step.open[step.open_count++] = step.first + at;
      adapt_call(record, &maker, script, is_open);
    }
  }
  table_clear(&addresses);
  step.script = NULL;
  step.catch_ups++;
}

static void stop_following(bool catches_up) {
  recorder.head = step.first + records_so_far();
  if (catches_up) catch_up();
  recorder.is_following = false;
  serve_readers();
}

// ---- scopes that began under a script

static void adopt_scopes(Thread *thread) {
  for (int index = 0; index < step.open_count && thread->depth < MAX_SCOPES; index++) {
    const Record *record = record_at(step.open[index]);
    if (record->thread != thread->id) continue;
    Scope scope = {NULL, record->kind, step.open[index], innermost(thread)->base_frame,
                   innermost(thread)->base};
    if (scope.kind == NODE) {
      scope.base_frame = thread->node_frame;
      scope.base = thread->node = record->stack;
    }
    thread->scopes[thread->depth++] = scope;
  }
  thread->sequence = -1;
}

typedef struct {
  uintptr_t frame, function;
  bool is_found;
} FrameSearch;

static _Unwind_Reason_Code check_frame(struct _Unwind_Context *context, void *argument) {
  FrameSearch *search = argument;
  if (_Unwind_GetCFA(context) > search->frame) return _URC_END_OF_STACK;  // the last one held the address
  search->is_found = _Unwind_GetRegionStart(context) == search->function;
  return _URC_NO_REASON;
}

static bool is_running(Dispatch dispatch) {
  void *function = _Unwind_FindEnclosingFunction((void *)dispatch.code);
  FrameSearch search = {(uintptr_t)dispatch.frame, (uintptr_t)function, false};
  _Unwind_Backtrace(check_frame, &search);
  return search.is_found;
}

static bool is_open(const Thread *thread, const Scope *scope, bool begins_node) {
  if (scope->position < step.first || recorder.head - scope->position > recorder.capacity) return false;
  if (scope->kind == OP) return scope->position == thread->op_position && is_running(thread->op_dispatch);
  if (scope->kind == NODE) return !begins_node && in_backward();
  Id stack = current_stack(scope->base_frame, scope->base), wanted = record_at(scope->position)->stack;
  while (stack && stack != wanted) stack = ((const Frame *)interned(stack))->caller;
  return stack == wanted;
}

// Ends those of them that are over, since torch will not tell.
void settle(Thread *thread, bool begins_node) {
  bool is_new = thread->adopted != step.catch_ups;
  thread->adopted = step.catch_ups;
  while (thread->depth && !innermost(thread)->call &&
         (is_new || !is_open(thread, innermost(thread), begins_node))) {
    end_scope(thread);
  }
  if (!is_new) return;
  adopt_scopes(thread);
  settle(thread, begins_node);
}

// ---- following

// The next cue of any script that has matched so far, if it matches too. Else the step is on its own.
static const Cue *follow(Thread *thread, uint64_t key) {
  uint32_t hash = mix(step.hash, key + thread->id);
  const Script *script = step.script;
  for (size_t index = 0;; script = scripts.known[index++]) {
    const Cue *cue = &script->cues[step.count];
    if (step.count < script->cue_count && cue->hash == hash && (!cue->line || cue->line == line_of(thread))) {
      step.script = script;
      step.hash = hash + cue->line;
      step.count++;
      __builtin_prefetch(cue + 8);  // the step's own work has pushed the script out of the cache
      return cue;
    }
    if (index == scripts.count) break;
  }
  stop_following(true);
  return NULL;
}

const Cue *follow_dispatch(Thread *thread, Dispatch dispatch) {
  // What other threads run comes in no fixed order.
  bool has_cues = thread->id == step.thread || thread->runs_nodes;
  const Cue *cue = has_cues && recorder.is_following ? follow(thread, (uintptr_t)dispatch.code) : NULL;
  if (cue && cue->line) {
    step.noted[step.noted_count++] = now();
    thread->op_dispatch = dispatch;
    thread->op_position = step.first + cue->position;
    thread->forward_pass = cue->in_forward ? recorder.pass : 0;
    if (cue->in_bare_node) thread->node_frame = top_frame();
  } else if (!recorder.is_following) {
    if (dispatch.frame >= thread->op_dispatch.frame) thread->op_position = 0;  // it is not inside that op
    settle(thread, false);
    if (has_cues) add_cue(thread, (uintptr_t)dispatch.code);
  }
  return cue;
}

const Cue *follow_block(Thread *thread, const Event *event) {
  uint64_t key = mix(mix(0, event->requested), event->reserved + event->device), address = event->address;
  const Cue *cue = recorder.is_following ? follow(thread, key) : NULL;
  if (!cue) return add_cue(thread, key), NULL;
  step.noted[step.noted_count++] = address;
  step.noted[step.noted_count++] = event->size;
  step.noted[step.noted_count++] = event->level;
  if (cue->is_gradient) {
    table_set(&recorder.gradients, address, step.script->records[block_of(step.script, cue)].block.level);
  }
  return cue;
}

void begin_cues(uint64_t seed, bool may_follow) {
  step.is_cueing = true;
  step.seed = step.hash = seed;
  step.thread = torch_thread();
  step.sequence = next_sequence();
  step.first = recorder.head;
  step.cues_before += step.count;
  step.count = step.noted_count = step.open_count = 0;
  step.script = NULL;
  for (size_t index = 0; may_follow && scripts.is_steady && index < scripts.count; index++) {
    if (scripts.known[index]->seed == step.seed) step.script = scripts.known[index];
  }
  recorder.is_following = step.script;
  serve_readers();
}

void end_cues(bool is_whole_step) {
  // A step that followed its script to the end catches up only if its records are asked for.
  if (recorder.is_following) stop_following(!is_whole_step || step.count < step.script->cue_count);
  if (is_whole_step) scripts.is_steady = step.is_cueing && is_repeat();
  step.is_cueing = false;
}
