/* fill_caches.c: trains on new keys until both caches are full, then prints the rows in each.
 *
 *   fill-caches SERVERS TABLE ROWS BATCH LOOKAHEAD DEVICE_BYTES HOST_BYTES DEVICE */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/error.h"

enum { MAX_BATCH = 8192, MAX_LOOKAHEAD = 8, MAX_WIDTH = 128 };

static int train(psd_client *client, psd_table *table, uint64_t steps, size_t batch,
                 uint64_t lookahead)
{
    static uint64_t fresh[MAX_BATCH];
    psd_ticket tickets[MAX_LOOKAHEAD + 1];
    uint64_t(*keys)[MAX_BATCH];
    psd_matrix matrix = {0};
    PSD_TRY(psd_device_alloc(client, (MAX_LOOKAHEAD + 1) * sizeof fresh, (void **)&keys));
    PSD_TRY(psd_device_alloc(client, sizeof(float) * MAX_BATCH * MAX_WIDTH, (void **)&matrix.data));
    for (uint64_t step = 0; step < steps + lookahead; step++) {
        size_t at = step % (lookahead + 1);
        for (size_t i = 0; i < batch; i++)
            fresh[i] = step * batch + i;
        PSD_TRY(psd_device_copy(client, keys[at], fresh, batch * sizeof *fresh, NULL));
        psd_slot slot = {.keys = keys[at], .count = batch};
        psd_batch next = {.size = sizeof next, .slots = &slot, .slot_count = 1};
        if (step < steps)
            PSD_TRY(psd_prefetch(table, &next, NULL, &tickets[at]));
        if (step < lookahead)
            continue;
        psd_gradient gradient = {tickets[(step + 1) % (lookahead + 1)], &matrix, NULL};
        PSD_TRY(psd_pull(table, gradient.ticket, &matrix, NULL));
        PSD_TRY(psd_push(table, &gradient, 1, NULL, NULL));
    }
    psd_device_free(client, keys);
    psd_device_free(client, matrix.data);
    return 0;
}

static int measure(char **words)
{
    uint64_t numbers[5];
    for (size_t i = 0; i < 5; i++)
        numbers[i] = strtoull(words[2 + i], NULL, 10);
    psd_options options = {.size = sizeof options,
                           .servers = words[0],
                           .device = words[7],
                           .device_cache_bytes = numbers[3],
                           .host_cache_bytes = numbers[4]};
    psd_client *client;
    psd_table *table;
    psd_stats stats = {.size = sizeof stats};
    PSD_TRY(psd_open(&options, &client));
    PSD_TRY(psd_table_open(client, words[1], NULL, &table));
    PSD_TRY(train(client, table, numbers[0] / numbers[1], numbers[1], numbers[2]));
    PSD_TRY(psd_table_stats(table, &stats));
    printf("%" PRIu64 " %" PRIu64 "\n", stats.device_rows, stats.host_rows);
    return psd_close(client);
}

int main(int argc, char **argv)
{
    if (argc == 9 && measure(argv + 1) == 0)
        return 0;
    fprintf(stderr, "%s\n", psd_last_error());
    return 1;
}
