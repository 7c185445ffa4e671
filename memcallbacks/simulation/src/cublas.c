// cuBLAS and cuFFT. Torch allocates cuBLAS's workspaces itself, so they are as on a real card.
#include <stdlib.h>
#include <string.h>

#include "simulation.h"

// A call that we do not know goes to the real cuBLAS, which takes these zeros for a handle not yet set up.
API int cublasCreate_v2(void **handle) {
  enum { ALLOC_FAILED = 3 };
  TRY(use_context());
  // A real handle takes some memory from the driver. Ours is not counted, but a full card has no room for it.
  if (bytes_free(current_device()) < 2 * MIB) return ALLOC_FAILED;
  *handle = calloc(1, 64 * 1024);
  return SUCCESS;
}

API int cublasDestroy_v2(void *handle) {
  free(handle);
  return SUCCESS;
}

API int cublasGetMathMode(void *handle, int *mode) {
  *mode = 0;
  return SUCCESS;
}
ALIASES(cublasGetMathMode, cublasGetPointerMode_v2);

// One algorithm, which needs no workspace of its own.
API int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                       void *preference, int wanted, void *results, int *count) {
  enum { RESULT_SIZE = 96 };
  memset(results, 0, RESULT_SIZE);
  *count = 1;
  return SUCCESS;
}

API int cufftCreate(int *plan) {
  *plan = 1;
  return SUCCESS;
}

API int cufftXtMakePlanMany(int plan, int rank, void *sizes, void *input_sizes, int64_t input_stride,
                            int64_t input_distance, int input_type, void *output_sizes, int64_t output_stride,
                            int64_t output_distance, int output_type, int64_t batch, size_t *workspace) {
  doubt(NO_WORKSPACE);
  *workspace = 0;
  return SUCCESS;
}
