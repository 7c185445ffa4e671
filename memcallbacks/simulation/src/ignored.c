// The calls that succeed and do nothing.
//
// A call belongs here only if its caller reads no result from host memory. One that leaves such a result
// unwritten shows up as a request for terabytes.
#include "simulation.h"

static int succeed(void) { return SUCCESS; }

// Kernels and graphs
ALIASES(succeed, __cudaInitModule, __cudaRegisterFatBinaryEnd, __cudaRegisterVar, __cudaUnregisterFatBinary,
        cuCtxSetLimit, cuFuncSetAttribute, cuFuncSetCacheConfig, cuLaunchCooperativeKernel, cuLaunchKernel,
        cuLaunchKernelEx, cuModuleUnload, cuTensorMapEncodeIm2col, cuTensorMapEncodeTiled,
        cudaDeviceSetGraphMemAttribute, cudaFuncSetAttribute, cudaGraphDestroy, cudaGraphExecDestroy,
        cudaGraphLaunch, cudaGraphRetainUserObject, cudaKernelSetAttributeForDevice,
        cudaLaunchCooperativeKernel, cudaLaunchKernelExC, cudaLibraryUnload, cudaMemcpyToSymbol,
        cudaThreadExchangeStreamCaptureMode, cudaUserObjectRelease);

// Memory
ALIASES(succeed, cuMemMap, cuMemSetAccess, cudaDeviceEnablePeerAccess, cudaMemPoolSetAccess,
        cudaMemPoolTrimTo);

// cuBLAS
ALIASES(succeed, cublasSgemm_v2, cublasSgemmStridedBatched, cublasSgemv_v2, cublasSgetrfBatched,
        cublasStrsm_v2, cublasStrsmBatched, cublasDgemm_v2, cublasDgemmStridedBatched, cublasDgemv_v2,
        cublasDgetrfBatched, cublasDtrsm_v2, cublasDtrsmBatched, cublasCgemm_v2, cublasCgemmStridedBatched,
        cublasCgemv_v2, cublasCgetrfBatched, cublasCtrsm_v2, cublasCtrsmBatched, cublasZgemm_v2,
        cublasZgemmStridedBatched, cublasZgemv_v2, cublasZgetrfBatched, cublasZtrsm_v2, cublasZtrsmBatched,
        cublasSdot_v2, cublasDdot_v2, cublasCdotc_v2, cublasCdotu_v2, cublasZdotc_v2, cublasZdotu_v2,
        cublasDotEx, cublasGemmEx, cublasGemmStridedBatchedEx, cublasSgemmEx, cublasLtMatmul,
        cublasLtMatmulDescDestroy, cublasLtMatmulDescSetAttribute, cublasLtMatmulPreferenceDestroy,
        cublasLtMatmulPreferenceSetAttribute, cublasLtMatrixLayoutDestroy, cublasLtMatrixLayoutSetAttribute,
        cublasSetMathMode, cublasSetPointerMode_v2, cublasSetSmCountTarget, cublasSetStream_v2,
        cublasSetWorkspace_v2);

// cuFFT
ALIASES(succeed, cufftDestroy, cufftSetAutoAllocation, cufftSetStream, cufftSetWorkArea, cufftXtExec);

// cuDNN
ALIASES(succeed, cudnnBackendDestroyDescriptor, cudnnBackendExecute, cudnnBackendFinalize,
        cudnnBackendSetAttribute, cudnnBatchNormalizationBackwardEx, cudnnBatchNormalizationForwardInference,
        cudnnBatchNormalizationForwardTrainingEx, cudnnCTCLoss, cudnnCTCLoss_v8,
        cudnnDestroyActivationDescriptor, cudnnDestroyCTCLossDescriptor, cudnnDestroyConvolutionDescriptor,
        cudnnDestroyDropoutDescriptor, cudnnDestroyFilterDescriptor, cudnnDestroySpatialTransformerDescriptor,
        cudnnPoolingForward, cudnnRNNBackwardData_v8, cudnnRNNBackwardWeights_v8, cudnnRNNForward,
        cudnnRestoreDropoutDescriptor, cudnnSetActivationDescriptor, cudnnSetCTCLossDescriptorEx,
        cudnnSetCTCLossDescriptor_v9, cudnnSetConvolutionGroupCount, cudnnSetConvolutionMathType,
        cudnnSetConvolutionNdDescriptor, cudnnSetDropoutDescriptor, cudnnSetFilterNdDescriptor,
        cudnnSetPooling2dDescriptor, cudnnSetSpatialTransformerNdDescriptor, cudnnSetStream,
        cudnnSetTensorNdDescriptor, cudnnSpatialTfGridGeneratorBackward, cudnnSpatialTfGridGeneratorForward,
        cudnnSpatialTfSamplerBackward, cudnnSpatialTfSamplerForward);

// NCCL
ALIASES(succeed, ncclAllReduce, ncclAllReduceConfig, ncclAlltoAll, ncclAlltoAllConfig, ncclCommDeregister,
        ncclCommFinalize, ncclCommRegister, ncclGather, ncclGatherConfig, ncclGroupEnd, ncclGroupStart,
        ncclRecv, ncclRedOpDestroy, ncclReduce, ncclReduceConfig, ncclReduceScatter, ncclReduceScatterConfig,
        ncclSend);

// NVML
ALIASES(succeed, nvmlInit, nvmlInit_v2, nvmlInitWithFlags, nvmlShutdown);

// Profilers and logs. CUPTI never delivers a record, which Kineto accepts.
ALIASES(succeed, cuLogsRegisterCallback, cuLogsUnregisterCallback, cudaProfilerStart, cudaProfilerStop,
        cuptiActivityDisable, cuptiActivityEnable, cuptiActivityEnableCudaEventDeviceTimestamps,
        cuptiActivityEnableDriverApi, cuptiActivityEnableRuntimeApi, cuptiActivityFlushAll,
        cuptiActivityPopExternalCorrelationId, cuptiActivityPushExternalCorrelationId,
        cuptiActivityRegisterCallbacks, cuptiActivityRegisterTimestampCallback, cuptiActivitySetAttribute,
        cuptiEnableCallback, cuptiEnableDomain, cuptiFinalize, cuptiUnsubscribe);
