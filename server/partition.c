/* partition.c: what a rowset does a partition at a time: walking, counting, shrinking, saving. */
#include "core/optimizer.h"
#include "server/shard.h"

void psd_rowset_clear(psd_rowset *set, uint32_t partition)
{
    stripe *s = lock_partition(set, partition);
    shard *h = &set->shards[partition];
    for (uint32_t i = 0; i < h->index.bucket_count; i++)
        for (uint32_t used = h->index.buckets[i].state & PSD_BUCKET_USED; used; used &= used - 1)
            free_record(set, s, h->index.buckets[i].places[__builtin_ctz(used)]);
    psd_shard_free(set, h);
    h->tally = (psd_tally){0};
    pthread_mutex_unlock(&s->lock);
}

int psd_rowset_expect(psd_rowset *set, uint32_t partition, size_t records)
{
    stripe *s = lock_partition(set, partition);
    int rc = psd_shard_grow(set, &set->shards[partition], records);
    pthread_mutex_unlock(&s->lock);
    return rc;
}

/* Entries are gathered in two passes, so that the second can prefetch. The first leaves each
 * record's address where the record will go. */
static int note_entry(const psd_rowset *set, psd_buffer *entries, uint64_t key,
                      const uint8_t *record)
{
    size_t bytes = PSD_KEY_BYTES + set->row_bytes;
    if (entries->capacity - entries->size < bytes)
        PSD_TRY(psd_buffer_reserve(entries, bytes));
    memcpy(entries->data + entries->size, &key, sizeof key);
    memcpy(entries->data + entries->size + PSD_KEY_BYTES, &record, sizeof record);
    entries->size += bytes;
    return 0;
}

static void fill_entries(const psd_rowset *set, psd_buffer *entries, size_t start)
{
    size_t bytes = PSD_KEY_BYTES + set->row_bytes;
    const uint8_t *record;
    for (size_t at = start + PSD_KEY_BYTES; at < entries->size; at += bytes) {
        if (at + AHEAD * bytes < entries->size) {
            memcpy(&record, entries->data + at + AHEAD * bytes, sizeof record);
            psd_prefetch_bytes(record, set->row_bytes);
        }
        memcpy(&record, entries->data + at, sizeof record);
        memcpy(entries->data + at, record, set->row_bytes);
    }
}

int psd_rowset_collect(psd_rowset *set, uint32_t partition, uint64_t low, uint64_t high,
                       psd_buffer *entries)
{
    stripe *s = lock_partition(set, partition);
    psd_index index = set->shards[partition].index;
    size_t start = entries->size;
    int rc = 0;
    for (uint32_t i = 0; i < index.bucket_count && rc == 0; i++) {
        const psd_bucket *b = &index.buckets[i];
        for (uint32_t used = b->state & PSD_BUCKET_USED; used && rc == 0; used &= used - 1) {
            int e = __builtin_ctz(used);
            if ((uint32_t)psd_key_hash(b->keys[e]) - low < high - low)
                rc = note_entry(set, entries, b->keys[e], record_at(set, s, b->places[e]));
        }
    }
    fill_entries(set, entries, start);
    pthread_mutex_unlock(&s->lock);
    return rc;
}

psd_tally psd_rowset_tally(psd_rowset *set, uint32_t partition)
{
    stripe *s = lock_partition(set, partition);
    psd_tally tally = set->shards[partition].tally;
    pthread_mutex_unlock(&s->lock);
    return tally;
}

psd_rowset_totals psd_rowset_count(psd_rowset *set)
{
    psd_rowset_totals totals = {.bytes = set->bytes};
    for (uint32_t first = 0; first < PSD_PARTITIONS; first += PSD_STRIPE_RUN) {
        stripe *s = lock_partition(set, first);
        for (const shard *h = set->shards + first; h < set->shards + first + PSD_STRIPE_RUN; h++) {
            totals.records += h->tally.records;
            totals.rows += h->tally.rows;
            totals.changed += h->changed;
        }
        pthread_mutex_unlock(&s->lock);
    }
    return totals;
}

