// The recorder. `torch.c` hears of allocations and ops, `blocks.c` and `calls.c` record them, `scripts.c`
// spares a step that repeats another most of that work, and `module.c` serves Python.
//
// Events come on any thread, with or without the GIL, and CUDA's come under its allocator's lock. So no code
// that handles one may take the GIL, and none that holds our one lock may run an op or make a Python object.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

static inline uint64_t mix(uint64_t hash, uint64_t value) {
  __uint128_t product = (__uint128_t)(hash ^ value) * 0x9E3779B97F4A7C15u;
  return (uint64_t)product + (uint64_t)(product >> 64) + 1;
}

// ---- table.c: a hash table whose keys are never 0

typedef struct {
  uint64_t key, value;
} Entry;

typedef struct {
  Entry *entries;
  size_t capacity, count;
} Table;

uint64_t table_get(const Table *table, uint64_t key);  // 0 if it is absent
bool table_set(Table *table, uint64_t key, uint64_t value);
uint64_t table_take(Table *table, uint64_t key);
void table_clear(Table *table);

// ---- arena.c: texts and stack frames, each stored once

typedef uint32_t Id;  // 0 stands for none, and for what no longer fitted

bool arena_open(size_t bytes);
void arena_close(void);
bool arena_is_full(void);
bool arena_has(Id id);
Id intern(const void *data, size_t size);
const void *interned(Id id);
Id recall(uint64_t hash);
void remember(uint64_t hash, Id id);

// ---- stacks.c: this thread's Python stack

// A stack is the id of its innermost frame. One with no file stands for an autograd node at work, and its
// caller is the stack that made the node.
typedef struct {
  uint64_t owner;  // the address of the module that is being called, or of the optimizer that steps
  Id caller, file, function;
  int32_t line;
  Id source;                        // `path:line` of the innermost frame of the user's, this one or a caller
  uint16_t is_distinct, in_module;  // the first is false if other owners share this frame
} Frame;

// What Python has told of the user's program.
typedef struct {
  const void *module_call;     // the code of `Module.__call__`
  const void *optimizer_step;  // that of the wrapper around every optimizer's `step`
  int optimizer_local;         // which of its variables is the optimizer
  Table modules;               // by address, the module whose name a module has
  bool discovering;            // modules without a name are told apart too
  bool skips_stacks;           // no stack is read, as none of those to come will be asked for
  char libraries[4096];        // parts of the paths of libraries, each ended by a 0 and all by another
} Program;

extern Program program;

const void *top_frame(void);
Id current_stack(const void *base_frame, Id base);  // the frames inside `base_frame`, on top of `base`
Id node_stack(Id maker);
uint64_t hash_of_line(void);  // of the innermost few frames: cheaper than a stack, and nearly as telling

// ---- ring.c: the records, their readers, and the lock

enum { CPU = 0, DEVICE_COUNT = 129, OTHER_DEVICE = 255 };  // device 1 is `cuda:0`
enum { MAX_DIMS = 6, MAX_SCOPES = 32, PAGE_BYTES = 4096, PAGE_OP_BYTES = 256 };

typedef enum { NOTHING, BLOCK, RESERVED, OP, NODE, RANGE, TENSOR, GRADIENT } Kind;

// `records.py` has the same layout. Times are the processor's ticks, and 0 where they are unknown.
typedef struct {
  union {
    struct {
      uint64_t time, address;
      int64_t size, level;
    } block;
    struct {
      uint64_t time;
      int64_t sequence;
      union {
        uint64_t end_time;  // of an op
        uint64_t maker;     // the thread that made a node
      };
      uint32_t length;  // in records, or 0 until it ends
      Id name;
    } call;
    struct {
      uint64_t address;
      union {
        uint32_t sizes[MAX_DIMS];
        uint64_t parameter;  // the address of a gradient's
      };
    } tensor;
  };
  union {
    Id stack;
    struct {
      uint8_t dtype, dims;
    };
  };
  uint16_t thread;
  uint8_t kind, device;
} Record;

typedef struct {
  Id op, stack;
  bool in_forward;
} Place;

// One device's peaks since a reader last looked, which are -1 until the first event.
typedef struct {
  int64_t peak, peak_reserved;
  Place place;
  uint64_t signature;  // of its events since the step began
  uint32_t moment;     // how many those are
} Gauge;

// CUDA's allocator hands out a cached block whole if the rest would be small. That rest is the block's slack.
// It depends on the cache, and so differs between steps that do the same. `capture/engine.py` has this layout
// too.
typedef struct {
  uint32_t device, moment;
  int64_t bytes;  // negative for a free
} Slack;

typedef struct Reader {
  struct Reader *next;
  bool wants_ops, wants_cpu, is_discovering, missed_block;
  uint16_t thread;     // the one that began its step
  uint64_t signature;  // of that thread's ops since
  char *page;          // a mapped file that always names the last op and its line
  Slack *slack;        // of the step's events that have any
  size_t slack_count, slack_capacity;
  Gauge gauges[DEVICE_COUNT];
} Reader;

// Which stack made an autograd node. A slot is reused after so many nodes that it is rarely still needed.
typedef struct {
  uint32_t key;
  Id stack;
} Maker;

typedef struct {
  Reader *readers;
  bool wants_ops, wants_cpu;  // whether any of them does
  bool is_following;          // a script, so that torch calls no callback
  Record *ring;
  uint64_t capacity, head, last_time;
  Maker *makers;
  size_t maker_count;
  uint64_t pass;    // it moves on with each node and each step, which end a forward pass
  Table blocks;     // the sizes of the CPU's live blocks
  Table gradients;  // the parameters of the blocks that are gradients
  Table slack;      // of CUDA's live blocks that have any
  int64_t level;    // the CPU's
  int64_t reserved[DEVICE_COUNT];
  int device_count;
} Recorder;

