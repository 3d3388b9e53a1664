/* Transfers of host memory. */
#include <sys/stat.h>
#include <time.h>

#include "support.h"

static void round_trip(gpuferry_client *client, memory it, size_t size, const char *reason) {
    gpuferry_segment whole = {it.buffer, 0, 0, size}, odd = {it.buffer, 7, 1001, size - 2000};
    for (uint32_t mode = GPUFERRY_IN_PLACE; mode <= GPUFERRY_ATOMIC; mode++) {
        fill(it.bytes, 0, size);
        gpuferry_transfer write = write_of("out", &whole, mode);
        write.priority = mode;
        write.permissions = 0600;
        uint64_t before = (uint64_t)time(NULL) - 1;
        gpuferry_batch *batch = submitted(client, write, NULL);
        gpuferry_completion done = {.struct_size = sizeof done};
        OK(gpuferry_wait_one(batch, 0, GPUFERRY_FOREVER, &done));
        CHECK(done.bytes == size && !strcmp(done.route, "host") && *done.engine && !*done.copied_by);
        CHECK(strstr(done.reason, reason) && (done.bytes_bounced >= size) == it.is_own);
        CHECK(done.start_unix_ns / 1000000000 >= before && done.storage_ns > 0 && done.total_ns > done.queued_ns);
        CHECK((done.sync_ns > 0) == (mode != GPUFERRY_IN_PLACE));
        gpuferry_free_batch(batch);
        struct stat file;
        CHECK(file_matches("out", size) && stat("out", &file) == 0 && (file.st_mode & 0777) == 0600);

        memset(it.bytes, 9, size);
        OK(run(client, read_of("data:out", &odd)));
        CHECK(is_all(it.bytes, 9, 7) && matches(it.bytes + 7, 1001, odd.length));
        CHECK(is_all(it.bytes + 7 + odd.length, 9, 2000 - 7));
        OK(unlink("out"));
    }
    free_memory(it);
}

static void every_mode_and_kind_of_memory(void) {
    const size_t size = 9 * MIB + 123;
    gpuferry_client *client = connected();
    round_trip(client, shared_memory(client, size), size, "");
    round_trip(client, own_memory(client, size), size, "not shared");
    gpuferry_disconnect(client);
}

static void many_files_and_many_segments(void) {
    enum { FILES = 40, PIECES = 500, PIECE = 300, SIZE = PIECES * PIECE };
    static gpuferry_segment segments[FILES][PIECES];
    gpuferry_client *client = connected();
    memory halves[] = {shared_memory(client, FILES * SIZE), own_memory(client, FILES * SIZE)};
    gpuferry_transfer transfers[FILES];
    char paths[FILES][8];
    for (size_t f = 0; f < FILES; f++) {
        sprintf(paths[f], "f%zu", f);
        if (f != 17) make_file(paths[f], SIZE + f);
        for (size_t p = 0; p < PIECES; p++)
            segments[f][p] = (gpuferry_segment){halves[p % 2].buffer, f * SIZE + p * PIECE, f + p * PIECE, PIECE};
        transfers[f] = read_of(paths[f], segments[f]);
        transfers[f].segment_count = PIECES;
    }
    gpuferry_batch *batch;
    OK(gpuferry_submit(client, transfers, FILES, NULL, &batch));
    memset(segments, 0xff, sizeof segments);
    memset(paths, 0, sizeof paths);

    /* One missing file fails the batch, and none of its other transfers. */
    FAILS(gpuferry_wait(batch, GPUFERRY_FOREVER), ENOENT, "transfer 17: cannot open f17");
    for (size_t f = 0; f < FILES; f++) {
        CHECK(gpuferry_wait_one(batch, f, 0, NULL) == (f == 17 ? -ENOENT : 0));
        for (size_t p = 0; p < PIECES && f != 17; p++)
            CHECK(matches(halves[p % 2].bytes + f * SIZE + p * PIECE, f + p * PIECE, PIECE));
    }
    gpuferry_free_batch(batch);
    OK(gpuferry_submit(client, NULL, 0, NULL, &batch));
    OK(gpuferry_wait(batch, 0));
    gpuferry_free_batch(batch);
    free_memory(halves[0]);
    free_memory(halves[1]);
    gpuferry_disconnect(client);
}

static gpuferry_transfer on(const gpuferry_file *file, gpuferry_transfer transfer) {
    transfer.file = file;
    return transfer;
}

