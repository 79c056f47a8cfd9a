#include "server/excerpt.h"

typedef struct loading {
    psd_rowset *set;
    uint32_t partition, records;
    size_t seen;
    psd_key_order order;
} loading;

static int load_entries(void *context, const uint8_t *entries, size_t count)
{
    loading *l = context;
    PSD_TRY(psd_key_order_sort(&l->order, entries, PSD_KEY_BYTES + psd_rowset_row_bytes(l->set),
                               count, l->partition, l->partition + 1));
    /* The index gets its size at once, as far as the entries at hand bear out the file's claim. */
    l->seen += count;
    PSD_TRY(psd_rowset_expect(l->set, l->partition, PSD_MIN(l->records, 16 * l->seen)));
    return psd_rowset_fill(l->set, &l->order);
}

int psd_partition_load(psd_rowset *set, const psd_image *image, uint32_t partition,
                       const char *activity)
{
    const PsdTable *table = psd_rowset_table(set);
    loading l = {set, partition, .records = psd_image_tally(image, table, partition).records};
    int rc = psd_image_read(image, table, partition, activity, load_entries, &l);
    psd_key_order_free(&l.order);
    return rc;
}

void psd_excerpt_free(psd_excerpt *excerpt)
{
    psd_rowset_release(excerpt->set);
    excerpt->set = NULL;
}

int psd_excerpt_load(psd_excerpt *excerpt, const psd_image *image, const PsdTable *table,
                     uint32_t partition, const char *activity)
{
    bool same_table = excerpt->set && psd_rowset_table(excerpt->set)->id == table->id;
    if (same_table && excerpt->partition == partition)
        return 0;
    /* Freed records serve only their own stripe. */
    if (same_table && psd_partition_stripe(excerpt->partition) == psd_partition_stripe(partition)) {
        psd_rowset_clear(excerpt->set, excerpt->partition);
    } else {
        psd_excerpt_free(excerpt);
        PSD_TRY(psd_rowset_open(table, NULL, &excerpt->set));
    }
    excerpt->partition = partition;
    int rc = psd_partition_load(excerpt->set, image, partition, activity);
    if (rc < 0)
        psd_excerpt_free(excerpt);
    return rc;
}
