// Device and pinned memory. It is counted, and is address space alone until something is copied into it.
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "simulation.h"

enum { PINNED = -1 };

// A range of addresses that CUDA knows.
typedef struct {
  char *start;
  size_t size;
  int ordinal;  // of its device, or PINNED
} Range;

static void *ranges;  // a search tree
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

size_t bytes_in_use(const Device *device) {
  return device->used + device->has_context * card()->context_size;
}

size_t bytes_free(const Device *device) { return card()->capacity - bytes_in_use(device); }

static bool charge(Device *device, size_t size) {
  pthread_mutex_lock(&lock);
  bool fits = size <= bytes_free(device);
  if (fits) device->used += size;
  if (device->used > device->peak) device->peak = device->used;
  pthread_mutex_unlock(&lock);
  return fits;
}

static void refund(Device *device, size_t size) {
  pthread_mutex_lock(&lock);
  device->used -= size;
  pthread_mutex_unlock(&lock);
}

// Ranges that overlap are equal, so that any address finds the range that holds it.
static int compare(const void *left, const void *right) {
  const Range *a = left, *b = right;
  return (a->start >= b->start + b->size) - (b->start >= a->start + a->size);
}

static void remember(Range range) {
  Range *kept = malloc(sizeof *kept);
  *kept = range;
  pthread_mutex_lock(&lock);
  tsearch(kept, &ranges, compare);
  pthread_mutex_unlock(&lock);
}

// The range that holds an address, or one of size 0.
static Range look_up(void *address, bool forget) {
  Range key = {address, 1, PINNED}, found = {0};
  pthread_mutex_lock(&lock);
  Range **node = tfind(&key, &ranges, compare);
  if (node) {
    Range *kept = *node;
    found = *kept;
    if (forget) {
      tdelete(&key, &ranges, compare);
      free(kept);
    }
  }
  pthread_mutex_unlock(&lock);
  return found;
}

static int map(void **address, size_t size, int ordinal) {
  void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  // This is not the card's out-of-memory error, and must not pass for it.
  if (start == MAP_FAILED) return fail(refuse("allocating past this process's address space", NOT_SUPPORTED));
  madvise(start, size, MADV_NOHUGEPAGE);  // or one written byte would cost 2 MiB
  remember((Range){start, size, ordinal});
  *address = start;
  return SUCCESS;
}

static Range unmap(void *address) {
  Range range = look_up(address, true);
  if (range.size) munmap(range.start, range.size);
  return range;
}

API int cudaMalloc(void **address, size_t size) {
  *address = NULL;
  TRY(use_context());
  if (!size) return SUCCESS;
  if (!charge(current_device(), size)) return fail(OUT_OF_MEMORY);
  int error = map(address, size, current_ordinal());
  if (error) refund(current_device(), size);
  return error;
}
ALIASES(cudaMalloc, cudaMallocAsync);

API int cudaHostAlloc(void **address, size_t size) {
  *address = NULL;
  TRY(use_context());
  return size ? map(address, size, PINNED) : SUCCESS;
}
ALIASES(cudaHostAlloc, cudaMallocHost);

API int cudaFree(void *address) {
  TRY(use_context());
  Range range = unmap(address);
  if (range.size && range.ordinal != PINNED) refund(visible_device(range.ordinal), range.size);
  return SUCCESS;
}
ALIASES(cudaFree, cudaFreeAsync, cudaFreeHost);

API int cudaHostRegister(void *address, size_t size) {
  TRY(use_context());
  if (!size || look_up(address, false).size) return fail(INVALID_VALUE);
  remember((Range){address, size, PINNED});
  return SUCCESS;
}

API int cudaHostUnregister(void *address) {
  return look_up(address, true).size ? SUCCESS : fail(INVALID_VALUE);
}

API int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  TRY(use_context());
  *free_bytes = bytes_free(current_device());
  *total_bytes = card()->capacity;
  return SUCCESS;
}

// What an address is

typedef struct {
  enum { UNREGISTERED, ON_HOST, ON_DEVICE } type;
  int ordinal;
  void *on_device, *on_host;
} PointerAttributes;

API int cudaPointerGetAttributes(PointerAttributes *attributes, void *address) {
  TRY(start());
  Range range = look_up(address, false);
  if (!range.size) {
    *attributes = (PointerAttributes){UNREGISTERED, -2, NULL, address};
  } else if (range.ordinal == PINNED) {
    *attributes = (PointerAttributes){ON_HOST, 0, address, address};
  } else {
    *attributes = (PointerAttributes){ON_DEVICE, range.ordinal, address, NULL};
  }
  return SUCCESS;
}

API int cudaHostGetDevicePointer(void **on_device, void *address) {
  *on_device = address;
  return look_up(address, false).size ? SUCCESS : INVALID_VALUE;
}

API int cuPointerGetAttribute(void **value, int attribute, void *address) {
  enum { DEVICE_POINTER = 3 };
  if (attribute != DEVICE_POINTER) return refuse("this use of cuPointerGetAttribute", NOT_SUPPORTED);
  return cudaHostGetDevicePointer(value, address);
}

// Expandable segments. Reserved addresses work at once, so making memory only has to charge for it.

typedef struct {
  Device *device;
  size_t size;
} Charge;

typedef struct {
  int type, handle_types, location_type, ordinal;
} AllocationProperties;

API int cuMemGetAllocationGranularity(size_t *size) {
  *size = 2 * MIB;
  return SUCCESS;
}

API int cuMemAddressReserve(void **address, size_t size) { return map(address, size, current_ordinal()); }

API int cuMemAddressFree(void *address) { return unmap(address).size ? SUCCESS : INVALID_VALUE; }

API int cuMemCreate(Charge **handle, size_t size, const AllocationProperties *properties) {
  Device *device = visible_device(properties->ordinal);
  if (!device) return INVALID_DEVICE;
  if (!charge(device, size)) return OUT_OF_MEMORY;
  *handle = malloc(sizeof **handle);
  **handle = (Charge){device, size};
  return SUCCESS;
}

API int cuMemRelease(Charge *handle) {
  refund(handle->device, handle->size);
  free(handle);
  return SUCCESS;
}

API int cuMemUnmap(void *address, size_t size) {
  clear(address, size);
  return SUCCESS;
}

// The pool of backend:cudaMallocAsync. It keeps no cache, so what it has reserved is what is in use.

enum { RESERVED_NOW = 5, RESERVED_PEAK, USED_NOW, USED_PEAK };

API int cudaDeviceGetDefaultMemPool(Device **pool, int ordinal) {
  *pool = visible_device(ordinal);
  return *pool ? SUCCESS : fail(INVALID_DEVICE);
}

API int cudaMemPoolGetAttribute(Device *pool, int attribute, uint64_t *value) {
  if (attribute < RESERVED_NOW || attribute > USED_PEAK) {
    return fail(refuse("this use of cudaMemPoolGetAttribute", NOT_SUPPORTED));
  }
  *value = attribute == RESERVED_PEAK || attribute == USED_PEAK ? pool->peak : pool->used;
  return SUCCESS;
}

API int cudaMemPoolSetAttribute(Device *pool, int attribute) {
  if (attribute == RESERVED_PEAK || attribute == USED_PEAK) pool->peak = pool->used;
  return SUCCESS;
}