/* Applies the decay, and says whether the record stays. */
static bool survives(const psd_rowset *set, const PsdShrink *rule, uint64_t step, float *record)
{
    const psd_row_tail *tail = psd_row_tail_of(psd_table_layout(set->table), record);
    int32_t unseen = (int32_t)((uint32_t)step - tail->step);
    if (rule->expire && unseen > 0 && (uint32_t)unseen > rule->max_unseen)
        return false;
    if (!rule->decay)
        return true;
    float show = record[PSD_CTR_SHOW] *= rule->decay_rate;
    float click = record[PSD_CTR_CLICK] *= rule->decay_rate;
    return psd_ctr_score(rule->nonclick_weight, rule->click_weight, show, click) >=
           rule->delete_threshold;
}

int psd_rowset_shrink(psd_rowset *set, uint32_t partition, const PsdShrink *rule, uint64_t step,
                      uint64_t *deleted)
{
    int rc = 0;
    stripe *s = lock_partition(set, partition);
    shard *h = &set->shards[partition];
    uint32_t rows = h->tally.rows;
    for (uint32_t i = 0; i < h->index.bucket_count; i++) {
        psd_bucket *b = &h->index.buckets[i];
        for (uint32_t used = b->state & PSD_BUCKET_USED; used && rc == 0; used &= used - 1) {
            int e = __builtin_ctz(used);
            if (!survives(set, rule, step, (float *)record_at(set, s, b->places[e]))) {
                rc = psd_shard_erase(set, s, h, b->keys[e], set->changed_mark);
            } else if (rule->decay && !(b->places[e] & set->changed_mark)) {
                b->places[e] |= set->changed_mark;
                h->changed++;
            }
        }
    }
    *deleted += rows - h->tally.rows;
    pthread_mutex_unlock(&s->lock);
    return rc;
}

/* ---- Saving ---- */

void psd_rowset_cut(psd_rowset *set, bool full)
{
    set->full_cut = full;
    set->changed_mark ^= MARKS_CHANGED;
    for (uint32_t partition = 0; partition < PSD_PARTITIONS; partition++) {
        stripe *s = lock_partition(set, partition);
        shard *h = &set->shards[partition];
        h->unsaved = full || h->changed;
        h->changed = 0;
        h->cut_tally = h->tally;
        h->cut_deleted = h->deleted;
        h->deleted = (psd_buffer){0};
        pthread_mutex_unlock(&s->lock);
    }
}

/* Deletions come first: a key that was deleted and written again is in both. */
static int take_set_aside(const psd_rowset *set, const shard *h, psd_buffer *entries)
{
    for (size_t at = 0; at < h->cut_deleted.size && !set->full_cut; at += PSD_KEY_BYTES)
        PSD_TRY(psd_append_deletion(entries, psd_key_at(h->cut_deleted.data + at), set->row_bytes));
    return psd_buffer_append(entries, h->rescued.data, h->rescued.size);
}

int psd_rowset_take(psd_rowset *set, uint32_t partition, psd_buffer *entries, psd_tally *tally)
{
    stripe *s = lock_partition(set, partition);
    shard *h = &set->shards[partition];
    int rc = entries ? take_set_aside(set, h, entries) : 0;
    size_t start = entries ? entries->size : 0;
    for (uint32_t i = 0; h->unsaved && i < h->index.bucket_count; i++) {
        psd_bucket *b = &h->index.buckets[i];
        for (uint32_t used = b->state & PSD_BUCKET_USED; used; used &= used - 1) {
            int e = __builtin_ctz(used);
            if (!save_needs(set, b->places[e]))
                continue;
            b->places[e] &= ~MARKS_CHANGED;
            if (entries && rc == 0)
                rc = note_entry(set, entries, b->keys[e], record_at(set, s, b->places[e]));
        }
    }
    if (entries)
        fill_entries(set, entries, start);
    *tally = h->cut_tally;
    h->unsaved = false;
    set->memory->rescued -= h->rescued.capacity;
    account(set, -h->cut_deleted.capacity);
    psd_buffer_free(&h->rescued);
    psd_buffer_free(&h->cut_deleted);
    pthread_mutex_unlock(&s->lock);
    return rc;
}
