/* request.h: a parsed command line, and the commands that serve it. */
#ifndef PSD_CLI_REQUEST_H
#define PSD_CLI_REQUEST_H

#include "client/admin.h"
#include "core/error.h"
#include "core/words.h"

/* Name, flag, letter, argument and help. Those before OUTPUT go with every command. */
#define CLI_OPTIONS(X)                                                                             \
    X(SERVERS, "servers", 's', "LIST",                                                             \
      "unix:PATH or HOST:PORT, separated by commas; or local:DIR. Default: $PSD_SERVERS, or "      \
      "else " PSD_DEFAULT_SERVERS)                                                                 \
    X(JOB, "job", 'j', "NAME", "The job; by default the one named \"default\"")                    \
    X(KEY_FILE, "key-file", 'k', "FILE", "The key for TLS on TCP. Default: $PSD_KEY_FILE")         \
    X(TIMEOUT, "timeout", 0, "TIME", "The deadline of each wait. Default: 60s, and for top 2s")    \
    X(JSON, "json", 0, NULL, "Print JSON")                                                         \
    X(YES, "yes", 'y', NULL, "Do not ask before destroying anything")                              \
    X(HELP, "help", 'h', NULL, "Describe psctl, or a command")                                     \
    X(VERSION, "version", 'V', NULL, "Print the version")                                          \
    X(OUTPUT, "output", 'o', "PATH", "The file to write; without TABLE, or for hugectr, a folder") \
    X(FORMAT, "format", 'f', "NAME",                                                               \
      "text, safetensors, hugectr or paddle. Default: what the path suggests, or text")            \
    X(CHECKPOINT, "checkpoint", 'c', "NAME", "Read this checkpoint, by name or id")                \
    X(LIVE, "live", 0, NULL,                                                                       \
      "Read the servers' current rows, which lag behind a running trainer's caches")               \
    X(STATE, "state", 0, NULL, "Optimizer state follows the weights")                              \
    X(SINCE, "since", 0, "NAME",                                                                   \
      "Only rows changed or deleted since this checkpoint, with their state")                      \
    X(NO_DIGEST, "no-digest", 0, NULL,                                                             \
      "Skip the pass over the whole table that guards an increment against a wrong base")          \
    X(REPLACE, "replace", 0, NULL, "Drop the table first")                                         \
    X(TENSOR, "tensor", 0, "NAME", "The tensor that holds the weights, in a safetensors file")     \
    X(DECIMAL_COMMA, "decimal-comma", 0, NULL, "The text writes one half as 0,5")                  \
    X(STEPS_PER_DAY, "steps-per-day", 0, "N", "Converts Paddle's days unseen to and from steps")   \
    X(WIDTH, "width", 'w', "N", "Weights in a row; of a ctr row, 3 more than its vector")          \
    X(OPTIMIZER, "optimizer", 0, "KIND",                                                           \
      "sgd, adagrad, rowwise-adagrad (the default of a new table), adam or ctr")                   \
    X(RATE, "rate", 0, "R", "The learning rate")                                                   \
    X(SET, "set", 0, "NAME=X,...", "Other settings of the optimizer, as describe names them")      \
    X(INIT, "init", 0, "KIND:A,B",                                                                 \
      "constant:A, uniform:LOW,HIGH or normal:MEAN,DEVIATION. Default: uniform:-0.01,0.01, and "   \
      "for ctr constant:0")                                                                        \
    X(SEED, "seed", 0, "N", "The seed of initial values")                                          \
    X(PADDING_KEY, "padding-key", 0, "KEY", "A key that reads as zeros and is never stored")       \
    X(ADMIT_AFTER, "admit-after", 0, "N", "A key gets a row once pushes have held it N times")     \
    X(WITH_ROWS, "with-rows", 0, NULL, "Copy the rows too")                                        \
    X(MAX_UNSEEN, "max-unseen", 0, "STEPS", "Delete rows last pushed more than STEPS steps ago")   \
    X(DECAY, "decay", 0, "RATE", "ctr: multiply show and click by RATE")                           \
    X(DELETE_THRESHOLD, "delete-threshold", 0, "SCORE", "ctr: then delete rows that score less")   \
    X(DRY_RUN, "dry-run", 'n', NULL, "Count, and change nothing")                                  \
    X(TABLE, "table", 0, "NAME", "Change the optimizer of this table only")                        \
    X(ROLE, "role", 0, "ROLE", "read-only, read-write (the default) or admin")                     \
    X(ROWS, "rows", 0, "N", "Rows in the table, such as 500M")                                     \
    X(BATCH, "batch", 0, "N", "Samples in a batch. Default: 8192")                                 \
    X(SLOTS, "slots", 0, "N", "Features of a sample that use the table. Default: 1")               \
    X(SAMPLE_KEYS, "sample-keys", 0, "N", "Keys in a sample. Default: one for each slot")          \
    X(LOOKAHEAD, "lookahead", 0, "N", "Batches prefetched ahead. Default: 2")                      \
    X(DEVICE_ROWS, "device-rows", 0, "N|P%",                                                       \
      "Rows cached on the device. Default: 5%, and at least a batch")                              \
    X(HOST_ROWS, "host-rows", 0, "N|P%", "Rows cached on the host. Default: 25%")                  \
    X(SHARDS, "shards", 0, "N", "Servers that share the table. Default: 1")                        \
    X(INTERVAL, "interval", 0, "TIME", "Between updates. Default: 1s")                             \
    X(COUNT, "count", 0, "N", "Stop after N updates")

