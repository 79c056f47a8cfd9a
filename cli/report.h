/* report.h: what psctl shows. A command builds its result once, as JSON, and people get the same
 * values as a table. A member's name decides its look: one that ends in "bytes" is a size, in "_s"
 * a duration in seconds, and in "time" a date. */
#ifndef PSD_CLI_REPORT_H
#define PSD_CLI_REPORT_H

#include <jansson.h>

#include "cli/request.h"

/* 64 bits do not survive every JSON reader, so keys, seeds and hashes are strings. */
json_t *json_key(uint64_t key);
json_t *json_hash(uint64_t hash);

/* The double that has the float's shortest digits. */
json_t *json_float(float value);

/* These take the item, which may be NULL for lack of memory. */
int report_add(json_t *array, json_t *item);
int report_set(json_t *object, const char *name, json_t *item);

/* `columns` are the members to show, separated by spaces. */
void report_print_table(const json_t *rows, const char *columns);

/* These take the value, and print it unless `rc` is a failure, which they return. */
int report_json(int rc, json_t *value);
int report_table(const request *r, int rc, json_t *rows, const char *columns);
int report_fields(const request *r, int rc, json_t *object);
__attribute__((format(printf, 4, 5))) int report_done(const request *r, int rc, json_t *value,
                                                      const char *format, ...);

/* Asks on the terminal, unless --yes was given. The text completes "about to ...". */
__attribute__((format(printf, 2, 3))) int confirm(const request *r, const char *format, ...);

/* A line that is redrawn on standard error, if that is a terminal. */
typedef struct progress {
    const char *verb, *name;
    uint64_t started_ns, shown_ns;
} progress;

progress progress_start(const char *verb, const char *name);
void progress_show(progress *p, uint64_t rows, double share);
void progress_end(progress *p);

/* Visits a table's rows, or its changes since a checkpoint, with progress if `rows` are expected.
 */
int scan_rows(psd_table *table, const char *since, uint64_t rows, progress *shown,
              int (*visit)(void *, const psd_changes *), void *context);

#endif
