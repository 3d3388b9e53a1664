/* gpuferry moves bytes between files and GPU or host memory. The manual's c-api.md explains this interface.
 *
 * Errors:  A function that can fail returns a negative errno, and gpuferry_last_error() then gives the cause
 *          and the remedy. It returns 0 on success. A failure sets the handle that it would return to NULL.
 * Structs: Zero a struct and set its struct_size to its sizeof. Zero is every field's default. Arguments are
 *          copied, so they need not outlive the call.
 * Threads: Any thread may use any handle, and several may at once, except during the call that frees it.
 * Freeing: Handles may be freed in any order. Freeing NULL does nothing.
 * Forks:   In a child, the parent's handles give -ENOTCONN, and freeing them does nothing. Connect again.
 */
#ifndef GPUFERRY_H
#define GPUFERRY_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpuferry_client gpuferry_client;
typedef struct gpuferry_buffer gpuferry_buffer;
typedef struct gpuferry_file gpuferry_file;
typedef struct gpuferry_batch gpuferry_batch;

/* The message of this thread's latest failure, which its next failure overwrites. It is never NULL. */
const char *gpuferry_last_error(void);

/* ---- Connecting ---- */

enum { GPUFERRY_FAIL_ON_FALLBACK = 1 };

typedef struct gpuferry_connect_options {
    size_t struct_size;
    const char *socket;         /* Default: GPUFERRY_SOCKET, else the host's daemons, else a private one. */
    const char *daemon_program; /* The `gpuferry` program that runs a private daemon. */
    uint64_t flags;             /* GPUFERRY_FAIL_ON_FALLBACK, which GPUFERRY_STRICT=1 also turns on. */
} gpuferry_connect_options;

/* The options may be NULL. */
int gpuferry_connect(const gpuferry_connect_options *options, gpuferry_client **client);
/* Waits for the client's transfers, discards its uncommitted atomic files, and frees it. */
void gpuferry_disconnect(gpuferry_client *client);

/* ---- Memory. A buffer also works with the process's other clients. ---- */

enum { GPUFERRY_HOST = 0, GPUFERRY_GPU = 1 };

/* Allocates zeroed host memory that is shared with the daemon, so that the drive uses it with no copy. */
int gpuferry_alloc(gpuferry_client *client, size_t size, void **address, gpuferry_buffer **buffer);
/* Registers the caller's own GPUFERRY_HOST or GPUFERRY_GPU memory. Keep it allocated until it is released. */
int gpuferry_register(gpuferry_client *client, uint32_t kind, void *address, size_t size,
                      gpuferry_buffer **buffer);
/* Waits for the buffer's transfers and frees it. Afterwards nothing of gpuferry's uses the memory. */
void gpuferry_release(gpuferry_buffer *buffer);

/* ---- Files. A path is one that this process can open, or FOLDER:path in a folder of the daemon. ---- */

enum { GPUFERRY_READ = 0, GPUFERRY_WRITE = 1 };
enum {
    GPUFERRY_IN_PLACE = 0, /* The write is visible to readers. It creates the file, and never truncates. */
    GPUFERRY_SYNC = 1,     /* The write is also durable. */
    GPUFERRY_ATOMIC = 2    /* The whole file is replaced durably, or not at all. */
};

typedef struct gpuferry_open_options {
    size_t struct_size;
    uint32_t direction;          /* GPUFERRY_WRITE also allows reads, if the file's permissions do. */
    uint32_t mode;               /* What gpuferry_commit guarantees of the writes. */
    uint64_t expected_size;      /* The space to allocate in advance for an atomic write. */
    const gpuferry_buffer *near; /* Opens the file on the daemon that is nearest to this memory. */
} gpuferry_open_options;

/* Opens a file for many transfers. With NULL options, it is opened for reading. */
int gpuferry_open(gpuferry_client *client, const char *path, const gpuferry_open_options *options,
                  gpuferry_file **file);
/* The same for a descriptor, which stays the caller's and may be closed at once. It cannot be atomic. */
int gpuferry_open_fd(gpuferry_client *client, int fd, const gpuferry_open_options *options,
                     gpuferry_file **file);
