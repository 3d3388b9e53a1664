/* Preloaded over NVIDIA's libcudart, so that PyTorch's allocator, streams, events and copies run on
 * the double's driver calls. No kernel can run. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, NOT_SUPPORTED = 801, MOST_GPUS = 64, PORTABLE = 1 };

typedef int (*Call)(uintptr_t, uintptr_t, uintptr_t, uintptr_t);

static __thread int device;

static int call(const char *name, uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d) {
    static void *driver;
    if (!driver) driver = dlopen("libcuda.so.1", RTLD_NOW);
    Call function = driver ? (Call)dlsym(driver, name) : NULL;
    return function ? function(a, b, c, d) : NOT_SUPPORTED;
}

#define FIRST_FOUR(a, b, c, d, ...) (uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c), (uintptr_t)(d)
#define DRIVER(name, ...) call(#name, FIRST_FOUR(__VA_ARGS__, 0, 0, 0, 0))

/* Like the runtime, this makes the device's primary context current, and keeps it for good. */
static int enter(void) {
    static void *contexts[MOST_GPUS];
    int status = DRIVER(cuInit, 0);
    if (!status && !contexts[device]) status = DRIVER(cuDevicePrimaryCtxRetain, &contexts[device], device);
    return status ? status : DRIVER(cuCtxSetCurrent, contexts[device]);
}

#define IN_CONTEXT(...) (enter() ?: DRIVER(__VA_ARGS__))

static int is_on_gpu(const void *pointer) {
    int kind;
    return DRIVER(cuPointerGetAttribute, &kind, 2, pointer) == 0 && kind == 2;
}

int cudaGetDeviceCount(int *count) { return DRIVER(cuInit, 0) ?: DRIVER(cuDeviceGetCount, count); }
int cudaDriverGetVersion(int *version) { return *version = 13000, 0; }
int cudaGetLastError(void) { return 0; }
int cudaPeekAtLastError(void) { return 0; }
int cudaGetDevice(int *current) { return *current = device, 0; }
int cudaDeviceSynchronize(void) { return IN_CONTEXT(cuCtxSynchronize, 0); }
int cudaDeviceCanAccessPeer(int *can, int from, int to) { return *can = 0, 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -1, 0; }
int cudaThreadExchangeStreamCaptureMode(int *mode) { return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0, 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return *status = 0, 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = 16ul << 30, 0; }

int cudaSetDevice(int wanted) {
    int handle, status = DRIVER(cuInit, 0) ?: DRIVER(cuDeviceGet, &handle, wanted);
    if (status || wanted >= MOST_GPUS) return status ?: INVALID_VALUE;
    device = wanted;
    return enter();
}

/* The offsets are those of CUDA 13. */
int cudaGetDeviceProperties(char *properties, int ordinal) {
    memset(properties, 0, 1008);
    *(size_t *)(properties + 288) = 16ul << 30;
    *(int *)(properties + 308) = 32;
    *(int *)(properties + 360) = 9;
    return DRIVER(cuInit, 0)
        ?: DRIVER(cuDeviceGetName, properties, 256, ordinal)
        ?: DRIVER(cuDeviceGetUuid_v2, properties + 256, ordinal);
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, long flags, int *result) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    if (result) *result = *function == NULL;
    return 0;
}

int cudaMalloc(void **address, size_t len) { return IN_CONTEXT(cuMemAlloc_v2, address, len); }
int cudaFree(void *address) { return address ? IN_CONTEXT(cuMemFree_v2, address) : enter(); }
int cudaHostRegister(void *at, size_t len, int flags) { return IN_CONTEXT(cuMemHostRegister_v2, at, len, flags); }
int cudaHostUnregister(void *at) { return IN_CONTEXT(cuMemHostUnregister, at); }

int cudaHostAlloc(void **at, size_t len, int flags) {
    return posix_memalign(at, 4096, len) ? INVALID_VALUE : cudaHostRegister(*at, len, PORTABLE);
}

int cudaFreeHost(void *at) {
    int status = cudaHostUnregister(at);
    free(at);
    return status;
}

/* The structure starts with the kind (0 ordinary, 1 pinned, 2 on a GPU) and the device. */
int cudaPointerGetAttributes(int *attributes, const void *pointer) {
    unsigned flags;
    attributes[0] = is_on_gpu(pointer) ? 2 : IN_CONTEXT(cuMemHostGetFlags, &flags, pointer) == 0;
    attributes[1] = device;
    return attributes[0] == 2 ? DRIVER(cuPointerGetAttribute, &attributes[1], 9, pointer) : 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t len, int kind, void *stream) {
    if (!is_on_gpu(to)) return IN_CONTEXT(cuMemcpyDtoHAsync_v2, to, from, len, stream);
    if (!is_on_gpu(from)) return IN_CONTEXT(cuMemcpyHtoDAsync_v2, to, from, len, stream);
    return IN_CONTEXT(cuMemcpyDtoDAsync_v2, to, from, len, stream);
}

int cudaMemsetAsync(void *at, int byte, size_t len, void *stream) {
    return IN_CONTEXT(cuMemsetD8Async, at, byte, len, stream);
}

int cudaStreamCreateWithPriority(void **stream, int flags, int priority) {
    return IN_CONTEXT(cuStreamCreate, stream, flags);
}

int cudaStreamSynchronize(void *stream) { return IN_CONTEXT(cuStreamSynchronize, stream); }
int cudaStreamQuery(void *stream) { return IN_CONTEXT(cuStreamQuery, stream); }
int cudaEventCreateWithFlags(void **event, int flags) { return IN_CONTEXT(cuEventCreate, event, flags); }
int cudaEventDestroy(void *event) { return IN_CONTEXT(cuEventDestroy_v2, event); }
int cudaEventRecord(void *event, void *stream) { return IN_CONTEXT(cuEventRecord, event, stream); }
int cudaEventRecordWithFlags(void *event, void *stream, int flags) { return cudaEventRecord(event, stream); }
int cudaEventQuery(void *event) { return IN_CONTEXT(cuEventQuery, event); }
int cudaEventSynchronize(void *event) { return IN_CONTEXT(cuEventSynchronize, event); }

int cudaStreamWaitEvent(void *stream, void *event, int flags) { return IN_CONTEXT(cuStreamWaitEvent, stream, event, flags); }
