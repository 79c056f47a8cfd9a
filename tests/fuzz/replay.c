/* replay.c: runs a fuzz target on the files that it is given, and on seeded damage to them. */
#include <stdio.h>
#include <string.h>

#include "support/random.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_SEED_BYTES = 1 << 16, ROUNDS = 40 };

int main(int argc, char **argv)
{
    uint64_t random = 1;
    for (int i = 1; i < argc; i++) {
        uint8_t seed[MAX_SEED_BYTES];
        FILE *file = fopen(argv[i], "rb");
        size_t size = file ? fread(seed, 1, sizeof seed, file) : 0;
        if (!size || size == sizeof seed || fclose(file))
            return 1;
        LLVMFuzzerTestOneInput(seed, size);
        for (int round = 0; round < ROUNDS; round++) {
            uint8_t copy[MAX_SEED_BYTES];
            memcpy(copy, seed, size);
            copy[support_random(&random) % size] = seed[support_random(&random) % size];
            LLVMFuzzerTestOneInput(copy, round % 4 ? size : support_random(&random) % size);
        }
    }
    return argc < 2;
}
