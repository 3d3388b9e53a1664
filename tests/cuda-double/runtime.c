/* Preloaded over NVIDIA's libcudart, so that PyTorch's allocator, streams, events, copies and graph
 * capture run on the double's driver calls. No kernel or graph can run. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, NOT_SUPPORTED = 801, MAX_GPUS = 64, PORTABLE = 1 };
enum { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9, RELAXED = 2 };

typedef int (*Call)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);

static __thread int device;

static void *find(const char *name) {
    static void *driver;
    if (!driver) driver = dlopen("libcuda.so.1", RTLD_NOW);
    return driver ? dlsym(driver, name) : NULL;
}

static int call(const char *name, uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d) {
    Call function = (Call)find(name);
    return function ? function(a, b, c, d, 0) : NOT_SUPPORTED;
}

#define FIRST_FOUR(a, b, c, d, ...) (uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c), (uintptr_t)(d)
#define DRIVER(name, ...) call(#name, FIRST_FOUR(__VA_ARGS__, 0, 0, 0, 0))

/* Like the runtime, this makes the device's primary context current, and keeps it for good. */
static int enter(void) {
    static void *contexts[MAX_GPUS];
    int status = DRIVER(cuInit, 0);
    if (!status && !contexts[device]) status = DRIVER(cuDevicePrimaryCtxRetain, &contexts[device], device);
    return status ? status : DRIVER(cuCtxSetCurrent, contexts[device]);
}

#define IN_CONTEXT(...) (enter() ?: DRIVER(__VA_ARGS__))

int cudaGetDeviceCount(int *count) { return DRIVER(cuInit, 0) ?: DRIVER(cuDeviceGetCount, count); }
int cudaDriverGetVersion(int *version) { return DRIVER(cuDriverGetVersion, version); }
int cudaGetLastError(void) { return 0; }
int cudaPeekAtLastError(void) { return 0; }
int cudaGetDevice(int *current) { return *current = device, 0; }
int cudaDeviceSynchronize(void) { return IN_CONTEXT(cuCtxSynchronize, 0); }
int cudaDeviceCanAccessPeer(int *can, int from, int to) { return *can = 0, 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -1, 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = 16ul << 30, 0; }

int cudaSetDevice(int wanted) {
    int handle, status = DRIVER(cuInit, 0) ?: DRIVER(cuDeviceGet, &handle, wanted);
    if (status || wanted >= MAX_GPUS) return status ?: INVALID_VALUE;
    device = wanted;
    return enter();
}

static int describe(char *properties, int ordinal, size_t size, size_t pci_offset) {
    char address[32];
    unsigned *pci = (unsigned *)(properties + pci_offset);
    memset(properties, 0, size);
    *(size_t *)(properties + 288) = 16ul << 30;
    *(int *)(properties + 308) = 32;
    *(int *)(properties + 360) = 9;
    int status = DRIVER(cuInit, 0)
        ?: DRIVER(cuDeviceGetName, properties, 256, ordinal)
        ?: DRIVER(cuDeviceGetUuid_v2, properties + 256, ordinal)
        ?: DRIVER(cuDeviceGetPCIBusId, address, sizeof address, ordinal);
    /* The fields are the bus, the device and the domain, in that order. */
    if (!status) sscanf(address, "%x:%x:%x", &pci[2], &pci[0], &pci[1]);
    return status;
}

/* CUDA 13 has the first name and CUDA 12 the second, each with its own structure. */
int cudaGetDeviceProperties(char *properties, int ordinal) { return describe(properties, ordinal, 1008, 568); }
int cudaGetDeviceProperties_v2(char *properties, int ordinal) { return describe(properties, ordinal, 1032, 584); }

/* PyTorch grows an expandable segment during its own capture without leaving global mode. The double
 * would take that for an unsafe call, so PyTorch gets these forms, which relax the mode around it. */
