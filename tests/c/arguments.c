/* Arguments that are wrong, or that come from another version of the header. */
#include <sys/mman.h>

#include "support.h"

static void null_arguments(void) {
    gpuferry_client *client = connected();
    static char byte;
    void *address = &byte;
    gpuferry_buffer *buffer = address;
    gpuferry_file *file = address;
    gpuferry_batch *batch = address;
    FAILS(gpuferry_connect(NULL, NULL), EINVAL, "client is NULL");
    FAILS(gpuferry_alloc(NULL, 1, &address, &buffer), EINVAL, "client is NULL");
    CHECK(!address && !buffer);
    FAILS(gpuferry_alloc(client, 1, NULL, &buffer), EINVAL, "address is NULL");
    FAILS(gpuferry_alloc(client, 1, &address, NULL), EINVAL, "buffer is NULL");
    FAILS(gpuferry_register(NULL, GPUFERRY_HOST, &byte, 1, &buffer), EINVAL, "client is NULL");
    FAILS(gpuferry_register(client, GPUFERRY_HOST, NULL, 1, &buffer), EINVAL, "address is NULL");
    FAILS(gpuferry_open(NULL, "f", NULL, &file), EINVAL, "client is NULL");
    FAILS(gpuferry_open(client, NULL, NULL, &file), EINVAL, "path is NULL");
    FAILS(gpuferry_open_fd(client, -1, NULL, &file), EBADF, "descriptor -1 is not open");
    FAILS(gpuferry_commit(NULL), EINVAL, "file is NULL");
    FAILS(gpuferry_submit(NULL, NULL, 0, NULL, &batch), EINVAL, "client is NULL");
    FAILS(gpuferry_submit(client, NULL, 1, NULL, &batch), EINVAL, "transfers is NULL");
    FAILS(gpuferry_submit(client, NULL, 0, NULL, NULL), EINVAL, "batch is NULL");
    CHECK(!file && !batch);
    FAILS(run(client, read_of("f", NULL)), EINVAL, "transfer 0: segments is NULL");
    FAILS(run(client, read_of("f", &(gpuferry_segment){0})), EINVAL, "segment 0: buffer is NULL");
    FAILS(run(client, read_of(NULL, NULL)), EINVAL, "both file and path are NULL");
    FAILS(gpuferry_wait(NULL, 0), EINVAL, "batch is NULL");
    FAILS(gpuferry_wait_one(NULL, 0, 0, NULL), EINVAL, "batch is NULL");
    FAILS(gpuferry_cancel(NULL), EINVAL, "batch is NULL");

    /* Cleaning up leaves the message as it is. */
    gpuferry_free_batch(NULL);
    gpuferry_close(NULL);
    gpuferry_release(NULL);
    gpuferry_disconnect(NULL);
    gpuferry_disconnect(client);
    CHECK(strstr(gpuferry_last_error(), "batch is NULL") != NULL);
}

static void bad_memory_and_options(void) {
    gpuferry_client *client;
    gpuferry_connect_options options = {.struct_size = sizeof options, .socket = "./absent.sock", .flags = 6};
    FAILS(gpuferry_connect(&options, &client), EINVAL, "flags is 0x6");
    options.flags = GPUFERRY_FAIL_ON_FALLBACK;
    FAILS(gpuferry_connect(&options, &client), ENOENT, "absent.sock");
    options.socket = NULL;
    OK(gpuferry_connect(&options, &client));
    memory own = own_memory(client, MIB);
    FAILS(run(client, write_of("f", &(gpuferry_segment){own.buffer, 0, 0, MIB}, 0)), EOPNOTSUPP, "strict");
    free_memory(own);

    void *address;
    gpuferry_buffer *buffer;
    FAILS(gpuferry_alloc(client, 0, &address, &buffer), EINVAL, "cannot have 0 bytes");
    FAILS(gpuferry_alloc(client, SIZE_MAX, &address, &buffer), EINVAL, "check the size");
    FAILS(gpuferry_alloc(client, (size_t)1 << 50, &address, &buffer), ENOMEM, "cannot allocate");
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    FAILS(gpuferry_register(client, GPUFERRY_HOST, pages, page, &buffer), EINVAL, "not all host memory");
    OK(mprotect(pages, page, PROT_READ));
    FAILS(gpuferry_register(client, GPUFERRY_HOST, pages, page + 1, &buffer), EINVAL, "not all host memory");
    FAILS(gpuferry_register(client, 2, pages, page, &buffer), EINVAL, "kind is 2");
    gpuferry_disconnect(client);
}

