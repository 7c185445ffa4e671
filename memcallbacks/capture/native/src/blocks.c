// Records allocations and frees, and keeps every reader's peaks.
#include "recorder.h"

enum { CUDA_UNIT = 512 };             // every block is a multiple of it
enum { QUICKLY_SEARCHED = 1 << 16 };  // slots, which any step can afford to pass over

void add_gradient(const Thread *thread, int device, uint64_t address, uint64_t parameter) {
  Record *record = add_record(thread, GRADIENT, device);
  record->tensor.address = address;
  record->tensor.parameter = parameter;
}

// The signature leaves out the slack, unless there is no room to note it.
static void sign(Reader *reader, Gauge *gauge, const Event *event, Place place) {
  bool has_room = reader->slack_count < reader->slack_capacity;
  uint64_t where = (uint64_t)place.op << 32 | (event->size > 0 ? place.stack : 0);
  gauge->signature = mix(gauge->signature, mix(mix(0, has_room ? event->requested : event->size), where));
  gauge->moment++;
  if (event->slack && has_room) {
    reader->slack[reader->slack_count++] = (Slack){event->device, gauge->moment, event->slack};
  }
}

static void update_gauges(const Event *event, Place place) {
  for (Reader *reader = recorder.readers; reader; reader = reader->next) {
    Gauge *gauge = &reader->gauges[event->device];
    sign(reader, gauge, event, place);
    if (event->reserved > gauge->peak_reserved) gauge->peak_reserved = event->reserved;
    if (gauge->peak < 0) gauge->peak = event->level - event->size;
    if (event->level > gauge->peak) {
      gauge->peak = event->level;
      gauge->place = recorder.wants_ops ? place : place_of(this_thread());
    }
  }
}

static void add_block(Thread *thread, const Event *event) {
  int device = event->device;
  int64_t reserved = event->reserved;
  Place place = {0};
  // A gradient is often freed in a later step than made it, which needs its name as well.
  uint64_t parameter = event->size < 0 ? table_take(&recorder.gradients, event->address) : 0;
  const Cue *cue = follow_block(thread, event);
  if (cue) {
    place = (Place){cue->op, cue->stack, cue->in_forward};
  } else if (recorder.wants_ops) {
    settle(thread, false);
    place = place_of(thread);
    cue_block(thread, place);
    if (reserved != recorder.reserved[device]) add_record(thread, RESERVED, device)->block.level = reserved;
    if (parameter) add_gradient(thread, device, event->address, parameter);
    Record *record = add_record(thread, BLOCK, device);
    record->block =
        (__typeof__(record->block)){recorder.last_time, event->address, event->size, event->level};
    record->stack = innermost(thread)->kind == OP ? 0 : place.stack;  // else the op has it
  }
  recorder.reserved[device] = reserved;
  update_gauges(event, place);
}

static void add_cpu_block(Thread *thread, uint64_t address, int64_t size) {
  add_block(thread, &(Event){CPU, address, size, size, recorder.level += size});
}

static bool remove_cpu_block(Thread *thread, uint64_t address) {
  int64_t size = table_take(&recorder.blocks, address);
  if (size) add_cpu_block(thread, address, -size);
  return size;
}

static void miss_block(void) {
  for (Reader *reader = recorder.readers; reader; reader = reader->next) reader->missed_block = true;
}

static Thread *enter_for_cpu(void) {
  Thread *thread = enter();
  if (!thread || recorder.wants_cpu) return thread;
  unlock();
  return NULL;
}

void cpu_allocated(uint64_t address, int64_t size) {
  Thread *thread = enter_for_cpu();
  if (!thread) return;
  remove_cpu_block(thread, address);  // it was freed between being seen by a scan and being counted
  if (table_set(&recorder.blocks, address, size)) {
    add_cpu_block(thread, address, size);
  } else {
    miss_block();
  }
  unlock();
}

// If the block `is_expected` and unknown, the level has been too low.
void cpu_freed(uint64_t address, bool is_expected) {
  Thread *thread = enter_for_cpu();
  if (!thread) return;
  if (!remove_cpu_block(thread, address) && is_expected && address != thread->released) miss_block();
  unlock();
}

// They join the level in one event, since they are counted between steps and may be millions.
void count_older(const uint64_t *addresses, const int64_t *sizes, size_t count) {
  Thread *thread = enter_for_cpu();
  if (!thread) return;
  int64_t total = 0;
  for (size_t at = 0; at < count; at++) {
    if (table_get(&recorder.blocks, addresses[at])) continue;
    if (table_set(&recorder.blocks, addresses[at], sizes[at])) {
      total += sizes[at];
    } else {
      miss_block();
    }
  }
  if (total) add_cpu_block(thread, addresses[0], total);
  unlock();
}

// Such memory may belong to a block that the scan could not reach, whose free is then about to be reported.
void outsider_changed(uint64_t address, int64_t size) {
  Thread *thread = enter_for_cpu();
  if (!thread) return;
  add_cpu_block(thread, address, size);
  if (size < 0) thread->released = address;
  unlock();
}

void find_inside(const uint64_t *addresses, size_t count, bool is_thorough, char *found) {
  for (size_t at = 0; at < count; at++) found[at] = table_get(&recorder.blocks, addresses[at]) != 0;
  if (recorder.blocks.capacity > QUICKLY_SEARCHED && !is_thorough) return;
  for (size_t slot = 0; slot < recorder.blocks.capacity; slot++) {
    Entry block = recorder.blocks.entries[slot];
    if (!block.key) continue;
    size_t low = 0, high = count;
    while (low < high) {
      size_t middle = (low + high) / 2;
      if (addresses[middle] < block.key) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    while (low < count && addresses[low] - block.key < block.value) found[low++] = true;
  }
}

// A free tells nothing of the request, so the slack is kept until then.
static void find_slack(Event *event) {
  if (event->size > 0) {
    event->slack = (event->size - event->requested) & -CUDA_UNIT;
    if (event->slack) table_set(&recorder.slack, event->address, event->slack);
  } else {
    event->slack = -table_take(&recorder.slack, event->address);
    event->requested = event->size - event->slack;
  }
}

void device_changed(Event *event) {
  Thread *thread = enter();
  if (!thread) return;
  if (event->device >= recorder.device_count) recorder.device_count = event->device + 1;
  find_slack(event);
  add_block(thread, event);
  unlock();
}