extern Recorder recorder;

// An op, node or other range that has begun on a thread and not ended.
typedef struct {
  const void *call;  // null if it began under a script, so that torch will not tell of its end
  Kind kind;
  uint64_t position;
  const void *base_frame;  // in a node, stacks leave out this frame and its callers
  Id base;
} Scope;

// A call of torch's dispatcher: an address in its stack frame, and one in its code.
typedef struct {
  const void *frame, *code;
} Dispatch;

typedef struct {
  uint64_t session;  // all below is void if it is from an earlier one
  uint16_t id;
  bool is_paused, has_wrapper, runs_nodes;
  int depth;
  Scope scopes[MAX_SCOPES];
  Id op, op_stack;        // of its last op
  Id node;                // the stack of its last node
  uint64_t forward_pass;  // the pass in which it last ran a forward op
  int64_t sequence;       // of its last op that had one
  Id sequence_stack;
  const void *accumulation, *parameter, *const *gradient;  // the open `AccumulateGrad`, and what it works on
  uint64_t released;                                       // the last block that Python said was freed
  // These are for scripts.
  uint64_t cue, adopted, op_position;
  Dispatch op_dispatch;
  const void *node_frame;
} Thread;

void lock(void);
void unlock(void);
Thread *this_thread(void);
Thread *enter(void);  // it takes the lock, or else gives null, as nobody is reading

// All the rest need the lock, unless they handle an event.
bool add_reader(Reader *reader, size_t bytes);
void remove_reader(Reader *reader);
void serve_readers(void);
void begin_step(Reader *reader, uint64_t seed, bool may_follow);
void reset_gauge(Gauge *gauge, int device);

static inline uint64_t now(void) { return recorder.last_time = __builtin_ia32_rdtsc(); }

static inline Record *record_at(uint64_t position) {
  return &recorder.ring[position & (recorder.capacity - 1)];
}

static inline Record *add_record(const Thread *thread, Kind kind, int device) {
  Record *record = record_at(recorder.head++);
  *record = (Record){.thread = thread->id, .kind = kind, .device = device};
  return record;
}

// ---- blocks.c: allocations and frees

// An allocation, or with negative sizes a free, and the device's levels after it.
typedef struct {
  int device;
  uint64_t address;
  int64_t size, requested, level, reserved;
  int64_t slack;
} Event;

void cpu_allocated(uint64_t address, int64_t size);
void cpu_freed(uint64_t address, bool is_expected);
void count_older(const uint64_t *addresses, const int64_t *sizes, size_t count);
void outsider_changed(uint64_t address, int64_t size);
void find_inside(const uint64_t *addresses, size_t count, bool is_thorough, char *found);
void device_changed(Event *event);
void add_gradient(const Thread *thread, int device, uint64_t address, uint64_t parameter);

// ---- calls.c: ops, autograd's nodes and other ranges

bool dispatching(Dispatch dispatch);  // whether the recorder needs its callback for this call
void call_began(const void *call);
void call_ended(const void *call);
void node_began(const void *call);
void node_ended(const void *call);
void gradient_wanted(const void *parameter, const void *const *gradient);

Place place_of(const Thread *thread);
void note_maker(Thread *thread, int64_t sequence, Id stack);
void end_scope(Thread *thread);

static inline const Scope *innermost(const Thread *thread) {
  static const Scope outside;
  return thread->depth ? &thread->scopes[thread->depth - 1] : &outside;
}

// ---- scripts.c: earlier steps, which a step can be checked against in place of being recorded

// What can be seen of a step without callbacks: a call of the dispatcher, an allocation or a free.
typedef struct {
  uint32_t hash;      // of it and of all before it
  uint32_t line;      // where Python was, if it begins an outermost op; else 0
  uint32_t position;  // how many records the step had before it
  Id op, stack;
  bool in_forward, is_block, is_gradient, in_bare_node;
} Cue;

bool scripts_open(size_t cue_capacity, size_t bytes);
void scripts_close(void);
void begin_cues(uint64_t seed, bool may_follow);
void end_cues(bool is_whole_step);
void catch_up(void);
const Cue *follow_dispatch(Thread *thread, Dispatch dispatch);
const Cue *follow_block(Thread *thread, const Event *event);
void cue_op(Thread *thread);
void cue_block(Thread *thread, Place place);
void settle(Thread *thread, bool begins_node);

// ---- torch.c: all that depends on torch's symbols and layouts

typedef struct {
  uint64_t address;
  const int64_t *sizes;
  size_t dims;
  int dtype, device;
} Tensor;

// What `layout.py` measures at load.
typedef struct {
  long sequence;        // the offset of its number in a RecordFunction
  long storage, sizes;  // offsets in a TensorImpl
  long data;            // the offset of the DataPtr in a StorageImpl
  long list_tag;        // of an IValue that holds a list
} Layout;

extern Layout layout;

const char *find_torch(void);  // the symbol that is missing, if one is
const char *hook_torch(void);
void unhook_torch(void);
void watch_ops(bool on);
void begin_measuring(int64_t sequence);
void end_measuring(void);

uint64_t torch_thread(void);
int64_t next_sequence(void);
bool in_backward(void);
const char *name_of(const void *call);
int64_t sequence_of(const void *call);
uint64_t maker_of(const void *call);
void visit_inputs(const void *call, void (*visit)(const Tensor *tensor, Thread *thread), Thread *thread);
bool read_tensor(const void *impl, Tensor *tensor);

// ---- imports.c: a library's table of the functions that it imports

typedef struct {
  const char *library, *symbol;
  void *hook, *real;
  void **slots[2];  // where the library keeps it
} Import;

bool redirect(Import *import);
void restore(Import *import);
void *find_library(const char *name);
