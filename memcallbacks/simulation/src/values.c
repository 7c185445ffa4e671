// What device memory holds. Small copies carry their data, and all else reads as zeros.
#include <dlfcn.h>
#include <string.h>
#include <sys/mman.h>

#include "simulation.h"

enum { PAGE = 4096, LARGEST_COPY = MIB };

// Writes only if it must, since a page that is merely read takes no memory.
static void clear_bytes(char *start, char *end) {
  static const char zeros[2 * PAGE];
  if (memcmp(start, zeros, end - start)) memset(start, 0, end - start);
}

// Makes a range read as zeros, and gives its whole pages back to the system.
void clear(void *address, size_t size) {
  char *start = address, *end = start + size;
  char *pages = start + -(uintptr_t)start % PAGE, *pages_end = end - (uintptr_t)end % PAGE;
  if (pages >= pages_end) {
    clear_bytes(start, end);
    return;
  }
  clear_bytes(start, pages);
  madvise(pages, pages_end - pages, MADV_DONTNEED);
  clear_bytes(pages_end, end);
}

// Sizes, indices and settings arrive. Weights and batches do not, or they would need real memory.
void copy(void *to, const void *from, size_t size) {
  if (size > LARGEST_COPY) {
    clear(to, size);
  } else if (size) {
    memmove(to, from, size);
  }
}

enum { DEVICE_TO_HOST = 2, DEVICE_TO_DEVICE = 3 };

API int cudaMemcpy(void *to, const void *from, size_t size, int direction) {
  TRY(use_context());
  if (direction == DEVICE_TO_HOST) doubt(VALUE_READ);
  copy(to, from, size);
  return SUCCESS;
}
ALIASES(cudaMemcpy, cudaMemcpyAsync);

API int cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size) {
  return cudaMemcpy(to, from, size, DEVICE_TO_DEVICE);
}

API int cudaMemcpy2DAsync(char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t width,
                          size_t rows) {
  TRY(use_context());
  if (width * rows > LARGEST_COPY) return SUCCESS;
  for (size_t row = 0; row < rows; row++) copy(to + row * to_pitch, from + row * from_pitch, width);
  return SUCCESS;
}

API int cudaMemset(void *address, int byte, size_t size) {
  TRY(use_context());
  if (byte && size <= LARGEST_COPY) {
    memset(address, byte, size);
  } else if (size) {
    clear(address, size);
  }
  return SUCCESS;
}
ALIASES(cudaMemset, cudaMemsetAsync);

// c10::reportMemoryUsageToProfiler, which torch's caching allocator calls for each block that it hands out.
//
// No kernel writes its output here, so a reused block would show what an earlier copy left in it. Ops such
// as nonzero, which printing a tensor calls, would take those bytes for a size. So each block starts as
// zeros.
#define REPORT_BLOCK "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"

typedef struct {
  int8_t type, index;
} TorchDevice;

typedef void Report(void *address, int64_t size, size_t allocated, size_t reserved, TorchDevice device);

API Report report_block __asm__(REPORT_BLOCK);

void report_block(void *address, int64_t size, size_t allocated, size_t reserved, TorchDevice device) {
  enum { TORCH_CUDA = 1 };
  static Report *_Atomic torchs_own;
  if (!torchs_own) torchs_own = dlsym(dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD), REPORT_BLOCK);
  if (size > 0 && device.type == TORCH_CUDA) clear(address, size);
  torchs_own(address, size, allocated, reserved, device);
}
