#include "support.h"

void check(int holds, const char *condition, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: %s is false; the last error is \"%s\"\n", file, line, condition, gpuferry_last_error());
    _exit(1);
}

gpuferry_client *connected(void) {
    gpuferry_client *client;
    OK(gpuferry_connect(NULL, &client));
    return client;
}

memory shared_memory(gpuferry_client *client, size_t size) {
    void *address;
    gpuferry_buffer *buffer;
    OK(gpuferry_alloc(client, size, &address, &buffer));
    return (memory){address, buffer, 0};
}

memory own_memory(gpuferry_client *client, size_t size) {
    memory it = {calloc(size, 1), NULL, 1};
    OK(gpuferry_register(client, GPUFERRY_HOST, it.bytes, size, &it.buffer));
    return it;
}

void free_memory(memory it) {
    gpuferry_release(it.buffer);
    if (it.is_own) free(it.bytes);
}

static unsigned char byte_at(uint64_t offset) {
    uint64_t mixed = (offset + 1) * 0x9e3779b97f4a7c15u;
    return (unsigned char)((mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9u >> 56);
}

void fill(unsigned char *bytes, size_t file_offset, size_t size) {
    for (size_t i = 0; i < size; i++) bytes[i] = byte_at(file_offset + i);
}

int matches(const unsigned char *bytes, size_t file_offset, size_t size) {
    for (size_t i = 0; i < size; i++)
        if (bytes[i] != byte_at(file_offset + i)) return 0;
    return 1;
}

int is_all(const unsigned char *bytes, int value, size_t size) {
    return bytes[0] == value && memcmp(bytes, bytes + 1, size - 1) == 0;
}

void make_file(const char *path, size_t size) {
    unsigned char *bytes = malloc(size);
    fill(bytes, 0, size);
    FILE *file = fopen(path, "w");
    CHECK(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
    free(bytes);
}

int file_matches(const char *path, size_t size) {
    unsigned char *bytes = malloc(size + 1);
    FILE *file = fopen(path, "r");
    CHECK(file != NULL);
    int is_same = fread(bytes, 1, size + 1, file) == size && matches(bytes, 0, size);
    fclose(file);
    free(bytes);
    return is_same;
}

gpuferry_transfer read_of(const char *path, const gpuferry_segment *segment) {
    gpuferry_transfer transfer = {.struct_size = sizeof transfer, .path = path, .segments = segment};
    transfer.segment_count = 1;
    return transfer;
}

gpuferry_transfer write_of(const char *path, const gpuferry_segment *segment, uint32_t mode) {
    gpuferry_transfer transfer = read_of(path, segment);
    transfer.direction = GPUFERRY_WRITE;
    transfer.mode = mode;
    return transfer;
}

gpuferry_batch *submitted(gpuferry_client *client, gpuferry_transfer transfer, void *stream) {
    gpuferry_batch *batch;
    OK(gpuferry_submit(client, &transfer, 1, stream, &batch));
    return batch;
}

int run(gpuferry_client *client, gpuferry_transfer transfer) {
    gpuferry_batch *batch;
    int result = gpuferry_submit(client, &transfer, 1, NULL, &batch);
    if (result == 0) result = gpuferry_wait(batch, GPUFERRY_FOREVER);
    gpuferry_free_batch(batch);
    return result;
}

int main(int argc, char **argv) {
    const test_case *lists[] = {host_cases, argument_cases, lifetime_cases, gpu_cases, NULL};
    CHECK(argc == 2);
    /* A case that hangs must fail. */
    alarm(120);
    for (const test_case **list = lists; *list; list++)
        for (const test_case *it = *list; it->name; it++)
            if (strcmp(it->name, argv[1]) == 0) return it->run(), 0;
    fprintf(stderr, "there is no case %s\n", argv[1]);
    return 2;
}
