#ifndef PSD_TESTS_TRAIN_FUZZ_INPUT_H
#define PSD_TESTS_TRAIN_FUZZ_INPUT_H

#include <stddef.h>
#include <stdint.h>

/* The first byte chooses the format and the batch size, and the rest is the file. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#endif
