/* trainer.c: a trainer that tests steer through standard input, on the public header alone.
 *
 * Its arguments are the servers, the job and the number of a psd_mode. Its commands:
 *
 *   table NAME [WIDTH]     use this table; with a width, create it with SGD at rate 1
 *   add CONSTANT           the slot's constant, from now on
 *   push KEY...            one step, with a gradient of 1 in every column
 *   checkpoint NAME
 *
 * Each line is answered with "ok". The end of the input closes the client. */
#include <psd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_KEYS = 1024, MAX_WIDTH = 16 };

static psd_client *client;
static psd_table *table;
static uint64_t key_add;

static const char *next_word(void)
{
    return strtok(NULL, " \n");
}

static int use_table(void)
{
    const char *name = next_word();
    const char *width = next_word();
    psd_table_spec spec = {.size = sizeof spec, .optimizer = {.kind = PSD_SGD, .rate = 1}};
    spec.width = width ? (uint32_t)strtoul(width, NULL, 10) : 0;
    return psd_table_open(client, name, width ? &spec : NULL, &table);
}

static int push(void)
{
    static uint64_t keys[MAX_KEYS];
    static float ones[MAX_KEYS * MAX_WIDTH];
    for (size_t i = 0; i < sizeof ones / sizeof *ones; i++)
        ones[i] = 1;
    psd_slot slot = {.keys = keys, .key_add = key_add};
    for (const char *word; slot.count < MAX_KEYS && (word = next_word());)
        keys[slot.count++] = strtoull(word, NULL, 10);
    psd_batch batch = {.size = sizeof batch, .slots = &slot, .slot_count = 1};
    psd_gradient gradient = {.slots = &(psd_matrix){.data = ones}};
    psd_table_spec spec = {.size = sizeof spec};
    psd_push_options ctr = {.size = sizeof ctr, .batch_size = 1};
    uint64_t step;
    return psd_table_describe(table, &spec) ||
           psd_prefetch(table, &batch, NULL, &gradient.ticket) ||
           psd_push(table, &gradient, 1, spec.optimizer.kind == PSD_CTR ? &ctr : NULL, NULL) ||
           psd_last_step(client, &step, NULL, NULL) || psd_step(client, step + 1, NULL, 0);
}

static int obey(const char *command)
{
    if (!strcmp(command, "table"))
        return use_table();
    if (!strcmp(command, "push"))
        return push();
    if (!strcmp(command, "checkpoint"))
        return psd_checkpoint(client, next_word());
    key_add = strtoull(next_word(), NULL, 10);
    return 0;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        return 2;
    psd_options options = {.size = sizeof options,
                           .servers = argv[1],
                           .job = argv[2],
                           .device = "cpu",
                           .mode = (psd_mode)strtoul(argv[3], NULL, 10)};
    int failed = psd_open(&options, &client);
    static char line[32 * MAX_KEYS];
    while (!failed && fgets(line, sizeof line, stdin)) {
        failed = obey(strtok(line, " \n"));
        puts(failed ? psd_last_error() : "ok");
        fflush(stdout);
    }
    if (failed || psd_close(client)) {
        fprintf(stderr, "%s\n", psd_last_error());
        return 1;
    }
    return 0;
}
