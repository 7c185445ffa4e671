// Records allocations and frees, and keeps every reader's peaks.
#include "recorder.h"

void add_gradient(const Thread *thread, int device, uint64_t address, uint64_t parameter) {
  Record *record = add_record(thread, GRADIENT, device);
  record->tensor.address = address;
  record->tensor.parameter = parameter;
}

static void update_gauges(int device, int64_t size, int64_t level, int64_t reserved, Place place) {
  uint64_t hash = mix(size, (uint64_t)place.op << 32 | (size > 0 ? place.stack : 0));
  for (Reader *reader = recorder.readers; reader; reader = reader->next) {
    Gauge *gauge = &reader->gauges[device];
    gauge->signature = mix(gauge->signature, hash);
    if (reserved > gauge->peak_reserved) gauge->peak_reserved = reserved;
    if (gauge->peak < 0) gauge->peak = level - size;
    if (level > gauge->peak) {
      gauge->peak = level;
      gauge->place = recorder.wants_ops ? place : place_of(this_thread());
    }
  }
}

static void add_block(Thread *thread, int device, uint64_t address, int64_t size, int64_t level,
                      int64_t reserved) {
  Place place = {0};
  // A gradient is often freed in a later step than made it, which needs its name as well.
  uint64_t parameter = size < 0 ? table_take(&recorder.gradients, address) : 0;
  const Cue *cue = follow_block(thread, mix(size, reserved + device), address, level);
  if (cue) {
    place = (Place){cue->op, cue->stack, cue->in_forward};
  } else if (recorder.wants_ops) {
    settle(thread, false);
    place = place_of(thread);
    cue_block(thread, place);
    if (reserved != recorder.reserved[device]) add_record(thread, RESERVED, device)->block.level = reserved;
    if (parameter) add_gradient(thread, device, address, parameter);
    Record *record = add_record(thread, BLOCK, device);
    record->block = (__typeof__(record->block)){recorder.last_time, address, size, level};
    record->stack = innermost(thread)->kind == OP ? 0 : place.stack;  // else the op has it
  }
  recorder.reserved[device] = reserved;
  update_gauges(device, size, level, reserved, place);
}

static bool remove_cpu_block(Thread *thread, uint64_t address) {
  int64_t size = table_take(&recorder.blocks, address);
  if (size) add_block(thread, CPU, address, -size, recorder.level -= size, 0);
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
  remove_cpu_block(thread, address);  // memory from outside the allocator, whose end nobody told of
  if (table_set(&recorder.blocks, address, size)) {
    add_block(thread, CPU, address, size, recorder.level += size, 0);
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

// A storage is about to die. The allocator may own its memory or not, and so report the free or not.
void cpu_released(uint64_t address) {
  Thread *thread = enter_for_cpu();
  if (!thread) return;
  remove_cpu_block(thread, address);
  thread->released = address;
  unlock();
}

void device_changed(int device, uint64_t address, int64_t size, int64_t level, int64_t reserved) {
  Thread *thread = enter();
  if (!thread) return;
  if (device >= recorder.device_count) recorder.device_count = device + 1;
  add_block(thread, device, address, size, level, reserved);
  unlock();
}