static void open_files_and_descriptors(void) {
    gpuferry_client *client = connected();
    memory it = shared_memory(client, 2 * MIB);
    gpuferry_segment first = {it.buffer, 0, 0, MIB}, second = {it.buffer, MIB, MIB, MIB};
    gpuferry_open_options options = {sizeof options, GPUFERRY_WRITE, GPUFERRY_ATOMIC, 2 * MIB, it.buffer};
    gpuferry_file *file;
    fill(it.bytes, 0, 2 * MIB);
    make_file("f", 10);
    for (int commits = 0; commits < 2; commits++) {
        OK(gpuferry_open(client, "f", &options, &file));
        OK(run(client, on(file, write_of(NULL, &second, 0))));
        FAILS(run(client, on(file, write_of(NULL, &first, GPUFERRY_ATOMIC))), EINVAL, "open it as atomic");
        gpuferry_batch *batch = submitted(client, on(file, write_of(NULL, &first, 0)), NULL);
        CHECK(file_matches("f", 10));
        if (commits) OK(gpuferry_commit(file));
        else gpuferry_close(file);
        OK(gpuferry_wait(batch, 0));
        gpuferry_free_batch(batch);
        CHECK(file_matches("f", commits ? 2 * MIB : 10));
    }

    int fd = open("g", O_RDWR | O_CREAT, 0600);
    CHECK(gpuferry_open_fd(client, fd, &options, &file) < 0 && strstr(gpuferry_last_error(), "atomic"));
    options.mode = GPUFERRY_SYNC;
    OK(gpuferry_open_fd(client, fd, &options, &file));
    OK(close(fd));
    OK(run(client, on(file, write_of(NULL, &first, 0))));
    memset(it.bytes, 0, MIB);
    OK(run(client, on(file, read_of(NULL, &first))));
    FAILS(run(client, on(file, read_of(NULL, &second))), ENODATA, "1048576");
    gpuferry_client *other = connected();
    FAILS(run(other, on(file, read_of(NULL, &first))), EBADF, "another client");
    OK(gpuferry_commit(file));
    CHECK(matches(it.bytes, 0, MIB) && file_matches("g", MIB));
    OK(run(other, read_of("g", &first)));
    free_memory(it);
    gpuferry_disconnect(other);
    gpuferry_disconnect(client);
}

enum { THREADS = 4, BLOCKS = 2048, BLOCK = 4096, DEPTH = 16 };

typedef struct {
    gpuferry_client *client;
    gpuferry_file *file;
    memory memory;
    size_t number;
} reader;

/* Each thread waits in another way: by polling, with short and long timeouts, or with none. */
static void *read_blocks(void *argument) {
    const reader *self = argument;
    const int64_t timeout = (int64_t[]){0, 1000, INT64_MAX, GPUFERRY_FOREVER}[self->number];
    CHECK(!*gpuferry_last_error());
    for (size_t block = self->number * DEPTH; block < BLOCKS; block += THREADS * DEPTH) {
        gpuferry_segment segments[DEPTH];
        gpuferry_transfer transfers[DEPTH];
        for (size_t i = 0; i < DEPTH; i++) {
            segments[i] = (gpuferry_segment){self->memory.buffer, (block + i) * BLOCK, (block + i) * BLOCK, BLOCK};
            transfers[i] = on(self->file, read_of(NULL, &segments[i]));
        }
        gpuferry_batch *batch;
        OK(gpuferry_submit(self->client, transfers, DEPTH, NULL, &batch));
        int result;
        do result = gpuferry_wait(batch, timeout);
        while (result == GPUFERRY_PENDING && self->number < 2);
        CHECK(result == 0 && matches(self->memory.bytes + block * BLOCK, block * BLOCK, DEPTH * BLOCK));
        gpuferry_free_batch(batch);
    }
    return NULL;
}

static void small_reads_from_several_threads(void) {
    gpuferry_client *client = connected();
    memory it = shared_memory(client, BLOCKS * BLOCK);
    gpuferry_file *file;
    make_file("f", BLOCKS * BLOCK);
    FAILS(gpuferry_open(client, "missing", NULL, &file), ENOENT, "missing");
    OK(gpuferry_open(client, "f", NULL, &file));
    pthread_t threads[THREADS];
    reader readers[THREADS];
    for (size_t i = 0; i < THREADS; i++) {
        readers[i] = (reader){client, file, it, i};
        OK(pthread_create(&threads[i], NULL, read_blocks, &readers[i]));
    }
    for (size_t i = 0; i < THREADS; i++) OK(pthread_join(threads[i], NULL));
    CHECK(matches(it.bytes, 0, BLOCKS * BLOCK));
    free_memory(it);
    gpuferry_close(file);
    gpuferry_disconnect(client);
}

const test_case host_cases[] = {
    {"every_mode_and_kind_of_memory", every_mode_and_kind_of_memory},
    {"many_files_and_many_segments", many_files_and_many_segments},
    {"open_files_and_descriptors", open_files_and_descriptors},
    {"small_reads_from_several_threads", small_reads_from_several_threads},
    {NULL, NULL},
};
