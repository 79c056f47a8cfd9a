/* rounds.h: how long the seeded tests run, and from which seed. */
#ifndef PSD_TESTS_ROUNDS_H
#define PSD_TESTS_ROUNDS_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

/* A sanitizer's own memory hides what the product uses. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED true
#else
#define SANITIZED false
#endif

static inline double number_from(const char *variable, double fallback)
{
    const char *text = getenv(variable);
    return text ? strtod(text, NULL) : fallback;
}

/* A count of rounds or steps, times PSD_TEST_SCALE, and at least 1. */
static inline size_t scaled(size_t count)
{
    return (size_t)fmax(1,
                        round((double)count * number_from("PSD_TEST_SCALE", SANITIZED ? 0.3 : 1)));
}

/* The seed of a test's first round: PSD_TEST_SEED, or 1. */
static inline uint64_t first_seed(void)
{
    return (uint64_t)number_from("PSD_TEST_SEED", 1);
}

#endif
