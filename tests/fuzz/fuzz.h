/* fuzz.h: what libFuzzer, or replay.c, calls. */
#ifndef PSD_TESTS_FUZZ_FUZZ_H
#define PSD_TESTS_FUZZ_FUZZ_H

#include <stddef.h>
#include <stdint.h>

/* Aborts if a promise of the parser is broken. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#endif
