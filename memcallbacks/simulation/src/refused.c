// The calls that the simulation cannot serve. Each fails, and the error's text names it.
#include "simulation.h"

// How each library says "not supported". For cuSOLVER, torch has a name only for "not initialized".
#define RUNTIME fail(NOT_SUPPORTED)
enum { DRIVER = NOT_SUPPORTED, CUDNN = CUDNN_NOT_SUPPORTED, NCCL = NCCL_NOT_SUPPORTED };
enum { CUBLAS = 15, CUSOLVER = 1, CUSPARSE = 10, NVML = 3 };

#define REFUSE(library, call) \
  API int call(void) { return refuse(#call, library); }

// Memory that is shared between processes or with the host
REFUSE(RUNTIME, cudaIpcCloseMemHandle)
REFUSE(RUNTIME, cudaIpcGetEventHandle)
REFUSE(RUNTIME, cudaIpcGetMemHandle)
REFUSE(RUNTIME, cudaIpcOpenEventHandle)
REFUSE(RUNTIME, cudaIpcOpenMemHandle)
REFUSE(RUNTIME, cudaMallocManaged)
REFUSE(DRIVER, cuMemExportToShareableHandle)
REFUSE(DRIVER, cuMemGetAddressRange)
REFUSE(DRIVER, cuMemGetAllocationPropertiesFromHandle)
REFUSE(DRIVER, cuMemImportFromShareableHandle)
REFUSE(DRIVER, cuMemRetainAllocationHandle)
REFUSE(DRIVER, cuMemsetD32Async)
REFUSE(DRIVER, cuMulticastAddDevice)
REFUSE(DRIVER, cuMulticastBindMem)
REFUSE(DRIVER, cuMulticastCreate)
REFUSE(DRIVER, cuMulticastUnbind)
REFUSE(DRIVER, cuStreamWriteValue32)

// Editing graphs, linking kernels, and dividing a device
REFUSE(RUNTIME, cudaGraphAddNode)
REFUSE(RUNTIME, cudaGraphConditionalHandleCreate)
REFUSE(RUNTIME, cudaGraphDebugDotPrint)
REFUSE(RUNTIME, cudaGraphNodeGetDependencies)
REFUSE(RUNTIME, cudaLibraryGetGlobal)
REFUSE(RUNTIME, cudaLibraryGetKernelCount)
REFUSE(RUNTIME, cudaLibraryGetManaged)
REFUSE(RUNTIME, cudaLibraryGetUnifiedFunction)
REFUSE(RUNTIME, cudaStreamBeginCaptureToGraph)
REFUSE(RUNTIME, cudaStreamUpdateCaptureDependencies)
REFUSE(DRIVER, cuDeviceGetDevResource)
REFUSE(DRIVER, cuLinkAddData_v2)
REFUSE(DRIVER, cuLinkComplete)
REFUSE(DRIVER, cuLinkCreate_v2)

// The private interface through which NVIDIA's own libraries reach the driver
REFUSE(DRIVER, cuGetExportTable)

// Solvers and sparse products, whose sizes depend on values. Their other calls need these handles.
REFUSE(CUSOLVER, cusolverDnCreate)
REFUSE(CUSPARSE, cusparseCreate)
REFUSE(CUSPARSE, cusparseLtInit)
REFUSE(CUBLAS, cublasSgelsBatched)
REFUSE(CUBLAS, cublasDgelsBatched)
REFUSE(CUBLAS, cublasCgelsBatched)
REFUSE(CUBLAS, cublasZgelsBatched)
REFUSE(CUBLAS, cublasSgeqrfBatched)
REFUSE(CUBLAS, cublasDgeqrfBatched)
REFUSE(CUBLAS, cublasCgeqrfBatched)
REFUSE(CUBLAS, cublasZgeqrfBatched)
REFUSE(CUBLAS, cublasSgetrsBatched)
REFUSE(CUBLAS, cublasDgetrsBatched)
REFUSE(CUBLAS, cublasCgetrsBatched)
REFUSE(CUBLAS, cublasZgetrsBatched)

// Tuning by hand
REFUSE(CUBLAS, cublasLtMatmulAlgoCheck)
REFUSE(CUBLAS, cublasLtMatmulAlgoConfigGetAttribute)
REFUSE(CUBLAS, cublasLtMatmulAlgoConfigSetAttribute)
REFUSE(CUBLAS, cublasLtMatmulAlgoInit)

// cuDNN 7's convolutions, which torch uses only under TORCH_CUDNN_V8_API_DISABLED
REFUSE(CUDNN, cudnnConvolutionBackwardData)
REFUSE(CUDNN, cudnnConvolutionBackwardFilter)
REFUSE(CUDNN, cudnnConvolutionBiasActivationForward)
REFUSE(CUDNN, cudnnConvolutionForward)
REFUSE(CUDNN, cudnnFindConvolutionBackwardDataAlgorithmEx)
REFUSE(CUDNN, cudnnFindConvolutionBackwardFilterAlgorithmEx)
REFUSE(CUDNN, cudnnFindConvolutionForwardAlgorithmEx)
REFUSE(CUDNN, cudnnGetConvolutionBackwardDataAlgorithm_v7)
REFUSE(CUDNN, cudnnGetConvolutionBackwardDataWorkspaceSize)
REFUSE(CUDNN, cudnnGetConvolutionBackwardFilterAlgorithm_v7)
REFUSE(CUDNN, cudnnGetConvolutionBackwardFilterWorkspaceSize)
REFUSE(CUDNN, cudnnGetConvolutionForwardAlgorithm_v7)
REFUSE(CUDNN, cudnnGetConvolutionForwardWorkspaceSize)
REFUSE(CUDNN, cudnnGetFilterNdDescriptor)

// NCCL's own memory, its one-sided calls, and communicators that change
REFUSE(NCCL, ncclCommGetUniqueId)
REFUSE(NCCL, ncclCommGrow)
REFUSE(NCCL, ncclCommInitRankScalable)
REFUSE(NCCL, ncclCommMemStats)
REFUSE(NCCL, ncclCommResume)
REFUSE(NCCL, ncclCommRevoke)
REFUSE(NCCL, ncclCommShrink)
REFUSE(NCCL, ncclCommSuspend)
REFUSE(NCCL, ncclCommWindowDeregister)
REFUSE(NCCL, ncclCommWindowRegister)
REFUSE(NCCL, ncclDevCommCreate)
REFUSE(NCCL, ncclDevCommDestroy)
REFUSE(NCCL, ncclGetLsaMultimemDevicePointer)
REFUSE(NCCL, ncclGetMultimemDeviceLeInfo)
REFUSE(NCCL, ncclGetPeerDeviceLeInfo)
REFUSE(NCCL, ncclGetPeerDevicePointer)
REFUSE(NCCL, ncclGroupSimulateEnd)
REFUSE(NCCL, ncclMemAlloc)
REFUSE(NCCL, ncclMemFree)
REFUSE(NCCL, ncclPutSignal)
REFUSE(NCCL, ncclSetEncryption)
REFUSE(NCCL, ncclSignal)
REFUSE(NCCL, ncclWaitSignal)
REFUSE(NCCL, ncclWinGetUserPtr)

// Links between cards
REFUSE(NVML, nvmlDeviceGetNvLinkRemoteDeviceType)
REFUSE(NVML, nvmlDeviceGetNvLinkRemotePciInfo_v2)
