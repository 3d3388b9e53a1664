/* What the cases of the C test program share. Each case runs in a process of its own, in the folder `data`. */
#ifndef SUPPORT_H
#define SUPPORT_H

#include <errno.h>
#include <fcntl.h>
#include <gpuferry.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define MILLISECOND 1000000

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == 0)
/* The call must fail with this errno, and with these words in its message. */
#define FAILS(call, number, words) CHECK((call) == -(number) && strstr(gpuferry_last_error(), words))

void check(int holds, const char *condition, const char *file, int line);

/* Memory, and its buffer. */
typedef struct {
    unsigned char *bytes;
    gpuferry_buffer *buffer;
    int is_own;
} memory;

gpuferry_client *connected(void);
memory shared_memory(gpuferry_client *client, size_t size);
memory own_memory(gpuferry_client *client, size_t size);
void free_memory(memory it);

/* Every file and buffer holds the same pseudo-random bytes, which are told by their offset in the file. */
void fill(unsigned char *bytes, size_t file_offset, size_t size);
int matches(const unsigned char *bytes, size_t file_offset, size_t size);
int is_all(const unsigned char *bytes, int value, size_t size);
/* These two do not use gpuferry. */
void make_file(const char *path, size_t size);
int file_matches(const char *path, size_t size);

gpuferry_transfer read_of(const char *path, const gpuferry_segment *segment);
gpuferry_transfer write_of(const char *path, const gpuferry_segment *segment, uint32_t mode);
gpuferry_batch *submitted(gpuferry_client *client, gpuferry_transfer transfer, void *stream);
/* Submits a transfer and waits for it. Returns the first failure. */
int run(gpuferry_client *client, gpuferry_transfer transfer);

typedef struct {
    const char *name;
    void (*run)(void);
} test_case;

/* Each list ends with an empty case. */
extern const test_case host_cases[], argument_cases[], lifetime_cases[], gpu_cases[];

#endif
