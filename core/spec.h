/* spec.h: the rules of a table's description. */
#ifndef PSD_CORE_SPEC_H
#define PSD_CORE_SPEC_H

#include "psd.h"

/* One row for each number in psd_optimizer. */
typedef struct psd_setting {
    const char *name; /* the member, such as "ctr.scalar.rate" */
    size_t offset;    /* of that double */
    unsigned kinds;   /* a bit for each optimizer kind that uses it */
    double min, max;
} psd_setting;

extern const psd_setting psd_settings[];
extern const size_t psd_setting_count;

double *psd_setting_in(const psd_optimizer *optimizer, const psd_setting *setting);

/* NULL for a value that is not a kind. */
const char *psd_optimizer_name(psd_optimizer_kind kind);
const char *psd_initializer_name(psd_initializer_kind kind);

/* Validates a spec, and puts it into its one canonical form. */
int psd_spec_check(psd_table_spec *spec);

/* PSD_EMISMATCH naming the first difference between two checked specs, rates apart. */
int psd_spec_match(const char *table, const psd_table_spec *stored, const psd_table_spec *wanted);

#endif
