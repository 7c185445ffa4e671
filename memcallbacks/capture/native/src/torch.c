// All that the recorder assumes of torch: its symbols, and the layouts of its objects.
//
// It includes none of torch's headers, so one build serves every torch. `layout.py` measures the offsets that
// differ between releases, and `self_test.py` checks the rest.
#include <dlfcn.h>
#include <string.h>

#include "recorder.h"

Layout layout;

#define FIELD(type, object, offset) (*(type const *)((const char *)(object) + (offset)))

// ---- torch's types

typedef struct {
  int8_t type, index;
} Device;

typedef struct {
  void *data, *owner[2];
  Device device;
} DataPtr;

typedef struct {
  size_t dims;
  union {
    const int64_t *outside;
    int64_t inside[5];
  };
} SizesAndStrides;

typedef struct {
  const void *payload;
  uint32_t tag;
} IValue;

typedef struct {
  void *methods, *references;
  const IValue *begin, *end;
} ListImpl;

// A RecordFunction, from its sequence number on.
typedef struct {
  int64_t sequence;
  const IValue *inputs;
  size_t input_count;
  void *keyword_inputs[7], *outputs[3];
  uint64_t forward_thread;
} CallFields;

// C++ returns a `unique_ptr` or an `optional` through a hidden first argument, which is spelled out here.
typedef void *Start(void **context, const void *call);
typedef void End(const void *call, void *context);

typedef struct {
  Start *start;
  End *end;
  double probability;
  bool scopes[10], needs_inputs, needs_outputs, needs_ids;
} Callback;

// An `optional<StepCallbacks>`: the callbacks that one call will have.
typedef struct {
  void *callbacks;
  uint32_t count, capacity;
  void *first_callbacks[8];
  uint64_t thread, flags;
  bool has_value;
} StepCallbacks;

enum { TORCH_CPU, TORCH_CUDA };
enum { FUNCTION_SCOPE, NODE_SCOPE };
enum { TENSOR_TAG = 1 };

// ---- torch's functions

static uint64_t (*add_callback)(Callback callback);
static void (*remove_callback)(uint64_t handle);
static const char *(*get_name)(const void *call);
static uint64_t (*get_thread)(void);
static uint64_t (*peek_sequence)(void);
static int (*get_graph_task)(void);
static int32_t (*get_dtype)(const void *const *tensor, int32_t *dtype);

const char *find_torch(void) {
  const struct {
    void *function;
    const char *symbol;
  } wanted[] = {
      {&add_callback, "_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE"},
      {&remove_callback, "_ZN2at14removeCallbackEm"},
      {&get_name, "_ZNK2at14RecordFunction4nameEv"},
      {&get_thread, "_ZN2at14RecordFunction15currentThreadIdEv"},
      {&peek_sequence, "_ZN2at15sequence_number4peekEv"},
      {&get_graph_task, "_ZN5torch8autograd25get_current_graph_task_idEv"},
      {&get_dtype, "aoti_torch_get_dtype"},
  };
  void *library = find_library("libtorch_cpu.so");
  if (!library) return "libtorch_cpu.so";
  for (size_t index = 0; index < sizeof wanted / sizeof *wanted; index++) {
    void *function = dlsym(library, wanted[index].symbol);
    if (!function) return wanted[index].symbol;
    memcpy(wanted[index].function, &function, sizeof function);
  }
  return NULL;
}

// ---- reading

static const CallFields *fields_of(const void *call) { return &FIELD(CallFields, call, layout.sequence); }

uint64_t torch_thread(void) { return get_thread(); }

int64_t next_sequence(void) { return peek_sequence(); }

bool in_backward(void) { return get_graph_task() != -1; }

const char *name_of(const void *call) { return get_name(call); }

int64_t sequence_of(const void *call) { return fields_of(call)->sequence; }

uint64_t maker_of(const void *call) { return fields_of(call)->forward_thread; }

static int number_of(Device device) {
  if (device.type == TORCH_CPU) return CPU;
  return device.type == TORCH_CUDA && device.index >= 0 ? 1 + device.index : OTHER_DEVICE;
}

