/* rowset.h: one table's records in a server's memory. It knows no socket and no file.
 *
 * Each partition has its own index, so growing one is a short pause. Partitions share the lock and
 * the record memory of their stripe. All calls are thread-safe, except as noted.
 *
 * A save sees the table as it was at psd_rowset_cut. Until it has taken a partition, a record that
 * it needs is rescued, which is to say copied aside, before it is overwritten. */
#ifndef PSD_SERVER_ROWSET_H
#define PSD_SERVER_ROWSET_H

#include <stdatomic.h>

#include "proto/message.h"
#include "server/order.h"

#define PSD_HASH_END (UINT64_C(1) << 32)

/* What the rowsets of a server share. */
typedef struct psd_memory {
    _Atomic uint64_t used;    /* by records and indexes */
    _Atomic uint64_t rescued; /* by rescued records */
    _Atomic uint64_t limit;   /* on both; a tenth of it is kept for saves */
} psd_memory;

typedef struct psd_rowset psd_rowset;

/* Copies a checked table. Without `memory`, it has no limit and cannot be cut. */
int psd_rowset_open(const PsdTable *table, psd_memory *memory, psd_rowset **set);
psd_rowset *psd_rowset_hold(psd_rowset *set);
void psd_rowset_release(psd_rowset *set);

/* Its name may be changed by the owner. */
PsdTable *psd_rowset_table(const psd_rowset *set);
uint32_t psd_rowset_row_bytes(const psd_rowset *set);

/* The memory that this many rows are likely to take, spread over this many partitions. */
uint64_t psd_rowset_bytes_for(uint32_t row_bytes, uint64_t rows, uint32_t partitions);

/* Sets found[i], and copies the record of key i to records + i * row_bytes. */
void psd_rowset_read(psd_rowset *set, const psd_key_order *order, uint8_t *records, uint8_t *found);

/* Applies the entries that were sorted; a repeated key keeps its last. PSD_EFULL has changed
 * nothing. After PSD_ENOMEM some have been applied, which applying all again puts right. */
int psd_rowset_write(psd_rowset *set, const psd_key_order *order);

/* Combines an entry's record with a copy of the key's row, whose flags are zero and whose rest is
 * unspecified if there is none. Returns whether to store the result. */
typedef bool psd_combiner(void *context, uint64_t key, const float *given, float *row);

/* Like psd_rowset_write, but after PSD_ENOMEM nothing puts it right. */
int psd_rowset_combine(psd_rowset *set, const psd_key_order *order, psd_combiner *combine,
                       void *context);

/* Like psd_rowset_write, but nothing then counts as changed. */
int psd_rowset_fill(psd_rowset *set, const psd_key_order *order);

/* Gives a partition's index room for this many records at once. */
int psd_rowset_expect(psd_rowset *set, uint32_t partition, size_t records);

/* Empties a partition that was only ever filled. */
void psd_rowset_clear(psd_rowset *set, uint32_t partition);

/* Appends the entries whose hash has its low 32 bits from low up to high. */
int psd_rowset_collect(psd_rowset *set, uint32_t partition, uint64_t low, uint64_t high,
                       psd_buffer *entries);
psd_tally psd_rowset_tally(psd_rowset *set, uint32_t partition);

typedef struct psd_rowset_totals {
    uint64_t records, rows, changed;
    uint64_t bytes; /* of memory */
} psd_rowset_totals;

psd_rowset_totals psd_rowset_count(psd_rowset *set);

/* Adds the rows that it deleted to *deleted. No save may be in progress. */
int psd_rowset_shrink(psd_rowset *set, uint32_t partition, const PsdShrink *rule, uint64_t step,
                      uint64_t *deleted);

/* Begins a save of all records, or of the changes since the last cut. No write may be running.
 * Each partition must then be taken, before the next cut. */
void psd_rowset_cut(psd_rowset *set, bool full);

/* Appends a partition's entries as of the cut; with NULL, gives them up. */
int psd_rowset_take(psd_rowset *set, uint32_t partition, psd_buffer *entries, psd_tally *tally);

#endif
