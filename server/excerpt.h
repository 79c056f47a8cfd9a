/* excerpt.h: rows from a checkpoint's image, a partition at a time. */
#ifndef PSD_SERVER_EXCERPT_H
#define PSD_SERVER_EXCERPT_H

#include "server/part.h"
#include "server/rowset.h"

/* Fills an empty partition. Nothing in it then counts as changed. */
int psd_partition_load(psd_rowset *set, const psd_image *image, uint32_t partition,
                       const char *activity);

/* One partition of one image, for a walk in little memory. A zeroed one is empty. */
typedef struct psd_excerpt {
    psd_rowset *set;
    uint32_t partition;
} psd_excerpt;

int psd_excerpt_load(psd_excerpt *excerpt, const psd_image *image, const PsdTable *table,
                     uint32_t partition, const char *activity);
void psd_excerpt_free(psd_excerpt *excerpt);

#endif
