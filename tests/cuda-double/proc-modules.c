/* Preloaded where the kernel has no /proc/modules, which every GPU host has and cuFile needs.
 * Opening that file then opens an empty one. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const char *stand_in(const char *path) {
    return path && strcmp(path, "/proc/modules") == 0 ? "/dev/null" : path;
}

int open64(const char *path, int flags, ...) {
    static int (*next)(const char *, int, ...);
    mode_t mode = 0;
    if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE) {
        va_list arguments;
        va_start(arguments, flags);
        mode = va_arg(arguments, mode_t);
        va_end(arguments);
    }
    if (!next) next = dlsym(RTLD_NEXT, "open64");
    return next(stand_in(path), flags, mode);
}

FILE *fopen64(const char *path, const char *mode) {
    FILE *(*next)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen64");
    return next(stand_in(path), mode);
}

FILE *fopen(const char *path, const char *mode) {
    return fopen64(path, mode);
}
