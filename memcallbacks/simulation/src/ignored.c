// The calls that succeed and do nothing.
//
// A call belongs here only if its caller reads no result from host memory. One that leaves such a result
// unwritten shows up as a request for terabytes.
#include "simulation.h"

static int succeed(void) { return SUCCESS; }

// Kernels and graphs
ALIASES(succeed, __cudaInitModule, __cudaRegisterFatBinaryEnd, __cudaRegisterVar, __cudaUnregisterFatBinary,
        cuCtxSetLimit, cudaDeviceSetGraphMemAttribute, cudaFuncSetAttribute, cudaGraphDestroy,
        cudaGraphExecDestroy, cudaGraphLaunch, cudaGraphRetainUserObject, cudaKernelSetAttributeForDevice,
        cudaLaunchCooperativeKernel, cudaLaunchKernelExC, cudaLibraryUnload, cudaMemcpyToSymbol,
        cudaThreadExchangeStreamCaptureMode, cudaUserObjectRelease, cuFuncSetAttribute, cuFuncSetCacheConfig,
        cuLaunchCooperativeKernel, cuLaunchKernel, cuLaunchKernelEx, cuModuleUnload, cuTensorMapEncodeIm2col,
        cuTensorMapEncodeTiled);

// Memory
ALIASES(succeed, cudaDeviceEnablePeerAccess, cudaMemPoolSetAccess, cudaMemPoolTrimTo, cuMemMap,
        cuMemSetAccess);

// cuBLAS
ALIASES(succeed, cublasCdotc_v2, cublasCdotu_v2, cublasCgemm_v2, cublasCgemmStridedBatched, cublasCgemv_v2,
        cublasCgetrfBatched, cublasCtrsm_v2, cublasCtrsmBatched, cublasDdot_v2, cublasDgemm_v2,
        cublasDgemmStridedBatched, cublasDgemv_v2, cublasDgetrfBatched, cublasDotEx, cublasDtrsm_v2,
        cublasDtrsmBatched, cublasGemmEx, cublasGemmStridedBatchedEx, cublasLtMatmul,
        cublasLtMatmulDescDestroy, cublasLtMatmulDescSetAttribute, cublasLtMatmulPreferenceDestroy,
        cublasLtMatmulPreferenceSetAttribute, cublasLtMatrixLayoutDestroy, cublasLtMatrixLayoutSetAttribute,
        cublasSdot_v2, cublasSetMathMode, cublasSetPointerMode_v2, cublasSetSmCountTarget, cublasSetStream_v2,
        cublasSetWorkspace_v2, cublasSgemm_v2, cublasSgemmEx, cublasSgemmStridedBatched, cublasSgemv_v2,
        cublasSgetrfBatched, cublasStrsm_v2, cublasStrsmBatched, cublasZdotc_v2, cublasZdotu_v2,
        cublasZgemm_v2, cublasZgemmStridedBatched, cublasZgemv_v2, cublasZgetrfBatched, cublasZtrsm_v2,
        cublasZtrsmBatched);

// cuFFT
ALIASES(succeed, cufftDestroy, cufftSetAutoAllocation, cufftSetStream, cufftSetWorkArea, cufftXtExec);

// cuDNN
ALIASES(succeed, cudnnBackendDestroyDescriptor, cudnnBackendExecute, cudnnBackendFinalize,
        cudnnBackendSetAttribute, cudnnBatchNormalizationBackwardEx, cudnnBatchNormalizationForwardInference,
        cudnnBatchNormalizationForwardTrainingEx, cudnnCTCLoss, cudnnCTCLoss_v8,
        cudnnDestroyActivationDescriptor, cudnnDestroyConvolutionDescriptor, cudnnDestroyCTCLossDescriptor,
        cudnnDestroyDropoutDescriptor, cudnnDestroyFilterDescriptor, cudnnDestroySpatialTransformerDescriptor,
        cudnnPoolingForward, cudnnRestoreDropoutDescriptor, cudnnRNNBackwardData_v8,
        cudnnRNNBackwardWeights_v8, cudnnRNNForward, cudnnSetActivationDescriptor,
        cudnnSetConvolutionGroupCount, cudnnSetConvolutionMathType, cudnnSetConvolutionNdDescriptor,
        cudnnSetCTCLossDescriptor_v9, cudnnSetCTCLossDescriptorEx, cudnnSetDropoutDescriptor,
        cudnnSetFilterNdDescriptor, cudnnSetPooling2dDescriptor, cudnnSetSpatialTransformerNdDescriptor,
        cudnnSetStream, cudnnSetTensorNdDescriptor, cudnnSpatialTfGridGeneratorBackward,
        cudnnSpatialTfGridGeneratorForward, cudnnSpatialTfSamplerBackward, cudnnSpatialTfSamplerForward);

// NCCL
ALIASES(succeed, ncclAllReduce, ncclAllReduceConfig, ncclAlltoAll, ncclAlltoAllConfig, ncclBcast,
        ncclBroadcast, ncclBroadcastConfig, ncclCommAbort, ncclCommDeregister, ncclCommDestroy,
        ncclCommFinalize, ncclCommRegister, ncclGather, ncclGatherConfig, ncclGroupEnd, ncclGroupStart,
        ncclRecv, ncclRedOpDestroy, ncclReduce, ncclReduceConfig, ncclReduceScatter, ncclReduceScatterConfig,
        ncclSend);

// NVML
ALIASES(succeed, nvmlInit, nvmlInit_v2, nvmlInitWithFlags, nvmlShutdown);

// Profilers and logs. CUPTI never delivers a record, which Kineto accepts.
ALIASES(succeed, cudaProfilerStart, cudaProfilerStop, cuLogsRegisterCallback, cuLogsUnregisterCallback,
        cuptiActivityDisable, cuptiActivityEnable, cuptiActivityEnableCudaEventDeviceTimestamps,
        cuptiActivityEnableDriverApi, cuptiActivityEnableRuntimeApi, cuptiActivityFlushAll,
        cuptiActivityPopExternalCorrelationId, cuptiActivityPushExternalCorrelationId,
        cuptiActivityRegisterCallbacks, cuptiActivityRegisterTimestampCallback, cuptiActivitySetAttribute,
        cuptiEnableCallback, cuptiEnableDomain, cuptiFinalize, cuptiUnsubscribe);
