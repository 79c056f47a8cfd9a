/* portable.h: what lets one header serve gcc and nvcc. */
#ifndef PSD_CORE_PORTABLE_H
#define PSD_CORE_PORTABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "psd's wire and disk formats are little-endian, and are read in place"
#endif

#ifdef __CUDACC__
#define PSD_INLINE static __host__ __device__ __forceinline__
#else
#define PSD_INLINE static inline __attribute__((always_inline, unused))
#endif

#define PSD_CACHE_LINE 64

#define PSD_MIN(a, b) ((a) < (b) ? (a) : (b))
#define PSD_MAX(a, b) ((a) > (b) ? (a) : (b))
#define PSD_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

PSD_INLINE size_t psd_div_up(size_t value, size_t unit)
{
    return (value + unit - 1) / unit;
}

PSD_INLINE size_t psd_round_up(size_t value, size_t unit)
{
    return psd_div_up(value, unit) * unit;
}

/* The bits needed to write `value`: 0 for 0, 3 for 4. */
PSD_INLINE uint32_t psd_bit_width(uint32_t value)
{
#ifdef __CUDA_ARCH__
    return 32 - (uint32_t)__clz((int)value);
#else
    return value ? 32 - (uint32_t)__builtin_clz(value) : 0;
#endif
}

#ifndef __CUDACC__
/* gcc drops a call to a function that only prefetches, unless something in it is volatile. */
PSD_INLINE void psd_prefetch_line(const void *memory)
{
    __builtin_prefetch(memory, 0, 2); /* the second level can wait for more lines at once */
    __asm__ volatile("");
}

PSD_INLINE void psd_prefetch_bytes(const void *memory, size_t bytes)
{
    const size_t most = 10 * (size_t)PSD_CACHE_LINE; /* the hardware takes over from there */
    const char *start = (const char *)memory;
    bytes = PSD_MIN(bytes, most);
    for (size_t at = 0; at < bytes; at += PSD_CACHE_LINE)
        psd_prefetch_line(start + at);
    psd_prefetch_line(start + bytes - 1);
}
#endif

/* Atomics without ordering: the end of a kernel or of a parallel loop publishes their effects.
 * Those that read and write return the old value. */

PSD_INLINE uint32_t psd_atomic_load(const uint32_t *word)
{
#ifdef __CUDA_ARCH__
    return __ldcg(word);
#else
    return __atomic_load_n(word, __ATOMIC_RELAXED);
#endif
}

/* Four words, aligned to 16 bytes. Each is atomic by itself. */
PSD_INLINE void psd_atomic_load_4(const void *memory, uint32_t *words)
{
#ifdef __CUDA_ARCH__
    uint4 all = __ldcg((const uint4 *)memory);
    memcpy(words, &all, sizeof all);
#else
#ifndef __CUDACC__
#pragma GCC unroll 4
#endif
    for (size_t i = 0; i < 4; i++)
        words[i] = psd_atomic_load((const uint32_t *)memory + i);
#endif
}

PSD_INLINE void psd_atomic_store_byte(uint8_t *byte, uint8_t value)
{
#ifdef __CUDA_ARCH__
    __stcg(byte, value);
#else
    __atomic_store_n(byte, value, __ATOMIC_RELAXED);
#endif
}

PSD_INLINE uint32_t psd_atomic_add(uint32_t *word, uint32_t amount)
{
#ifdef __CUDA_ARCH__
    return atomicAdd(word, amount);
#else
    return __atomic_fetch_add(word, amount, __ATOMIC_RELAXED);
#endif
}

PSD_INLINE uint32_t psd_atomic_cas(uint32_t *word, uint32_t expected, uint32_t desired)
{
#ifdef __CUDA_ARCH__
    return atomicCAS(word, expected, desired);
#else
    __atomic_compare_exchange_n(word, &expected, desired, false, __ATOMIC_RELAXED,
                                __ATOMIC_RELAXED);
    return expected;
#endif
}

/* Sanitizers cannot instrument the resolver that picks a clone. Clones give the same bits. */
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__) &&                 \
    !defined(__SANITIZE_ADDRESS__)
#define PSD_VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define PSD_VECTORISED
#endif

#endif
