#include "common.h"

#include <err.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int fail(failure *why, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(why->message, sizeof why->message, format, arguments);
    va_end(arguments);
    return -1;
}

int fail_at(failure *why, const char *path, uint64_t line)
{
    failure cause = *why;
    return fail(why, "%s:%" PRIu64 ": %s", path, line, cause.message);
}

static void *checked(void *memory, size_t count, size_t size)
{
    if (!memory)
        errx(EXIT_FAILURE, "out of memory for %zu items of %zu bytes", count, size);
    return memory;
}

void *allocate(size_t count, size_t size)
{
    return checked(calloc(count, size), count, size);
}

void *enlarge(void *items, size_t *capacity, size_t count, size_t size)
{
    *capacity = count + count / 2;
    return checked(reallocarray(items, *capacity, size), *capacity, size);
}

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}
