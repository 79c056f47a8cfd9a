/* config.h: the daemon's options. One table drives the file, the flags, the help and the manual. */
#ifndef PSD_DAEMON_CONFIG_H
#define PSD_DAEMON_CONFIG_H

#include <stdbool.h>
#include <stdio.h>

#include "core/words.h"

#define CONFIG_TEXT_BYTES 4096
#define CONFIG_OPTIONS 14

typedef char config_text[CONFIG_TEXT_BYTES];

typedef struct daemon_config {
    config_text listen, socket, data_dir, checkpoint_dir, key_file, metrics;
    uint64_t insecure, threads, max_memory, max_connections, lease_timeout, handshake_timeout,
        keep_checkpoints, log_level;
    unsigned lines[CONFIG_OPTIONS]; /* where each option was set; 0 if it was not */
} daemon_config;

typedef enum option_kind {
    OPTION_TEXT,
    OPTION_LIST, /* text, to which a repetition adds after a comma */
    OPTION_SWITCH,
    OPTION_LEVEL,
    OPTION_QUANTITY,
} option_kind;

typedef struct config_option {
    const char *name;
    size_t offset;
    option_kind kind;
    const char *argument, *help;
    const char *example; /* if there is no default to show */
    bool reloads;
    psd_unit unit;
    uint64_t initial, min, max; /* an initial value of 0 is "auto" */
} config_option;

extern const config_option config_options[CONFIG_OPTIONS];

void config_init(daemon_config *config);
int config_set(daemon_config *config, const config_option *option, const char *value,
               unsigned line);

/* After a failure, the configuration is of no use. Not thread-safe. */
int config_read(daemon_config *config, FILE *file, const char *path);

/* A value as the file would have it. It may point into `word`. */
const char *config_value(const daemon_config *config, const config_option *option, psd_word *word);
bool config_same(const daemon_config *a, const daemon_config *b, const config_option *option);
void config_copy(daemon_config *to, const daemon_config *from, const config_option *option);

#endif
