// The machine's devices, each thread's current one, and their contexts.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "simulation.h"

static Card the_card;
static Device *devices, **visible;
static int device_count, visible_count;
static atomic_bool was_forked_after_start;
static _Thread_local int current;

// Reads what environment() in __init__.py wrote. Without it there is no device.
__attribute__((constructor)) static void read_machine(void) {
  const char *setting = getenv("MEMCALLBACKS_SIMULATED_GPU");
  Card *c = &the_card;
  int count;
  if (setting &&
      sscanf(setting, "%d %zu %zu %d %d %d %d %d %63[^\n]", &count, &c->capacity, &c->context_size, &c->major,
             &c->minor, &c->multiprocessors, &c->threads_per_multiprocessor, &c->shared_memory,
             c->name) == 9 &&
      (devices = calloc(count, sizeof *devices)) && (visible = calloc(count, sizeof *visible))) {
    device_count = count;
  }
  for (int index = 0; index < device_count; index++) devices[index].index = index;
}

static void note_fork(void) { was_forked_after_start = true; }

// As on a real machine, the list is read at the first call, and ends before its first bad entry.
static void start_once(void) {
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  while (visible_count < device_count) {
    long index = visible_count;
    if (list) {
      char *end;
      index = strtol(list, &end, 10);
      if (end == list || index < 0 || index >= device_count) break;
      list = end + (*end == ',');
    }
    visible[visible_count++] = &devices[index];
  }
  pthread_atfork(NULL, NULL, note_fork);
}

// What a call of the runtime does first. Like CUDA, it cannot go on in a forked child.
int start(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_once);
  if (was_forked_after_start) return fail(INITIALIZATION_ERROR);
  return visible_count ? SUCCESS : fail(NO_DEVICE);
}

// The same for a call that makes a context, if the current device has none.
int use_context(void) {
  TRY(start());
  current_device()->has_context = true;
  return SUCCESS;
}

const Card *card(void) { return &the_card; }
int machine_device_count(void) { return device_count; }
Device *machine_device(int index) { return index >= 0 && index < device_count ? &devices[index] : NULL; }
int current_ordinal(void) { return current; }
Device *current_device(void) { return visible[current]; }

Device *visible_device(int ordinal) {
  return !start() && ordinal >= 0 && ordinal < visible_count ? visible[ordinal] : NULL;
}

ALIASES(start, cuInit);

API int cudaDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return SUCCESS;
}
ALIASES(cudaDriverGetVersion, cuDriverGetVersion, nvmlSystemGetCudaDriverVersion_v2);

API int cudaGetDeviceCount(int *count) {
  int error = start();
  *count = visible_count;
  return error;
}
ALIASES(cudaGetDeviceCount, cuDeviceGetCount);

API int cudaGetDevice(int *ordinal) {
  *ordinal = current;
  return start();
}
ALIASES(cudaGetDevice, cuCtxGetDevice);

API int cudaSetDevice(int ordinal) {
  TRY(start());
  if (!visible_device(ordinal)) return fail(INVALID_DEVICE);
  current = ordinal;
  return use_context();
}

API int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return visible_device(ordinal) ? SUCCESS : INVALID_DEVICE;
}

API int cudaDeviceCanAccessPeer(int *can) {
  *can = true;
  return SUCCESS;
}

// A context's handle is its device's ordinal plus one.

API int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *is_active) {
  Device *device = visible_device(ordinal);
  *flags = 0;
  *is_active = device && device->has_context;
  return device ? SUCCESS : INVALID_DEVICE;
}

API int cuDevicePrimaryCtxRetain(intptr_t *context, int ordinal) {
  Device *device = visible_device(ordinal);
  if (!device) return INVALID_DEVICE;
  device->has_context = true;
  *context = ordinal + 1;
  return SUCCESS;
}

API int cuCtxGetCurrent(intptr_t *context) {
  TRY(start());
  *context = current_device()->has_context ? current + 1 : 0;
  return SUCCESS;
}

API int cuCtxSetCurrent(intptr_t context) { return context ? cudaSetDevice(context - 1) : SUCCESS; }

API int cuCtxGetLimit(size_t *limit) {
  *limit = 0;
  return SUCCESS;
}
