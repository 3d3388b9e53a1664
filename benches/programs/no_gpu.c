// Stands in for libcuda.so.1 on a host that has none. KvikIO loads that library even for host memory, and takes
// "not initialised" to mean that a pointer is the host's. No byte passes through these functions.

#define NOT_INITIALISED(name) int name(void) { return 3; }

int cuDriverGetVersion(int *version) {
    *version = 12020;
    return 0;
}

NOT_INITIALISED(cuCtxCreate_v4)
NOT_INITIALISED(cuCtxDestroy_v2)
NOT_INITIALISED(cuCtxGetCurrent)
NOT_INITIALISED(cuCtxGetDevice)
NOT_INITIALISED(cuCtxPopCurrent_v2)
NOT_INITIALISED(cuCtxPushCurrent_v2)
NOT_INITIALISED(cuDeviceGet)
NOT_INITIALISED(cuDeviceGetAttribute)
NOT_INITIALISED(cuDeviceGetCount)
NOT_INITIALISED(cuDevicePrimaryCtxRelease_v2)
NOT_INITIALISED(cuDevicePrimaryCtxRetain)
NOT_INITIALISED(cuEventCreate)
NOT_INITIALISED(cuEventDestroy_v2)
NOT_INITIALISED(cuEventQuery)
NOT_INITIALISED(cuEventRecord)
NOT_INITIALISED(cuEventSynchronize)
NOT_INITIALISED(cuGetErrorName)
NOT_INITIALISED(cuGetErrorString)
NOT_INITIALISED(cuInit)
NOT_INITIALISED(cuLaunchHostFunc)
NOT_INITIALISED(cuMemFreeHost)
NOT_INITIALISED(cuMemGetAddressRange_v2)
NOT_INITIALISED(cuMemHostAlloc)
NOT_INITIALISED(cuMemHostRegister_v2)
NOT_INITIALISED(cuMemHostUnregister)
NOT_INITIALISED(cuMemcpyAsync)
NOT_INITIALISED(cuMemcpyDtoHAsync_v2)
NOT_INITIALISED(cuMemcpyHtoDAsync_v2)
NOT_INITIALISED(cuPointerGetAttribute)
NOT_INITIALISED(cuPointerGetAttributes)
NOT_INITIALISED(cuStreamCreate)
NOT_INITIALISED(cuStreamDestroy_v2)
NOT_INITIALISED(cuStreamSynchronize)
