#include "cli/commands.h"

#include <string.h>

#define TAKES_VIEW (TAKES(CHECKPOINT) | TAKES(LIVE))
#define TAKES_FILE (TAKES(FORMAT) | TAKES(STATE) | TAKES(NO_DIGEST) | TAKES(STEPS_PER_DAY))
#define READS_LATEST "It reads the job's latest checkpoint, unless told otherwise."
#define EDITS "It makes a checkpoint, and is refused while a trainer runs the job."

const command commands[] = {
    {"status", run_status, "", 0, "Show each server, and the jobs",
     "It fails if a server does not answer."},
    {"top", run_top, "", TAKES(INTERVAL) | TAKES(COUNT),
     "Watch the servers' traffic, and the clients", "With --json, each update is one line."},
    {"jobs", run_jobs, "", 0, "List the jobs", NULL},
    {"clients", run_clients, "", 0, "List the trainers and readers of all jobs", NULL},
    {"tables", run_tables, "", TAKES(CHECKPOINT), "List the job's tables",
     "Without --checkpoint, it shows what the servers hold now."},
    {"describe", run_describe, "TABLE", TAKES(CHECKPOINT), "Show a table's description",
     "Without --checkpoint, it shows what the servers hold now."},
    {"stats", run_stats, "TABLE", TAKES_VIEW,
     "Show the spread of weights and norms, and each server's share", READS_LATEST},
    {"get", run_get, "TABLE KEY...", TAKES_VIEW | TAKES(STATE), "Print rows by key",
     READS_LATEST " Put -- before a negative key."},
    {"digest", run_digest, "TABLE", TAKES_VIEW, "Print a hash of all keys, weights and state",
     "It depends on neither order nor sharding. " READS_LATEST},
    {"plan", run_plan, "",
     TAKES(ROWS) | TAKES(WIDTH) | TAKES(OPTIMIZER) | TAKES(BATCH) | TAKES(SLOTS) |
         TAKES(SAMPLE_KEYS) | TAKES(LOOKAHEAD) | TAKES(DEVICE_ROWS) | TAKES(HOST_ROWS) |
         TAKES(SHARDS),
     "Work out the memory that a table takes in each tier",
     "--rows and --width are required. The caches' figures are for one trainer, and the server's "
     "for each server. It contacts none."},
    {"create", run_create, "TABLE", TAKES_SPEC, "Create an empty table",
     "--width is required. " EDITS},
    {"clone", run_clone, "TABLE NEW", TAKES(WITH_ROWS),
     "Copy a table's description, or its rows too", EDITS},
    {"rename", run_rename, "TABLE NEW", 0, "Rename a table", EDITS},
    {"drop", run_drop, "TABLE", 0, "Delete a table", EDITS},
    {"drop-job", run_drop_job, "JOB", 0, "Delete a job, with all its tables and checkpoints", NULL},
    {"shrink", run_shrink, "TABLE",
     TAKES(MAX_UNSEEN) | TAKES(DECAY) | TAKES(DELETE_THRESHOLD) | TAKES(DRY_RUN),
     "Delete stale rows, and decay the counts of ctr rows", EDITS},
    {"dump", run_dump, "[TABLE]", TAKES_VIEW | TAKES_FILE | TAKES(OUTPUT) | TAKES(SINCE),
     "Write the rows of a table, or of all tables",
     "Text has a line for each row: the key, a tab, and values that read back exactly. With "
     "--output, the dump gets a manifest, and appears only once it is whole. " READS_LATEST},
    {"load", run_load, "[TABLE] PATH",
     TAKES_SPEC | TAKES_FILE | TAKES(REPLACE) | TAKES(TENSOR) | TAKES(DECIMAL_COMMA),
     "Read rows into a table, or all the tables of a dump",
     "PATH is a file, a folder, or - for standard input; text may be gzipped. Rows overwrite those "
     "of the same key. An absent table is created, from the dump's manifest and the options. A "
     "load "
     "that fails changes nothing. " EDITS},
    {"checkpoint list", run_checkpoint_list, "", 0, "List the job's checkpoints", NULL},
    {"checkpoint verify", run_checkpoint_verify, "[CHECKPOINT]", 0,
     "Read back a checkpoint, or an exported folder",
     "The default is the latest. A folder needs no server."},
    {"checkpoint restore", run_checkpoint_restore, "CHECKPOINT", 0,
     "Take the job back to a checkpoint",
     "Later named checkpoints stay. It is refused while a trainer runs the job."},
    {"checkpoint fork", run_checkpoint_fork, "[CHECKPOINT] NEW_JOB", TAKES_OPTIMIZER | TAKES(TABLE),
     "Start a new job from a checkpoint",
     "The default is the latest. With --optimizer, the tables get that one, with fresh state."},
    {"checkpoint drop", run_checkpoint_drop, "CHECKPOINT", 0, "Delete a checkpoint",
     "The latest only loses its name, since the job stands on it."},
    {"checkpoint export", run_checkpoint_export, "[CHECKPOINT] FOLDER", 0,
     "Copy a checkpoint into a new folder",
     "The default is the latest. The folder can be imported on any number of servers."},
    {"checkpoint import", run_checkpoint_import, "FOLDER", 0,
     "Make the job a copy of an exported checkpoint", "The job must have no tables."},
    {"keygen", run_keygen, "FILE", TAKES(ROLE), "Write a new key for TLS",
     "Give the file to clients, and add it to each server's key_file."},
    {0},
};

const command *command_find(char **words, int count, int *used)
{
    for (const command *c = commands; count && c->name; c++) {
        size_t length = strcspn(c->name, " ");
        *used = c->name[length] ? 2 : 1;
        if (count >= *used && strlen(words[0]) == length && !strncmp(words[0], c->name, length) &&
            (*used == 1 || !strcmp(words[1], c->name + length + 1)))
            return c;
    }
    return NULL;
}

bool command_takes(const command *c, option_id option)
{
    return option < COMMON_OPTIONS || (c && c->options >> option & 1);
}
