// The driver's calls by name, which is how torch's allocator gets them.
#include <dlfcn.h>

#include "simulation.h"

static int unknown_call(void) {
  return refuse("one of the driver's calls that this program looked up", NOT_SUPPORTED);
}

// It never gives null: torch looks up all the calls that it might need at once, and fails if one is missing.
API int cudaGetDriverEntryPoint(const char *name, void **call, uint64_t flags, int *status) {
  *call = dlsym(RTLD_DEFAULT, name);
  if (!*call) *call = unknown_call;
  if (status) *status = SUCCESS;
  return SUCCESS;
}

API int cudaGetDriverEntryPointByVersion(const char *name, void **call, int version, uint64_t flags,
                                         int *status) {
  return cudaGetDriverEntryPoint(name, call, flags, status);
}
ALIASES(cudaGetDriverEntryPointByVersion, cuGetProcAddress_v2);
