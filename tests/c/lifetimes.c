/* Cancelling, freeing, forking and exiting. The daemon serves the subdirectory `slow` at 1 MiB a second. */
#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>

#include "support.h"

#define SLOW_SIZE (48 * MIB)

static void *wait_for_cancel(void *batch) {
    FAILS(gpuferry_wait(batch, GPUFERRY_FOREVER), ECANCELED, "cancelled");
    return NULL;
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void timeouts_and_cancelling(void) {
    gpuferry_client *client = connected();
    memory it = shared_memory(client, SLOW_SIZE);
    make_file(getenv("SLOW_FILE"), SLOW_SIZE);
    gpuferry_batch *batch = submitted(client, read_of("slow:f", &(gpuferry_segment){it.buffer, 0, 0, SLOW_SIZE}), NULL);
    CHECK(gpuferry_wait(batch, 0) == GPUFERRY_PENDING);
    pthread_t waiters[2];
    /* A timeout must pass both when this thread waits alone and when others wait too. */
    for (int i = 0; i < 2; i++) {
        int64_t start = now();
        CHECK(gpuferry_wait_one(batch, 0, 50 * MILLISECOND, NULL) == GPUFERRY_PENDING);
        CHECK(now() - start >= 50 * MILLISECOND);
        OK(pthread_create(&waiters[i], NULL, wait_for_cancel, batch));
        usleep(20000);
    }
    OK(gpuferry_cancel(batch));
    for (int i = 0; i < 2; i++) OK(pthread_join(waiters[i], NULL));
    gpuferry_completion done = {.struct_size = sizeof done};
    FAILS(gpuferry_wait_one(batch, 0, 0, &done), ECANCELED, "cancelled");
    CHECK(done.bytes < SLOW_SIZE && matches(it.bytes, 0, done.bytes));
    gpuferry_free_batch(batch);
    free_memory(it);
    gpuferry_disconnect(client);
}

static void freeing_a_batch_stops_it(void) {
    gpuferry_client *client = connected();
    make_file(getenv("SLOW_FILE"), SLOW_SIZE);
    for (int is_own = 0; is_own < 2; is_own++) {
        memory it = (is_own ? own_memory : shared_memory)(client, SLOW_SIZE);
        gpuferry_segment whole = {it.buffer, 0, 0, SLOW_SIZE};
        gpuferry_batch *batch = submitted(client, read_of("slow:f", &whole), NULL);
        CHECK(gpuferry_wait(batch, 100 * MILLISECOND) == GPUFERRY_PENDING);
        gpuferry_free_batch(batch);
        CHECK(is_all(it.bytes + SLOW_SIZE - MIB, 0, MIB));
        memset(it.bytes, 9, SLOW_SIZE);
        usleep(300000);
        CHECK(is_all(it.bytes, 9, SLOW_SIZE));
        free_memory(it);
    }
    gpuferry_disconnect(client);
}

/* Frees the four handles in each of the 24 orders, with a read in flight. */
static void freeing_in_any_order(void) {
    const size_t size = 9 * MIB;
    make_file("f", size);
    for (unsigned number = 0; number < 256; number++) {
        unsigned order[] = {number & 3, number >> 2 & 3, number >> 4 & 3, number >> 6};
        if ((1 << order[0] | 1 << order[1] | 1 << order[2] | 1 << order[3]) != 15) continue;
        gpuferry_client *client = connected();
        memory own = own_memory(client, size), shared = shared_memory(client, MIB);
        gpuferry_segment segments[] = {{own.buffer, 0, 0, size}, {shared.buffer, 0, 0, MIB}};
        gpuferry_transfer read = read_of(NULL, segments);
        gpuferry_file *file;
        OK(gpuferry_open(client, "f", NULL, &file));
        read.file = file;
        read.segment_count = 2;
        gpuferry_batch *batch = submitted(client, read, NULL);
        for (int step = 0; step < 4; step++) {
            if (order[step] == 0) gpuferry_disconnect(client);
            if (order[step] == 1) gpuferry_close(file);
            if (order[step] == 2) free_memory(shared), free_memory(own);
            if (order[step] == 3) gpuferry_free_batch(batch), batch = NULL;
            /* Each of the other three waits for the read. */
            if (batch) OK(gpuferry_wait(batch, 0));
        }
    }

    gpuferry_client *client = connected();
    gpuferry_open_options options = {.struct_size = sizeof options, GPUFERRY_WRITE, GPUFERRY_ATOMIC};
    gpuferry_file *file;
    OK(gpuferry_open(client, "f", &options, &file));
    gpuferry_disconnect(client);
    FAILS(gpuferry_commit(file), ENOTCONN, "connect again");
    CHECK(file_matches("f", size));
}

static void a_forked_child(void) {
    gpuferry_client *client = connected();
    memory it = shared_memory(client, MIB);
    gpuferry_segment whole = {it.buffer, 0, 0, MIB};
    gpuferry_open_options options = {.struct_size = sizeof options, GPUFERRY_WRITE, GPUFERRY_ATOMIC};
    gpuferry_transfer write = write_of(NULL, &whole, 0);
    gpuferry_file *file;
    fill(it.bytes, 0, MIB);
    OK(gpuferry_open(client, "f", &options, &file));
    write.file = file;
    gpuferry_batch *batch = submitted(client, write, NULL);
    /* AddressSanitizer's allocator is not safe across a fork while another thread uses it. */
    OK(gpuferry_wait(batch, GPUFERRY_FOREVER));
    usleep(300000);
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        FAILS(run(client, write), ENOTCONN, "client belongs to the parent");
        FAILS(gpuferry_wait(batch, GPUFERRY_FOREVER), ENOTCONN, "batch belongs to the parent");
        FAILS(gpuferry_commit(file), ENOTCONN, "file belongs to the parent");
        gpuferry_client *own = connected();
        FAILS(run(own, write_of("g", &whole, 0)), ENOTCONN, "buffer belongs to the parent");
        gpuferry_free_batch(batch);
        gpuferry_release(it.buffer);
        gpuferry_disconnect(client);
        OK(gpuferry_register(own, GPUFERRY_HOST, it.bytes, MIB, &it.buffer));
        OK(run(own, write_of("g", &(gpuferry_segment){it.buffer, 0, 0, MIB}, 0)));
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    OK(gpuferry_commit(file));
    CHECK(file_matches("f", MIB) && file_matches("g", MIB));
    gpuferry_free_batch(batch);
    free_memory(it);
    gpuferry_disconnect(client);
}

static gpuferry_client *global_client;
static memory global_memory;

static void finish_at_exit(void) {
    gpuferry_segment whole = {global_memory.buffer, 0, 0, MIB};
    OK(run(global_client, write_of("f", &whole, GPUFERRY_ATOMIC)));
    CHECK(file_matches("f", MIB));
    FAILS(run(global_client, read_of("missing", &whole)), ENOENT, "missing");
    free_memory(global_memory);
    gpuferry_disconnect(global_client);
}

/* The destructor of a C++ global runs at this time too, when thread-local objects have been destroyed. */
static void calls_during_exit(void) {
    global_client = connected();
    global_memory = shared_memory(global_client, MIB);
    fill(global_memory.bytes, 0, MIB);
    FAILS(run(global_client, read_of("f", &(gpuferry_segment){global_memory.buffer, 0, 0, 1})), ENOENT, "f");
    OK(atexit(finish_at_exit));
}

static pid_t private_daemon(void) {
    int pid;
    FILE *file = fopen("pid", "r");
    CHECK(file && fscanf(file, "%d", &pid) == 1 && fclose(file) == 0);
    return pid;
}

/* SIGPIPE has its default action here, as in any C program, so a write to the dead daemon must not raise it. */
static void a_private_daemon_that_is_killed(void) {
    FILE *script = fopen("daemon", "w");
    CHECK(script && fputs("#!/bin/sh\necho $$ >pid\nexec \"$GPUFERRY_BIN\" \"$@\"\n", script) > 0);
    CHECK(fclose(script) == 0 && chmod("daemon", 0700) == 0);
    gpuferry_client *client;
    gpuferry_connect_options options = {.struct_size = sizeof options, .daemon_program = "./absent"};
    FAILS(gpuferry_connect(&options, &client), ENOENT, "cannot start ./absent as a private daemon");
    options.daemon_program = "./daemon";
    OK(gpuferry_connect(&options, &client));
    sigset_t blocked;
    CHECK(pthread_sigmask(SIG_BLOCK, NULL, &blocked) == 0 && !sigismember(&blocked, SIGPIPE));

    memory it = shared_memory(client, MIB);
    make_file("f", MIB);
    pid_t first = private_daemon();
    siginfo_t death;
    OK(kill(first, SIGKILL));
    waitid(P_PID, (id_t)first, &death, WEXITED | WNOWAIT);
    OK(run(client, read_of("f", &(gpuferry_segment){it.buffer, 0, 0, MIB})));
    CHECK(matches(it.bytes, 0, MIB) && private_daemon() != first);
    free_memory(it);
    gpuferry_disconnect(client);
    CHECK(kill(private_daemon(), 0) == -1 && errno == ESRCH);
}

static void *forget_buffers(void *client) {
    for (int i = 0; i < 8; i++) shared_memory(client, 1);
    return NULL;
}

/* The leak check must fail this case. The thread leaves no pointer to the handles on a live stack. */
static void leaking(void) {
    gpuferry_client *client = connected();
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, forget_buffers, client) == 0 && pthread_join(thread, NULL) == 0);
    gpuferry_disconnect(client);
}

const test_case lifetime_cases[] = {
    {"timeouts_and_cancelling", timeouts_and_cancelling},
    {"freeing_a_batch_stops_it", freeing_a_batch_stops_it},
    {"freeing_in_any_order", freeing_in_any_order},
    {"a_forked_child", a_forked_child},
    {"calls_during_exit", calls_during_exit},
    {"a_private_daemon_that_is_killed", a_private_daemon_that_is_killed},
    {"leaking", leaking},
    {NULL, NULL},
};
