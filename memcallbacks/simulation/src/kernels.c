// Kernels, which do nothing.
#include <string.h>

#include "simulation.h"

typedef struct {
  unsigned x, y, z;
} Dimensions;

typedef struct {
  Dimensions grid, block;
  size_t shared_memory;
  Stream *stream;
} Launch;

enum { THREADS_PER_BLOCK = 1024, REGISTERS = 32 };

static const void *sleep_kernel;  // of torch.cuda._sleep
static _Thread_local Launch next_launch;

API void **__cudaRegisterFatBinary(void) {
  static void *binary;
  return &binary;
}

API void __cudaRegisterFunction(void **binary, const void *kernel, const char *name) {
  if (strstr(name, "11spin_kernel")) sleep_kernel = kernel;
}

API int __cudaGetKernel(const void **handle, const void *kernel) {
  *handle = kernel;
  return SUCCESS;
}
ALIASES(__cudaGetKernel, cudaGetSymbolAddress);

API int __cudaPushCallConfiguration(Dimensions grid, Dimensions block, size_t shared_memory, Stream *stream) {
  next_launch = (Launch){grid, block, shared_memory, stream};
  return SUCCESS;
}

API int __cudaPopCallConfiguration(Dimensions *grid, Dimensions *block, size_t *shared_memory,
                                   Stream **stream) {
  *grid = next_launch.grid;
  *block = next_launch.block;
  *shared_memory = next_launch.shared_memory;
  *stream = next_launch.stream;
  return SUCCESS;
}

API int cudaLaunchKernel(const void *kernel, Dimensions grid, Dimensions block, void **arguments,
                         size_t shared_memory, Stream *stream) {
  if (kernel == sleep_kernel) keep_busy(stream, *(int64_t *)arguments[0] * (1e6 / CLOCK_KHZ));
  return SUCCESS;
}
ALIASES(cudaLaunchKernel, __cudaLaunchKernel);

// What a kernel says of itself. Callers divide by some of these, and choose their code by the versions.

typedef struct {
  size_t shared_memory, constant_memory, local_memory;
  int threads_per_block, registers, ptx_version, binary_version, cache_mode, dynamic_shared_memory;
} KernelAttributes;

API int cudaFuncGetAttributes(KernelAttributes *attributes) {
  int version = card()->major * 10 + card()->minor;
  if (version == 89) version = 86;  // torch has no kernels for Ada, which runs those of Ampere
  *attributes = (KernelAttributes){.threads_per_block = THREADS_PER_BLOCK,
                                   .registers = REGISTERS,
                                   .ptx_version = version,
                                   .binary_version = version,
                                   .dynamic_shared_memory = card()->shared_memory};
  return SUCCESS;
}

API int cuFuncGetAttribute(int *value, int attribute) {
  enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 };
  *value = attribute == MAX_THREADS_PER_BLOCK ? THREADS_PER_BLOCK : attribute == NUM_REGS ? REGISTERS : 0;
  return SUCCESS;
}

API int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) {
  *blocks = 2;
  return SUCCESS;
}
ALIASES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags,
        cuOccupancyMaxActiveBlocksPerMultiprocessor, cuOccupancyMaxActiveClusters);