// It reads plain memory, as `data_ptr()` can throw, or copy a copy-on-write tensor.
bool read_tensor(const void *impl, Tensor *tensor) {
  const void *storage = FIELD(void *, impl, layout.storage);
  if (!storage) return false;
  const DataPtr *data = &FIELD(DataPtr, storage, layout.data);
  const SizesAndStrides *shape = &FIELD(SizesAndStrides, impl, layout.sizes);
  int32_t dtype = 0;
  get_dtype(&impl, &dtype);
  const int64_t *sizes = shape->dims > 5 ? shape->outside : shape->inside;
  *tensor = (Tensor){(uintptr_t)data->data, sizes, shape->dims, dtype, number_of(data->device)};
  return true;
}

void visit_inputs(const void *call, void (*visit)(const Tensor *, Thread *), Thread *thread) {
  const CallFields *fields = fields_of(call);
  for (size_t index = 0; index < fields->input_count; index++) {
    const IValue *input = &fields->inputs[index];
    const ListImpl *list = input->tag == layout.list_tag ? input->payload : NULL;
    for (const IValue *each = list ? list->begin : input; each < (list ? list->end : input + 1); each++) {
      Tensor tensor;
      if (each->tag == TENSOR_TAG && read_tensor(each->payload, &tensor)) visit(&tensor, thread);
    }
  }
}

// ---- hooks, each of which calls the real function too, so that torch's profiler sees what it always saw

enum { NEW, DELETE, MAPPED, GRADIENT_SLOT, DISPATCH, PYTHON_DISPATCH, NEW_RANGE, CUDA };
enum { ROUNDING = CUDA + 1, OLD_ROUNDING, IMPORT_COUNT };
static Import imports[IMPORT_COUNT];

#define REAL(hook, import) ((__typeof__(hook) *)imports[import].real)

static void on_new(void *reporter, void *address, size_t size) {
  if (size) cpu_allocated((uintptr_t)address, size);
  REAL(on_new, NEW)(reporter, address, size);
}

static void on_delete(void *reporter, void *address) {
  cpu_freed((uintptr_t)address, true);
  REAL(on_delete, DELETE)(reporter, address);
}

// Shared memory, such as a batch from a loader's worker.
static void on_mapped(void *address, int64_t size, size_t level, size_t reserved, Device device) {
  if (address && size > 0) cpu_allocated((uintptr_t)address, size);
  if (address && size < 0) cpu_freed((uintptr_t)address, false);
  REAL(on_mapped, MAPPED)(address, size, level, reserved, device);
}

// CUDA's allocator reports the block's size alone. But first it asks how to round a request of 512 B or more.
static __thread int64_t requested;

static size_t on_rounding(size_t size) { return REAL(on_rounding, ROUNDING)(requested = size); }

static size_t on_old_rounding(size_t size) { return REAL(on_old_rounding, OLD_ROUNDING)(requested = size); }

static void on_cuda(void *address, int64_t size, size_t level, size_t reserved, Device device) {
  Event event = {number_of(device), (uintptr_t)address, size, size, level, reserved};
  if (size > 0) {
    if (requested && requested < size) event.requested = requested;
    requested = 0;
  }
  if (size && event.device != CPU && event.device != OTHER_DEVICE) device_changed(&event);
  REAL(on_cuda, CUDA)(address, size, level, reserved, device);
}

// `AccumulateGrad` asks for the place of a parameter's gradient, and then fills it.
static const void *const *on_gradient_slot(void *parameter) {
  const void *const *gradient = REAL(on_gradient_slot, GRADIENT_SLOT)(parameter);
  gradient_wanted(parameter, gradient);
  return gradient;
}

static void *on_call(void **context, const void *call) {
  call_began(call);
  *context = NULL;
  return context;
}

static void *on_node(void **context, const void *call) {
  node_began(call);
  *context = NULL;
  return context;
}

static void on_call_end(const void *call, void *context) { call_ended(call); }

static void on_node_end(const void *call, void *context) { node_ended(call); }

// Every op and node asks for its callbacks. One puts it on torch's slow path, so ours is taken away from
// those that need none, such as the three ops in four that run inside another.
static StepCallbacks *on_dispatch(StepCallbacks *found, uint8_t scope) {
  bool is_wanted = dispatching((Dispatch){found, __builtin_return_address(0)});
  REAL(on_dispatch, DISPATCH)(found, scope);
  bool is_only_ours = found->has_value && found->count == 1 && found->first_callbacks[0] == (void *)on_call;
  if (is_only_ours && found->callbacks == found->first_callbacks && !is_wanted) found->has_value = false;
  return found;
}

