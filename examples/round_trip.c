/* Saves a buffer atomically, loads its two halves back in swapped order with one transfer, and checks them.
 *
 * cc round_trip.c $(pkg-config --cflags --libs gpuferry) -o round_trip && ./round_trip FILE
 */
#include <gpuferry.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SIZE = 16 << 20, HALF = SIZE / 2 };

static void check(int result) {
    if (result < 0) {
        fprintf(stderr, "round_trip: %s\n", gpuferry_last_error());
        exit(1);
    }
}

static void run(gpuferry_client *client, const char *verb, const gpuferry_transfer *transfer) {
    gpuferry_batch *batch;
    gpuferry_completion done = {.struct_size = sizeof done};
    check(gpuferry_submit(client, transfer, 1, NULL, &batch));
    check(gpuferry_wait_one(batch, 0, GPUFERRY_FOREVER, &done));
    printf("%s %llu bytes by %s and %s in %.1f ms\n", verb, (unsigned long long)done.bytes, done.route,
           done.engine, (double)done.total_ns / 1e6);
    gpuferry_free_batch(batch);
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: round_trip FILE\n", stderr);
        return 2;
    }
    gpuferry_client *client;
    gpuferry_buffer *buffer;
    void *address;
    check(gpuferry_connect(NULL, &client));
    check(gpuferry_alloc(client, SIZE, &address, &buffer));
    unsigned char *bytes = address;
    for (size_t i = 0; i < SIZE; i++) bytes[i] = i % 251;

    gpuferry_segment whole = {.buffer = buffer, .length = SIZE};
    gpuferry_transfer save = {.struct_size = sizeof save, .path = argv[1], .segments = &whole,
                              .segment_count = 1, .direction = GPUFERRY_WRITE, .mode = GPUFERRY_ATOMIC};
    run(client, "wrote", &save);

    memset(bytes, 0, SIZE);
    gpuferry_segment halves[] = {{.buffer = buffer, .buffer_offset = HALF, .file_offset = 0, .length = HALF},
                                 {.buffer = buffer, .buffer_offset = 0, .file_offset = HALF, .length = HALF}};
    gpuferry_transfer load = {.struct_size = sizeof load, .path = argv[1], .segments = halves, .segment_count = 2};
    run(client, "read", &load);

    size_t wrong = 0;
    for (size_t i = 0; i < SIZE; i++) wrong += bytes[(i + HALF) % SIZE] != i % 251;
    puts(wrong ? "the bytes differ" : "the bytes are the same");
    gpuferry_release(buffer);
    gpuferry_disconnect(client);
    return wrong != 0;
}
