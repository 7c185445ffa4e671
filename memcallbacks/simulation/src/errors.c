// Errors and their texts.
#include <stdio.h>

#include "simulation.h"

static _Thread_local int last_error;
static _Thread_local char last_refusal[160];

// Notes an error of the runtime for cudaGetLastError, and returns it.
int fail(int error) { return last_error = error; }

// Notes a call that the simulation cannot serve, so that the error's text names it.
int refuse(const char *call, int error) {
  snprintf(last_refusal, sizeof last_refusal, "the simulated GPU does not support %s", call);
  return error;
}

const char *refusal(void) { return last_refusal; }

API int cudaPeekAtLastError(void) { return last_error; }

API int cudaGetLastError(void) {
  int error = last_error;
  last_error = SUCCESS;
  return error;
}

API const char *cudaGetErrorString(int error) {
  switch (error) {
    case SUCCESS: return "no error";
    case INVALID_VALUE: return "invalid argument";
    case OUT_OF_MEMORY: return "out of memory";
    case INITIALIZATION_ERROR: return "initialization error";
    case NO_DEVICE: return "no CUDA-capable device is detected";
    case INVALID_DEVICE: return "invalid device ordinal";
    case NOT_READY: return "device not ready";
    case NOT_SUPPORTED: return refusal();
    default: return "unknown error";
  }
}

API int cuGetErrorString(int error, const char **text) {
  *text = cudaGetErrorString(error);
  return SUCCESS;
}

API int cuptiGetResultString(int error, const char **text) {
  *text = "the simulated GPU has no CUPTI";
  return SUCCESS;
}

ALIASES(refusal, cudnnGetErrorString, ncclGetLastError);

API void cudnnGetLastErrorString(char *text, size_t size) { snprintf(text, size, "%s", refusal()); }