/* Waits for the file's transfers, carries out its mode, and frees it even on failure. It fails if any of the
 * file's writes did. */
int gpuferry_commit(gpuferry_file *file);
/* Waits for the file's transfers and frees it. An atomic write is discarded. */
void gpuferry_close(gpuferry_file *file);

/* ---- Transfers ---- */

enum { GPUFERRY_NORMAL = 0, GPUFERRY_URGENT = 1, GPUFERRY_BULK = 2 };

/* Any offsets and length work. Like struct iovec, this struct will never grow. */
typedef struct gpuferry_segment {
    const gpuferry_buffer *buffer;
    uint64_t buffer_offset;
    uint64_t file_offset;
    uint64_t length;
} gpuferry_segment;

/* A read or a write of one file. In an array, every element has the same struct_size. */
typedef struct gpuferry_transfer {
    size_t struct_size;
    const gpuferry_file *file; /* Set either this or the path. */
    const char *path;
    const gpuferry_segment *segments;
    size_t segment_count;
    uint32_t direction;
    uint32_t mode; /* What the write guarantees when it ends. GPUFERRY_ATOMIC needs a path. */
    uint32_t priority;
    uint32_t permissions; /* Of a new file, before the umask. The default is 0666. */
} gpuferry_transfer;

/* The strings are never NULL, and live as long as the batch. The times overlap. */
typedef struct gpuferry_completion {
    size_t struct_size;
    uint64_t bytes;         /* After a failure, the bytes done without a gap from the first segment on. */
    uint64_t bytes_bounced; /* The bytes that passed through a bounce buffer. */
    const char *route;      /* "host", "staged" or "gds"; "" if none was chosen. */
    const char *engine;     /* "io_uring", "threads" or "cufile"; "" if none was chosen. */
    const char *copied_by;  /* "daemon" or "client" for GPU memory, and else "". */
    const char *reason;     /* Why it ran this way, with every fallback. */
    uint64_t start_unix_ns;
    uint64_t queued_ns;  /* From the start to its first I/O or copy. */
    uint64_t storage_ns; /* How long it had file I/O in flight. */
    uint64_t copy_ns;    /* How long it had a copy in flight. */
    uint64_t sync_ns;    /* How long it took to make a write durable. */
    uint64_t total_ns;
    uint64_t bytes_from_cache; /* The bytes that came from the read-through cache. */
    uint64_t bytes_shared;     /* The bytes that came from a read that another transfer had started. */
} gpuferry_completion;

#define GPUFERRY_ALL_STREAMS ((void *)(intptr_t)-1)
enum { GPUFERRY_FOREVER = -1 }; /* A timeout, like any negative one. A timeout of 0 polls. */
enum { GPUFERRY_PENDING = 1 };  /* The wait timed out, and the memory is still in use. */

/* Starts transfers, which run in any order, and does not block. On failure it has started none.
 * The stream is a CUstream or cudaStream_t, NULL for the default stream, or GPUFERRY_ALL_STREAMS. Transfers of
 * GPU memory follow the work that it holds now. Its later work does not wait for them. */
int gpuferry_submit(gpuferry_client *client, const gpuferry_transfer *transfers, size_t count, void *stream,
                    gpuferry_batch **batch);
/* Returns GPUFERRY_PENDING until every transfer has ended, and then 0 or the error of the first that failed. */
int gpuferry_wait(gpuferry_batch *batch, int64_t timeout_ns);
/* The same for one transfer. If that has ended, even by failing, this fills the completion unless it is NULL. */
int gpuferry_wait_one(gpuferry_batch *batch, size_t index, int64_t timeout_ns, gpuferry_completion *completion);
/* Asks the transfers to stop, and does not wait. Each ends with -ECANCELED unless it was too far along. */
int gpuferry_cancel(gpuferry_batch *batch);
/* Cancels the transfers that have not ended, waits until they have, and frees the batch. */
void gpuferry_free_batch(gpuferry_batch *batch);

#ifdef __cplusplus
}
#endif

#endif
