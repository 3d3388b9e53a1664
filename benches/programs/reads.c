/* Timed reads through the C API, for `benches/run`: reads FILE BLOCK DEPTH PASSES <OFFSETS >SUMS
 *
 * It does the same as reads.rs, which describes the input and the output.
 */
#include <gpuferry.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

static gpuferry_client *client;
static gpuferry_file *file;
static gpuferry_buffer *buffer;
static uint64_t *offsets;
static size_t block, depth, count;

static void check(int result) {
    if (result == 0) return;
    fprintf(stderr, "reads: %s\n", gpuferry_last_error());
    exit(1);
}

static void read_blocks(size_t passes) {
    gpuferry_batch *in_flight[depth];
    for (size_t next = 0, total = passes * count; next < total + depth; next++) {
        gpuferry_batch **slot = &in_flight[next % depth];
        if (next >= depth) {
            gpuferry_completion done = {.struct_size = sizeof done};
            check(gpuferry_wait_one(*slot, 0, GPUFERRY_FOREVER, &done));
            gpuferry_free_batch(*slot);
        }
        if (next < total) {
            gpuferry_segment segment = {buffer, offsets[next % count], offsets[next % count], block};
            gpuferry_transfer read = {sizeof read, .file = file, .segments = &segment, .segment_count = 1};
            check(gpuferry_submit(client, &read, 1, NULL, slot));
        }
    }
}

static uint64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

int main(int argc, char **argv) {
    struct stat status;
    if (argc != 5 || stat(argv[1], &status) != 0) return fputs("usage: reads FILE BLOCK DEPTH PASSES\n", stderr), 2;
    size_t size = status.st_size;
    block = atol(argv[2]), depth = atol(argv[3]), count = size / block;
    offsets = calloc(count, sizeof *offsets);
    if (fread(offsets, sizeof *offsets, count, stdin) != count) return fputs("reads: too few offsets\n", stderr), 2;
    void *address;
    check(gpuferry_connect(NULL, &client));
    check(gpuferry_open(client, argv[1], NULL, &file));
    check(gpuferry_alloc(client, size, &address, &buffer));

    read_blocks(1);
    memset(address, 0, size);
    uint64_t start = now_ns();
    read_blocks(atol(argv[4]));
    uint64_t time = now_ns() - start;

    fwrite(&time, sizeof time, 1, stdout);
    for (const uint64_t *page = address; page < (uint64_t *)address + size / 8; page += 512) {
        uint64_t sum = 0;
        for (int i = 0; i < 512; i++) sum += page[i];
        fwrite(&sum, sizeof sum, 1, stdout);
    }
    gpuferry_release(buffer);
    gpuferry_close(file);
    gpuferry_disconnect(client);
    free(offsets);
}
