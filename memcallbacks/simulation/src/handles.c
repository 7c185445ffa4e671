// The handles and descriptors that hold nothing.
#include <stdlib.h>

#include "simulation.h"

// Each must be distinct: torch keeps one cuBLAS workspace for each handle.
int make_handle(void **handle) {
  static _Atomic uintptr_t last;
  *handle = (void *)(last += 64);
  return SUCCESS;
}

ALIASES(make_handle, cuModuleGetFunction, cuModuleLoad, cuModuleLoadData, cuModuleLoadDataEx,
        cudaGraphInstantiate, cudaGraphInstantiateWithFlags, cudaLibraryGetKernel, cudaLibraryLoadData,
        cudaLibraryLoadFromFile, cudaUserObjectCreate, cuptiSubscribe);

ALIASES(make_handle, cublasLtMatmulDescCreate, cublasLtMatmulPreferenceCreate, cublasLtMatrixLayoutCreate);

ALIASES(make_handle, cudnnCreate, cudnnCreateActivationDescriptor, cudnnCreateCTCLossDescriptor,
        cudnnCreateConvolutionDescriptor, cudnnCreateDropoutDescriptor, cudnnCreateFilterDescriptor,
        cudnnCreatePoolingDescriptor, cudnnCreateSpatialTransformerDescriptor);

API int cudnnBackendCreateDescriptor(int type, void **descriptor) { return make_handle(descriptor); }
