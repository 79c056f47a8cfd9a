/* common.h: failures and growing arrays. */
#ifndef TRAIN_COMMON_H
#define TRAIN_COMMON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A function that takes a failure returns zero, or -1 having written the cause there. */
typedef struct failure {
    char message[2048];
} failure;

int fail(failure *why, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Puts "PATH:LINE: " before the cause, and returns -1. */
int fail_at(failure *why, const char *path, uint64_t line);

#define TRY(call)                                                                                  \
    do {                                                                                           \
        if ((call) < 0)                                                                            \
            return -1;                                                                             \
    } while (0)

/* These two exit if memory runs out, which leaves the job at its last checkpoint. */
void *allocate(size_t count, size_t size); /* zeroed */
void *enlarge(void *items, size_t *capacity, size_t count, size_t size);

#define ARRAY(type)                                                                                \
    struct {                                                                                       \
        type *items; /* NOLINT(bugprone-macro-parentheses) */                                      \
        size_t count, capacity;                                                                    \
    }

#define RESERVE(array, total)                                                                      \
    do {                                                                                           \
        if ((total) > (array).capacity)                                                            \
            (array).items =                                                                        \
                enlarge((array).items, &(array).capacity, (total), sizeof *(array).items);         \
    } while (0)

#define APPEND(array, item)                                                                        \
    do {                                                                                           \
        RESERVE(array, (array).count + 1);                                                         \
        (array).items[(array).count++] = (item);                                                   \
    } while (0)

double seconds_now(void);

#endif
