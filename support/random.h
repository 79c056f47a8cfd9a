/* random.h: seeded random numbers (splitmix64) for tests and benchmarks. */
#ifndef PSD_SUPPORT_RANDOM_H
#define PSD_SUPPORT_RANDOM_H

#include <stdbool.h>
#include <stdint.h>

#define SUPPORT_GOLDEN UINT64_C(0x9e3779b97f4a7c15)

static inline uint64_t support_mix(uint64_t x)
{
    x += SUPPORT_GOLDEN;
    x = (x ^ x >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ x >> 27) * UINT64_C(0x94d049bb133111eb);
    return x ^ x >> 31;
}

static inline uint64_t support_random(uint64_t *state)
{
    uint64_t value = support_mix(*state);
    *state += SUPPORT_GOLDEN;
    return value;
}

/* In [0, 1). */
static inline double support_fraction(uint64_t *state)
{
    return (double)(support_random(state) >> 11) * 0x1p-53;
}

/* From `low` to `high`, both included. */
static inline uint64_t support_between(uint64_t *state, uint64_t low, uint64_t high)
{
    return low + support_random(state) % (high - low + 1);
}

static inline bool support_one_in(uint64_t *state, uint64_t n)
{
    return support_random(state) % n == 0;
}

#endif