typedef enum option_id {
#define CLI_OPTION_ID(name, ...) OPT_##name,
    CLI_OPTIONS(CLI_OPTION_ID)
#undef CLI_OPTION_ID
        OPTION_COUNT,
    COMMON_OPTIONS = OPT_OUTPUT
} option_id;

#define TAKES(name) (UINT64_C(1) << OPT_##name)
#define TAKES_OPTIMIZER (TAKES(OPTIMIZER) | TAKES(RATE) | TAKES(SET))
#define TAKES_SPEC                                                                                 \
    (TAKES_OPTIMIZER | TAKES(WIDTH) | TAKES(INIT) | TAKES(SEED) | TAKES(PADDING_KEY) |             \
     TAKES(ADMIT_AFTER))

typedef struct request {
    uint64_t given;                   /* TAKES() of each option on the command line */
    const char *values[OPTION_COUNT]; /* NULL if it is not; "" for a switch */
    char **arguments;                 /* after the command, ending with NULL */
    int argument_count;
    psd_options options;
} request;

const char *option_flag(option_id option);

/* These leave the value alone if the option was not given. */
int option_quantity(const request *r, option_id option, psd_unit unit, uint64_t min, uint64_t max,
                    uint64_t *value);
int option_real(const request *r, option_id option, double *value);

int parse_real(const char *text, double *value);
int parse_key(const char *text, uint64_t *key);

/* Fails, and names the option with the thread's message. */
#define fail_option(option) psd_fail(PSD_EINVAL, "--%s: %s", option_flag(option), psd_last_error())

const char *request_job(const request *r);

/* Makes the first SIGINT, SIGTERM or SIGHUP end the command in good order; a second ends it at
 * once. */
void interruption_arm(void);
bool interruption_seen(void *unused);
int interruption_check(void);

/* Opens a client that reads the chosen checkpoint, or the live rows. */
int open_reader(const request *r, psd_client **client);

/* Run `work` between opening and closing. The table is the first argument. An editor's changes are
 * committed unless `work` fails or returns more than zero. */
int with_table(const request *r, int (*work)(const request *, psd_client *, psd_table *));
int with_admin(const request *r, int (*work)(const request *, psd_admin *));
int with_editor(const request *r, int (*work)(const request *, psd_client *, void *),
                void *context);

/* The rows and bytes of a table. The name is the caller's. */
int table_info(psd_client *client, const char *name, psd_table_info *info);

/* Asks first. */
int drop_table(const request *r, psd_client *editor, const char *name);

typedef int command_function(const request *r);
command_function run_status, run_top, run_jobs, run_clients, run_keygen;
command_function run_tables, run_describe, run_get, run_digest, run_stats, run_plan;
command_function run_create, run_clone, run_rename, run_drop, run_drop_job, run_shrink;
command_function run_dump, run_load;
command_function run_checkpoint_list, run_checkpoint_verify, run_checkpoint_restore,
    run_checkpoint_fork, run_checkpoint_drop, run_checkpoint_export, run_checkpoint_import;

#endif