// Other ranges ask in another way, which returns no `optional`.
static void *on_range(void *found, uint8_t scope) {
  dispatching((Dispatch){__builtin_frame_address(0), __builtin_return_address(0)});
  return REAL(on_range, NEW_RANGE)(found, scope);
}

#define REPORT "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"
#define DIVISIONS "24roundup_power2_divisionsEm"
#define CALLBACKS "_ZN2at27getStepCallbacksUnlessEmptyENS_11RecordScopeE"

static Import imports[IMPORT_COUNT] = {
    [NEW] = {"libc10.so", "_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm", on_new},
    [DELETE] = {"libc10.so", "_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv", on_delete},
    [MAPPED] = {"libtorch_cpu.so", REPORT, on_mapped},
    [GRADIENT_SLOT] = {"libtorch_cpu.so", "_ZN3c1010TensorImpl12mutable_gradEv", on_gradient_slot},
    [DISPATCH] = {"libtorch_cpu.so", CALLBACKS, on_dispatch},
    [PYTHON_DISPATCH] = {"libtorch_python.so", CALLBACKS, on_dispatch},
    [NEW_RANGE] = {"libtorch_cpu.so", "_ZN2at16getStepCallbacksENS_11RecordScopeE", on_range},
    [CUDA] = {"libc10_cuda.so", REPORT, on_cuda},
    [ROUNDING] = {"libc10_cuda.so", "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig" DIVISIONS,
                  on_rounding},
    [OLD_ROUNDING] = {"libc10_cuda.so", "_ZN3c104cuda20CUDACachingAllocator19CUDAAllocatorConfig" DIVISIONS,
                      on_old_rounding},
};

const char *hook_torch(void) {
  for (int index = 0; index < IMPORT_COUNT; index++) {
    // With no hook on rounding, steps only repeat each other less often.
    bool is_optional = index > CUDA || (index == CUDA && !find_library(imports[CUDA].library));
    if (!redirect(&imports[index]) && !is_optional) return imports[index].symbol;
  }
  return NULL;
}

void unhook_torch(void) {
  for (int index = 0; index < IMPORT_COUNT; index++) restore(&imports[index]);
}

static uint64_t add(Start *start, End *end, int scope) {
  Callback callback = {start, end, .probability = 1, .needs_inputs = scope == FUNCTION_SCOPE};
  callback.scopes[scope] = true;
  return add_callback(callback);
}

void watch_ops(bool on) {
  static uint64_t calls, nodes;
  if (on && !calls) {
    calls = add(on_call, on_call_end, FUNCTION_SCOPE);
    nodes = add(on_node, on_node_end, NODE_SCOPE);
  } else if (!on && calls) {
    remove_callback(calls);
    remove_callback(nodes);
    calls = nodes = 0;
  }
}

// ---- measuring a RecordFunction

static __thread int64_t awaited_sequence;
static uint64_t measuring[2];

static void *find_sequence(void **context, const void *call) {
  for (long offset = 0; awaited_sequence && !layout.sequence && offset < 384; offset += 8) {
    // The number alone could be a stale copy in unused room, as it is in torch 2.7.
    const CallFields *fields = &FIELD(CallFields, call, offset);
    if (fields->sequence == awaited_sequence && fields->forward_thread == get_thread())
      layout.sequence = offset;
  }
  *context = NULL;
  return context;
}

static void *find_list_tag(void **context, const void *call) {
  if (awaited_sequence && layout.sequence && !strcmp(name_of(call), "aten::cat")) {
    if (fields_of(call)->input_count == 2) layout.list_tag = fields_of(call)->inputs[0].tag;
  }
  *context = NULL;
  return context;
}

// Until `end_measuring`, this thread is to run a node with that number, and then `torch.cat`.
void begin_measuring(int64_t sequence) {
  awaited_sequence = sequence;
  measuring[0] = add(find_sequence, NULL, NODE_SCOPE);
  measuring[1] = add(find_list_tag, NULL, FUNCTION_SCOPE);
}

void end_measuring(void) {
  awaited_sequence = 0;
  remove_callback(measuring[0]);
  remove_callback(measuring[1]);
}
