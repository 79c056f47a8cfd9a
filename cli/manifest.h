/* manifest.h: the JSON that says what a dump holds. docs/psctl.md lists its members.
 *
 * It is manifest.json in a folder, the metadata of a safetensors file, and otherwise a file beside
 * the dump, with MANIFEST_SUFFIX added to the name. */
#ifndef PSD_CLI_MANIFEST_H
#define PSD_CLI_MANIFEST_H

#include <jansson.h>

#include "cli/format.h"
#include "cli/request.h"

#define MANIFEST_VERSION 1
#define MANIFEST_IN_FOLDER "manifest.json"
#define MANIFEST_SUFFIX ".manifest.json"

/* Ends with NULL. */
extern const file_format *const formats[];

/* The format of that name or, if it is NULL, the one that the path suggests. */
int format_choose(const char *name, const char *path, const file_format **format);

/* Refuses the options that the format has no use for. Leaves out the path and the pool. */
int file_options_from(const request *r, const file_format *format, file_options *options);

/* To be freed; NULL for lack of memory. */
char *manifest_text(const json_t *manifest);
int manifest_write(const json_t *manifest, const char *path);

/* That of the dump at `path`, or NULL. */
int manifest_find(const char *path, const file_format *format, json_t **manifest);

/* What a load needs to know of one table. Its strings are the manifest's. */
typedef struct manifest_entry {
    const char *name;
    const char *file; /* in the dump's folder; NULL if the dump is this table alone */
    psd_table_spec spec;
    bool state, increment;
    uint64_t rows, deleted, pushes;
    const char *digest; /* of the table after an increment; or NULL */
    json_t *slot_constants;
} manifest_entry;

int manifest_entry_parse(json_t *table, manifest_entry *entry);

#endif
