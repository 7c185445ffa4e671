// The ring of records, the readers that share it, and the lock that guards everything.
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "recorder.h"

_Static_assert(sizeof(Record) == 40 && sizeof(Slack) == 16, "Python reads these layouts");

Recorder recorder;

static __thread Thread self;
static uint64_t session;
static bool is_locked;

void lock(void) {
  while (__atomic_exchange_n(&is_locked, true, __ATOMIC_ACQUIRE)) sched_yield();
}

void unlock(void) { __atomic_store_n(&is_locked, false, __ATOMIC_RELEASE); }

Thread *this_thread(void) { return &self; }

Thread *enter(void) {
  Thread *thread = &self;
  lock();
  if (!recorder.readers) {
    unlock();
    return NULL;
  }
  if (thread->session != session) *thread = (Thread){session, torch_thread(), .sequence = -1};
  return thread;
}

static bool open_ring(size_t bytes) {
  // Of 64 parts the ring gets 40, the arena 10, scripts 12, makers 1 and a reader's slack 1. A page counts
  // once it is used.
  size_t part = (size_t)1 << (63 - __builtin_clzl(bytes / 64));
  recorder = (Recorder){.capacity = part, .maker_count = part / sizeof(Maker), .pass = 1, .device_count = 1};
  recorder.ring = calloc(recorder.capacity, sizeof(Record));
  recorder.makers = calloc(recorder.maker_count, sizeof(Maker));
  session++;
  return recorder.ring && recorder.makers && arena_open(10 * part) &&
         scripts_open(3 * part / sizeof(Cue), 9 * part);
}

static void close_ring(void) {
  free(recorder.ring);
  free(recorder.makers);
  table_clear(&recorder.blocks);
  table_clear(&recorder.gradients);
  table_clear(&recorder.slack);
  table_clear(&program.modules);
  arena_close();
  scripts_close();
  recorder = (Recorder){0};
}

// Does what the readers want now, after any change to them.
void serve_readers(void) {
  recorder.wants_ops = recorder.wants_cpu = program.discovering = false;
  for (const Reader *reader = recorder.readers; reader; reader = reader->next) {
    recorder.wants_ops |= reader->wants_ops;
    recorder.wants_cpu |= reader->wants_cpu;
    program.discovering |= reader->is_discovering;
  }
  if (!recorder.wants_cpu) {
    table_clear(&recorder.blocks);
    recorder.level = 0;
  }
  watch_ops(recorder.wants_ops && !recorder.is_following);
}

void reset_gauge(Gauge *gauge, int device) {
  *gauge = (Gauge){device == CPU ? recorder.level : -1, -1, .signature = gauge->signature, gauge->moment};
}

bool add_reader(Reader *reader, size_t bytes) {
  if (!recorder.readers && !open_ring(bytes)) {
    close_ring();
    return false;
  }
  reader->slack = malloc(recorder.capacity);
  reader->slack_capacity = reader->slack ? recorder.capacity / sizeof(Slack) : 0;
  end_cues(false);  // a script knows the steps of one reader only
  for (int device = 0; device < DEVICE_COUNT; device++) reset_gauge(&reader->gauges[device], device);
  reader->next = recorder.readers;
  recorder.readers = reader;
  serve_readers();
  return true;
}

void remove_reader(Reader *reader) {
  Reader **link = &recorder.readers;
  while (*link != reader) link = &(*link)->next;
  *link = reader->next;
  free(reader->slack);
  if (!recorder.readers) close_ring();
  serve_readers();
}

void begin_step(Reader *reader, uint64_t seed, bool may_follow) {
  reader->signature = seed;
  reader->slack_count = 0;
  for (int device = 0; device < recorder.device_count; device++) {
    reader->gauges[device].signature = reader->gauges[device].moment = recorder.reserved[device] = 0;
  }
  recorder.pass++;
  if (recorder.readers->next) return;
  // A reader that is alone skips to the ring's start, so that all its steps use the same few pages.
  recorder.head = (recorder.head | (recorder.capacity - 1)) + 1;
  if (reader->wants_ops) begin_cues(seed, may_follow);
}