#define GROWING_CALLS(EACH) \
    EACH(cuMemGetAllocationGranularity) EACH(cuMemAddressReserve) EACH(cuMemCreate) EACH(cuMemMap) EACH(cuMemSetAccess)

#define DEFINE_RELAXED(name)                                                                     \
    static int relaxed_##name(uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e) { \
        int mode = RELAXED;                                                                      \
        DRIVER(cuThreadExchangeStreamCaptureMode, &mode);                                        \
        int status = ((Call)find(#name))(a, b, c, d, e);                                         \
        DRIVER(cuThreadExchangeStreamCaptureMode, &mode);                                        \
        return status;                                                                           \
    }
GROWING_CALLS(DEFINE_RELAXED)

#define PREFER_RELAXED(call) if (strcmp(name, #call) == 0) *function = relaxed_##call;

static int unsupported(void) { return NOT_SUPPORTED; }

/* The name comes without the suffix of its current version. PyTorch insists on finding calls that it
 * seldom makes, so those that the double lacks are found too, and fail. */
int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, long flags, int *result) {
    char second[128];
    snprintf(second, sizeof second, "%s_v2", name);
    *function = find(second) ?: find(name) ?: (void *)unsupported;
    GROWING_CALLS(PREFER_RELAXED)
    if (result) *result = 0;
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
    int wanted[] = {MEMORY_TYPE, DEVICE_ORDINAL}, *values[] = {&attributes[0], &attributes[1]};
    return IN_CONTEXT(cuPointerGetAttributes, 2, wanted, values, pointer);
}

int cudaMemcpyAsync(void *to, const void *from, size_t len, int kind, void *stream) {
    return IN_CONTEXT(cuMemcpyAsync, to, from, len, stream);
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

int cudaStreamWaitEvent(void *stream, void *event, int flags) {
    return IN_CONTEXT(cuStreamWaitEvent, stream, event, flags);
}

int cudaThreadExchangeStreamCaptureMode(int *mode) {
    return DRIVER(cuInit, 0) ?: DRIVER(cuThreadExchangeStreamCaptureMode, mode);
}

int cudaStreamBeginCapture(void *stream, int mode) { return IN_CONTEXT(cuStreamBeginCapture_v2, stream, mode); }
int cudaStreamEndCapture(void *stream, void **graph) { return IN_CONTEXT(cuStreamEndCapture, stream, graph); }
int cudaStreamIsCapturing(void *stream, int *status) { return IN_CONTEXT(cuStreamIsCapturing, stream, status); }
int cudaGraphDestroy(void *graph) { return DRIVER(cuGraphDestroy, graph); }

/* The arguments are those of CUDA 13. A graph's handle is the id of its capture, and it has no nodes. */
int cudaStreamGetCaptureInfo(void *stream, int *status, uint64_t *id, void **graph, void **nodes, void **edges,
                             size_t *count) {
    uint64_t found = 0;
    int result = IN_CONTEXT(cuStreamGetCaptureInfo, stream, status, &found);
    if (id) *id = found;
    if (graph) *graph = (void *)found;
    if (nodes) *nodes = NULL;
    if (edges) *edges = NULL;
    if (count) *count = 0;
    return result;
}

/* The same call in CUDA 12. */
int cudaStreamGetCaptureInfo_v2(void *stream, int *status, uint64_t *id, void **graph, void **nodes, size_t *count) {
    return cudaStreamGetCaptureInfo(stream, status, id, graph, nodes, NULL, count);
}

int cudaGraphGetNodes(void *graph, void **nodes, size_t *count) { return *count = 0, 0; }
int cudaGraphInstantiate(void **executable, void *graph, uint64_t flags) { return *executable = graph, 0; }
int cudaGraphInstantiateWithFlags(void **executable, void *graph, uint64_t flags) { return *executable = graph, 0; }
int cudaGraphExecDestroy(void *executable) { return 0; }
int cudaGraphLaunch(void *executable, void *stream) { return NOT_SUPPORTED; }
