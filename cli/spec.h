/* spec.h: a table's description from the command line, and to and from JSON. */
#ifndef PSD_CLI_SPEC_H
#define PSD_CLI_SPEC_H

#include "cli/report.h"

/* That of a new table, with a width of zero. */
psd_table_spec spec_default(psd_optimizer_kind kind);

/* Applies the options that were given. Another kind of optimizer starts from its defaults. */
int optimizer_from_options(const request *r, psd_optimizer *optimizer);
int spec_from_options(const request *r, psd_table_spec *spec);

/* An object with the table's name, description and rows. */
json_t *table_to_json(const psd_table_info *table);
int spec_from_json(json_t *table, psd_table_spec *spec);

/* Adds what training has left on a table: its pushes, and its slots' constants. */
int add_history(json_t *object, psd_table *table);
int set_slot_constants(psd_table *table, const json_t *list);

#endif
