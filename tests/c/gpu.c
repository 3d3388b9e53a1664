/* Transfers of GPU memory. The driver is loaded by name, so this needs no CUDA header. */
#include <dlfcn.h>
#include <sys/mman.h>

#include "support.h"

#define SIZE (6 * MIB)

/* Calls a function of the driver whose parameters have these types. It must succeed. */
#define CUDA(name, types, ...) OK(((int(*) types)driver_function(#name))(__VA_ARGS__))

typedef void (*function)(void);

static function driver_function(const char *name) {
    void *address = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    CHECK(address != NULL);
    function result;
    memcpy(&result, &address, sizeof result);
    return result;
}

static void *allocated(void) {
    void *context, *address;
    CUDA(cuInit, (unsigned), 0);
    CUDA(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
    CUDA(cuCtxSetCurrent, (void *), context);
    CUDA(cuMemAlloc_v2, (void **, size_t), &address, SIZE);
    return address;
}

static const unsigned char *downloaded(void *address) {
    static unsigned char bytes[SIZE];
    CUDA(cuMemcpyDtoH_v2, (void *, void *, size_t), bytes, address, SIZE);
    return bytes;
}

static void *new_stream(void) {
    const unsigned non_blocking = 1;
    void *stream;
    CUDA(cuStreamCreate, (void **, unsigned), &stream, non_blocking);
    return stream;
}

/* Holds up a stream's later work until the returned word is set to 1. */
static uint32_t *hold(void *stream) {
    const unsigned device_map = 2;
    void *on_gpu, *word = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CUDA(cuMemHostRegister_v2, (void *, size_t, unsigned), word, 4096, device_map);
    CUDA(cuMemHostGetDevicePointer_v2, (void **, void *, unsigned), &on_gpu, word, 0);
    CUDA(cuStreamWaitValue32_v2, (void *, void *, uint32_t, unsigned), stream, on_gpu, 1, 0);
    return word;
}

static void gpu_round_trip(void) {
    gpuferry_client *client = connected();
    char *address = allocated();
    gpuferry_buffer *buffer;
    FAILS(gpuferry_register(client, GPUFERRY_GPU, address + 1, SIZE, &buffer), EINVAL, "outside the GPU allocation");
    FAILS(gpuferry_register(client, GPUFERRY_GPU, &buffer, 8, &buffer), EINVAL, "is not GPU memory");
    FAILS(gpuferry_register(client, GPUFERRY_HOST, address, SIZE, &buffer), EINVAL, "pass GPUFERRY_GPU");
    OK(gpuferry_register(client, GPUFERRY_GPU, address, SIZE, &buffer));

    gpuferry_segment whole = {buffer, 0, 0, SIZE};
    gpuferry_completion done = {.struct_size = sizeof done};
    make_file("in", SIZE);
    gpuferry_batch *batch = submitted(client, read_of("in", &whole), new_stream());
    OK(gpuferry_wait_one(batch, 0, GPUFERRY_FOREVER, &done));
    CHECK(done.bytes == SIZE && done.copy_ns > 0 && !strcmp(done.copied_by, getenv("GPUFERRY_COPY")));
    CHECK(!strcmp(done.route, "host") == !strcmp(done.copied_by, "client"));
    CHECK(matches(downloaded(address), 0, SIZE));
    gpuferry_free_batch(batch);

    /* The double aborts a process that frees memory which is still imported or in use. */
    batch = submitted(client, write_of("out", &whole, GPUFERRY_ATOMIC), NULL);
    gpuferry_release(buffer);
    CUDA(cuMemFree_v2, (void *), address);
    OK(gpuferry_wait(batch, 0));
    CHECK(file_matches("out", SIZE));
    gpuferry_free_batch(batch);

    memory host = shared_memory(client, 1);
    gpuferry_transfer read = read_of("in", &(gpuferry_segment){host.buffer, 0, 0, 1});
    FAILS(gpuferry_submit(client, &read, 1, new_stream(), &batch), EINVAL, "a stream orders only GPU memory");
    free_memory(host);

    /* The memory can also be freed when the client has gone first. */
    OK(gpuferry_register(client, GPUFERRY_GPU, address = allocated(), SIZE, &buffer));
    gpuferry_disconnect(client);
    gpuferry_release(buffer);
    CUDA(cuMemFree_v2, (void *), address);
}

static void gpu_stream_order(void) {
    gpuferry_client *client = connected();
    void *address = allocated(), *stream = new_stream(), *idle_stream = new_stream();
    gpuferry_buffer *buffer;
    OK(gpuferry_register(client, GPUFERRY_GPU, address, SIZE, &buffer));
    gpuferry_segment whole = {buffer, 0, 0, SIZE};
    /* The driver may wait for the whole GPU while it pins, so the client's pinned buffers are made first. */
    gpuferry_transfer writes[8];
    gpuferry_batch *batch;
    for (int i = 0; i < 8; i++) writes[i] = write_of("other", &whole, 0);
    OK(gpuferry_submit(client, writes, 8, NULL, &batch));
    OK(gpuferry_wait(batch, GPUFERRY_FOREVER));
    gpuferry_free_batch(batch);

    void *held[] = {stream, NULL, stream}, *given[] = {stream, NULL, GPUFERRY_ALL_STREAMS};
    for (int i = 0; i < 3; i++) {
        uint32_t *word = hold(held[i]);
        CUDA(cuMemsetD8Async, (void *, unsigned char, size_t, void *), address, i + 1, SIZE, held[i]);
        batch = submitted(client, write_of("out", &whole, 0), given[i]);
        gpuferry_batch *cancelled = submitted(client, write_of("other", &whole, 0), given[i]);
        gpuferry_batch *unordered = submitted(client, write_of("other", &whole, 0), idle_stream);
        OK(gpuferry_wait(unordered, GPUFERRY_FOREVER));
        CHECK(gpuferry_wait(batch, 100 * MILLISECOND) == GPUFERRY_PENDING);
        OK(gpuferry_cancel(cancelled));
        FAILS(gpuferry_wait(cancelled, GPUFERRY_FOREVER), ECANCELED, "cancelled");
        __atomic_store_n(word, 1, __ATOMIC_SEQ_CST);
        OK(gpuferry_wait(batch, GPUFERRY_FOREVER));
        gpuferry_free_batch(batch);
        gpuferry_free_batch(cancelled);
        gpuferry_free_batch(unordered);

        memory written = shared_memory(client, SIZE);
        OK(run(client, read_of("out", &(gpuferry_segment){written.buffer, 0, 0, SIZE})));
        CHECK(is_all(written.bytes, i + 1, SIZE));
        free_memory(written);
    }
    gpuferry_release(buffer);
    CUDA(cuMemFree_v2, (void *), address);
    gpuferry_disconnect(client);
}

const test_case gpu_cases[] = {
    {"gpu_round_trip", gpu_round_trip},
    {"gpu_stream_order", gpu_stream_order},
    {NULL, NULL},
};