static void bad_transfers(void) {
    gpuferry_client *client = connected();
    memory it = shared_memory(client, 100);
    gpuferry_segment good = {it.buffer, 0, 0, 100}, long_one = {it.buffer, 1, 0, 100};
    gpuferry_segment wrapping = {it.buffer, UINT64_MAX, 0, 2}, far = {it.buffer, 0, UINT64_MAX, 1};
    gpuferry_file *file;
    make_file("f", 60);
    OK(gpuferry_open(client, "f", NULL, &file));

#define REFUSED(field, value, words)                                       \
    do {                                                                   \
        gpuferry_transfer pair[] = {write_of("new", &good, 0), read_of("f", &good)}; \
        pair[1].field = value;                                             \
        FAILS(gpuferry_submit(client, pair, 2, NULL, &batch), EINVAL, "transfer 1: " words); \
    } while (0)
    gpuferry_batch *batch;
    REFUSED(direction, 2, "direction is 2; set it to GPUFERRY_READ or");
    REFUSED(mode, 3, "mode is 3");
    REFUSED(mode, GPUFERRY_SYNC, "a read has no mode");
    REFUSED(priority, UINT32_MAX, "priority is 4294967295");
    REFUSED(permissions, 04755, "permissions is 04755");
    REFUSED(file, file, "both file and path are set");
    REFUSED(segments, &long_one, "segment 0: 100 bytes at buffer_offset 1 end outside the buffer of 100");
    REFUSED(segments, &wrapping, "segment 0: 2 bytes at");
    REFUSED(segment_count, SIZE_MAX, "segments cannot have");
    REFUSED(struct_size, 0, "struct_size is 0; set it to sizeof(gpuferry_transfer)");
    REFUSED(struct_size, 8, "struct_size is 8 and the first is");
    FAILS(run(client, read_of("f", &far)), EFBIG, "larger than any file");

    gpuferry_completion done = {.struct_size = sizeof done};
    batch = submitted(client, read_of("f", &good), NULL);
    FAILS(gpuferry_wait_one(batch, 1, 0, NULL), EINVAL, "index is 1, but the batch has 1");
    FAILS(gpuferry_wait_one(batch, 0, GPUFERRY_FOREVER, &done), ENODATA, "60");
    CHECK(done.bytes <= 60 && done.route && done.engine && done.copied_by && done.reason);
    gpuferry_free_batch(batch);
    gpuferry_close(file);
    free_memory(it);
    gpuferry_disconnect(client);
    /* The good transfer of a refused batch never ran. */
    CHECK(access("new", F_OK) != 0);
}

/* Structs of this size, alone in their allocation, so that AddressSanitizer sees any access beyond them. */
static void *resized(const void *structs, size_t ours, size_t size, size_t count) {
    char *bytes = calloc(count, size);
    for (size_t i = 0; i < count; i++) {
        memcpy(bytes + i * size, (const char *)structs + i * ours, size < ours ? size : ours);
        memcpy(bytes + i * size, &size, sizeof size);
    }
    return bytes;
}

static void older_and_newer_structs(void) {
    gpuferry_client *client;
    gpuferry_connect_options options = {.struct_size = 12};
    FAILS(gpuferry_connect(&options, &client), EINVAL, "struct_size is 12");
    void *oldest = resized(&options, sizeof options, sizeof(size_t), 1);
    OK(gpuferry_connect(oldest, &client));
    free(oldest);

    memory it = shared_memory(client, 300);
    make_file("f", 300);
    gpuferry_segment parts[] = {{it.buffer, 0, 0, 100}, {it.buffer, 100, 100, 100}, {it.buffer, 200, 200, 100}};
    gpuferry_transfer reads[] = {read_of("f", &parts[0]), read_of("f", &parts[1]), read_of("f", &parts[2])};
    const size_t transfer_sizes[] = {offsetof(gpuferry_transfer, direction), sizeof *reads + 16};
    const size_t completion_sizes[] = {offsetof(gpuferry_completion, route), sizeof(gpuferry_completion) + 16};
    for (int is_newer = 0; is_newer < 2; is_newer++) {
        size_t size = transfer_sizes[is_newer], done_size = completion_sizes[is_newer];
        void *array = resized(reads, sizeof *reads, size, 3);
        gpuferry_batch *batch;
        memset(it.bytes, 0, 300);
        OK(gpuferry_submit(client, array, 3, NULL, &batch));
        OK(gpuferry_wait(batch, GPUFERRY_FOREVER));
        CHECK(matches(it.bytes, 0, 300));

        uint64_t *done = memset(malloc(done_size), 0xff, done_size);
        FAILS(gpuferry_wait_one(batch, 2, 0, (void *)done), EINVAL, "sizeof(gpuferry_completion)");
        done[0] = done_size;
        OK(gpuferry_wait_one(batch, 2, 0, (void *)done));
        CHECK(done[0] == done_size && done[1] == 100);
        gpuferry_free_batch(batch);
        if (is_newer) {
            CHECK(is_all((unsigned char *)done + sizeof(gpuferry_completion), 0, 16));
            ((char *)array)[3 * size - 1] = 1;
            FAILS(gpuferry_submit(client, array, 3, NULL, &batch), E2BIG, "transfer 2: the gpuferry_transfer sets");
        }
        free(done);
        free(array);
    }
    free_memory(it);
    gpuferry_disconnect(client);
}

const test_case argument_cases[] = {
    {"null_arguments", null_arguments},
    {"bad_memory_and_options", bad_memory_and_options},
    {"bad_transfers", bad_transfers},
    {"older_and_newer_structs", older_and_newer_structs},
    {NULL, NULL},
};
