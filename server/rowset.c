#include "server/rowset.h"

#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "core/index.h"
#include "core/system.h"
#include "server/heap.h"

/* An index entry holds a record's number in its stripe, and three marks. The two that tell of a
 * change swap roles at each cut: one means "since the cut", the other "before it, and unsaved". */
#define NUMBER_MASK ((1U << PSD_RECORD_NUMBER_BITS) - 1)
#define MARK_ROW (1U << PSD_RECORD_NUMBER_BITS) /* a copy of PSD_ROW_EXISTS */
#define MARK_CHANGED_FIRST (2U << PSD_RECORD_NUMBER_BITS)
#define MARKS_CHANGED (6U << PSD_RECORD_NUMBER_BITS)

#define AHEAD 8 /* keys between a record's prefetch and its use, and as many again for a bucket */

typedef struct shard {
    psd_index index;
    psd_tally tally, cut_tally;
    uint32_t changed;
    bool unsaved;
    psd_buffer deleted, cut_deleted; /* keys */
    psd_buffer rescued;              /* entries */
} shard;

typedef struct stripe {
    pthread_mutex_t lock;
    psd_shelf shelf;
    char apart[64];
} stripe;

struct psd_rowset {
    PsdTable *table;
    psd_memory *memory;
    bool full_cut;
    uint32_t row_bytes, changed_mark;
    uint64_t salt;
    psd_heap heap;
    stripe stripes[PSD_STRIPES];
    shard shards[PSD_PARTITIONS];

    atomic_uint holders;
    _Atomic uint64_t bytes;
};

int psd_rowset_open(const PsdTable *table, psd_memory *memory, psd_rowset **out)
{
    psd_rowset *set = calloc(1, sizeof *set);
    int rc = set ? psd_message_copy(table, &set->table) : psd_no_memory();
    if (rc < 0) {
        free(set);
        return rc;
    }
    set->memory = memory;
    set->row_bytes = psd_row_bytes(psd_table_layout(table));
    set->changed_mark = MARK_CHANGED_FIRST;
    set->salt = psd_key_hash(psd_now_ns() ^ (uintptr_t)set) | 1;
    set->holders = 1;
    psd_heap_init(&set->heap, set->row_bytes);
    for (size_t i = 0; i < PSD_STRIPES; i++)
        pthread_mutex_init(&set->stripes[i].lock, NULL);
    *out = set;
    return 0;
}

psd_rowset *psd_rowset_hold(psd_rowset *set)
{
    set->holders++;
    return set;
}

/* `bytes` may be negative, modulo 2^64. */
static void account(psd_rowset *set, uint64_t bytes)
{
    set->bytes += bytes;
    if (set->memory)
        set->memory->used += bytes;
}

static void free_index(psd_rowset *set, shard *h)
{
    size_t bytes = h->index.bucket_count * sizeof(psd_bucket);
    if (!bytes)
        return;
    psd_heap_give_index(&set->heap, h->index.buckets, bytes);
    account(set, -bytes);
    h->index = (psd_index){0};
}

void psd_rowset_release(psd_rowset *set)
{
    if (!set || --set->holders)
        return;
    for (shard *s = set->shards; s < set->shards + PSD_PARTITIONS; s++) {
        free_index(set, s);
        psd_buffer_free(&s->deleted);
    }
    for (stripe *s = set->stripes; s < set->stripes + PSD_STRIPES; s++) {
        pthread_mutex_destroy(&s->lock);
        psd_buffer_free(&s->shelf.blocks);
    }
    account(set, -set->bytes);
    psd_heap_fini(&set->heap);
    psd_message_free(set->table);
    free(set);
}

PsdTable *psd_rowset_table(const psd_rowset *set)
{
    return set->table;
}

uint32_t psd_rowset_row_bytes(const psd_rowset *set)
{
    return set->row_bytes;
}

/* ---- Records ---- */

static stripe *lock_partition(psd_rowset *set, uint32_t partition)
{
    stripe *s = &set->stripes[psd_partition_stripe(partition)];
    pthread_mutex_lock(&s->lock);
    return s;
}

static inline uint8_t *record_at(const psd_rowset *set, const stripe *s, uint32_t place)
{
    return psd_shelf_record(&set->heap, &s->shelf, place & NUMBER_MASK);
}

static int new_record(psd_rowset *set, stripe *s, uint32_t *number)
{
    if (!psd_shelf_spare(&s->shelf)) {
        PSD_TRY(psd_shelf_grow(&set->heap, &s->shelf));
        account(set, psd_shelf_spare(&s->shelf) * set->row_bytes);
    }
    *number = psd_shelf_take(&set->heap, &s->shelf);
    return 0;
}

static void free_record(const psd_rowset *set, stripe *s, uint32_t place)
{
    psd_shelf_give(&set->heap, &s->shelf, place & NUMBER_MASK);
}

/* ---- Indexes ---- */

/* Each rowset orders its buckets in its own way. Otherwise keys that arrive in the order of another
 * index, as from a dump or a part, would crowd into one end of this one while it is still small. */
static inline uint64_t salted(const psd_rowset *set, uint64_t hash)
{
    return hash * set->salt >> 32;
}

static size_t index_capacity(size_t buckets)
{
    return buckets * PSD_BUCKET_KEYS * 82 / 100;
}

/* Small indexes double. Large ones have four sizes to a doubling, as allocators do, which keeps
 * them between 66% and 82% full. */
static uint32_t buckets_for(size_t keys)
{
    uint32_t buckets = 1;
    while (index_capacity(buckets) < keys)
        buckets += buckets < 64 ? buckets : 1U << (psd_bit_width(buckets) - 3);
    return buckets;
}

/* Indexes and shelves grow in steps, so it matters that their shares differ by chance. */
uint64_t psd_rowset_bytes_for(uint32_t row_bytes, uint64_t rows, uint32_t partitions)
{
    const int steps = 30; /* each way, to three deviations */
    uint32_t stripes = PSD_MIN(psd_div_up(partitions, PSD_STRIPE_RUN), PSD_STRIPES);
    double in_partition = (double)rows / partitions;
    double in_stripe = (double)rows / stripes;
    double bytes = 0;
    double weights = 0;
    for (int step = -steps; step <= steps; step++) {
        double z = 3.0 * step / steps;
        double weight = exp(-z * z / 2);
        size_t keys = (size_t)fmax(in_partition + z * sqrt(in_partition) + 0.5, 0);
        size_t records = (size_t)fmax(in_stripe + z * sqrt(in_stripe) + 0.5, 0);
        uint64_t index_bytes = keys ? buckets_for(keys) * sizeof(psd_bucket) : 0;
        bytes += weight * (double)(partitions * index_bytes +
                                   stripes * psd_heap_bytes_for(row_bytes, records));
        weights += weight;
    }
    return (uint64_t)(bytes / weights);
}

static size_t index_growth(const shard *h, size_t keys)
{
    return keys <= index_capacity(h->index.bucket_count)
               ? 0
               : (buckets_for(keys) - h->index.bucket_count) * sizeof(psd_bucket);
}

static int grow_index(psd_rowset *set, shard *h, size_t keys)
{
    size_t growth = index_growth(h, keys);
    if (!growth)
        return 0;
    size_t bytes = h->index.bucket_count * sizeof(psd_bucket) + growth;
    psd_index grown = {psd_heap_take_index(&set->heap, bytes), buckets_for(keys)};
    if (!grown.buckets)
        return psd_fail(PSD_ENOMEM, "the system has no memory for a larger index");
    for (uint32_t i = 0; i < h->index.bucket_count; i++) {
        const psd_bucket *b = &h->index.buckets[i];
        for (uint32_t used = b->state & PSD_BUCKET_USED; used; used &= used - 1) {
            int e = __builtin_ctz(used);
            psd_index_insert(grown, b->keys[e], salted(set, psd_key_hash(b->keys[e])), b->places[e],
                             false);
        }
    }
    free_index(set, h);
    h->index = grown;
    account(set, bytes);
    return 0;
}

static inline shard *shard_of(psd_rowset *set, uint64_t hash)
{
    return &set->shards[psd_hash_partition(hash)];
}

/* The key's entry in the index, or NULL. */
static inline uint32_t *place_of(const psd_rowset *set, const shard *h, const psd_probe *p)
{
    uint32_t entry;
    psd_bucket *b =
        h->tally.records ? psd_index_locate(h->index, p->key, salted(set, p->hash), &entry) : NULL;
    return b ? &b->places[entry] : NULL;
}

/* ---- Batches ---- */

/* Starts the loads that later turns need: the buckets of probe `turn`, and the record of the probe
 * AHEAD before it, whose place it returns. */
static inline uint32_t look_ahead(psd_rowset *set, const stripe *s, const psd_probe *probes,
                                  size_t count, size_t turn)
{
    const shard *h = turn < count ? shard_of(set, probes[turn].hash) : NULL;
    if (h && h->index.buckets) {
        const psd_bucket *home = psd_index_home(h->index, salted(set, probes[turn].hash));
        psd_prefetch_line(home);
        psd_prefetch_line(home + 1);
    }
    if (turn - AHEAD >= count)
        return PSD_NO_PLACE;
    const psd_probe *p = &probes[turn - AHEAD];
    const uint32_t *place = place_of(set, shard_of(set, p->hash), p);
    if (!place)
        return PSD_NO_PLACE;
    psd_prefetch_bytes(record_at(set, s, *place), set->row_bytes);
    return *place;
}

/* Locks the next stripe that has keys, and returns it with its probes; NULL after the last. */
static stripe *next_run(psd_rowset *set, const psd_key_order *order, size_t *turn,
                        const psd_probe **probes, size_t *count)
{
    for (; *turn < PSD_STRIPES; ++*turn) {
        *count = order->starts[*turn + 1] - order->starts[*turn];
        if (*count) {
            *probes = (const psd_probe *)order->probes.data + order->starts[*turn];
            stripe *s = &set->stripes[(*turn)++];
            pthread_mutex_lock(&s->lock);
            return s;
        }
    }
    return NULL;
}

void psd_rowset_read(psd_rowset *set, const psd_key_order *order, uint8_t *records, uint8_t *found)
{
    const psd_probe *probes;
    size_t count;
    size_t run = 0;
    for (stripe *s; (s = next_run(set, order, &run, &probes, &count));) {
        uint32_t places[AHEAD] = {0};
        for (size_t turn = 0; turn < count + 2 * AHEAD; turn++) {
            uint32_t place = places[turn % AHEAD];
            places[turn % AHEAD] = look_ahead(set, s, probes, count, turn);
            if (turn < 2 * AHEAD)
                continue;
            size_t position = probes[turn - 2 * AHEAD].position;
            found[position] = place != PSD_NO_PLACE;
            if (place != PSD_NO_PLACE)
                memcpy(records + position * set->row_bytes, record_at(set, s, place),
                       set->row_bytes);
        }
        pthread_mutex_unlock(&s->lock);
    }
}

static inline bool save_needs(const psd_rowset *set, uint32_t place)
{
    return !(place & set->changed_mark) && (set->full_cut || place & MARKS_CHANGED);
}

static int rescue(psd_rowset *set, shard *h, uint64_t key, const uint8_t *record)
{
    size_t before = h->rescued.capacity;
    PSD_TRY(psd_buffer_reserve(&h->rescued, PSD_KEY_BYTES + set->row_bytes));
    set->memory->rescued += h->rescued.capacity - before;
    PSD_TRY(psd_buffer_append(&h->rescued, &key, sizeof key));
    return psd_buffer_append(&h->rescued, record, set->row_bytes);
}

/* `mark` is the changed mark, or zero while loading. */
static int erase(psd_rowset *set, stripe *s, shard *h, uint64_t key, uint32_t mark)
{
    size_t before = h->deleted.capacity;
    if (mark)
        PSD_TRY(psd_buffer_append(&h->deleted, &key, sizeof key));
    if (h->deleted.capacity != before)
        account(set, h->deleted.capacity - before);
    uint32_t place = psd_index_erase(h->index, key, salted(set, psd_key_hash(key)), false);
    h->changed += mark && !(place & mark);
    h->tally.records--;
    h->tally.rows -= (place & MARK_ROW) != 0;
    free_record(set, s, place);
    return 0;
}

PSD_INLINE int apply(psd_rowset *set, stripe *s, const psd_probe *p, const uint8_t *record,
                     uint32_t mark)
{
    shard *h = shard_of(set, p->hash);
    uint32_t *old = place_of(set, h, p);
    uint32_t flags = *psd_record_flags(record, set->row_bytes);
    if (old && h->unsaved && save_needs(set, *old))
        PSD_TRY(rescue(set, h, p->key, record_at(set, s, *old)));
    if (!flags)
        return old ? erase(set, s, h, p->key, mark) : 0;
    uint32_t place = mark | (flags & PSD_ROW_EXISTS ? MARK_ROW : 0);
    if (old) {
        h->changed += mark && !(*old & mark);
        h->tally.rows -= (*old & MARK_ROW) != 0;
        *old = place |= *old & NUMBER_MASK;
    } else {
        uint32_t number;
        PSD_TRY(grow_index(set, h, h->tally.records + 1));
        PSD_TRY(new_record(set, s, &number));
        psd_index_insert(h->index, p->key, salted(set, p->hash), place |= number, false);
        h->changed += mark != 0;
        h->tally.records++;
    }
    h->tally.rows += (place & MARK_ROW) != 0;
    memcpy(record_at(set, s, place), record, set->row_bytes);
    return 0;
}

/* The memory that the entries' new keys would take. */
static uint64_t growth_of(psd_rowset *set, const psd_key_order *order)
{
    uint32_t added[PSD_PARTITIONS] = {0};
    uint64_t bytes = 0;
    const psd_probe *probes;
    size_t count;
    size_t run = 0;
    for (stripe *s; (s = next_run(set, order, &run, &probes, &count));) {
        size_t records = 0;
        for (const psd_probe *p = probes; p < probes + count; p++) {
            const shard *h = shard_of(set, p->hash);
            const uint8_t *entry = order->keys + p->position * order->stride;
            if (place_of(set, h, p) || !*psd_record_flags(entry, order->stride))
                continue;
            size_t keys = h->tally.records + ++added[psd_hash_partition(p->hash)];
            bytes += index_growth(h, keys) - index_growth(h, keys - 1);
            records++;
        }
        size_t spare = psd_shelf_spare(&s->shelf);
        if (records > spare)
            bytes += psd_heap_bytes_for(set->row_bytes, s->shelf.capacity + records - spare) -
                     (uint64_t)s->shelf.capacity * set->row_bytes;
        pthread_mutex_unlock(&s->lock);
    }
    return bytes;
}

static int check_room(psd_rowset *set, const psd_key_order *order)
{
    const psd_memory *memory = set->memory;
    uint64_t room = memory->limit - memory->limit / 10;
    /* At worst every key is new, every stripe takes a block, and every index grows. */
    uint64_t worst = order->starts[PSD_STRIPES] * (set->row_bytes + sizeof(psd_bucket)) +
                     PSD_STRIPES * psd_heap_bytes_for(set->row_bytes, 1) + set->bytes / 4 +
                     (2 << 20);
    if (memory->used + worst <= room)
        return 0;
    uint64_t growth = growth_of(set, order);
    if (!growth || memory->used + growth <= room)
        return 0;
    return psd_fail(
        PSD_EFULL,
        "no room for more rows: %" PRIu64 " bytes are in use, and max_memory is %" PRIu64
        ", of which a tenth is kept for saving. Raise it, add servers or shrink a table",
        (uint64_t)memory->used, (uint64_t)memory->limit);
}

typedef struct combination {
    psd_combiner *combine;
    void *context;
    float row[3 * PSD_MAX_WIDTH + 2]; /* Adam's are the largest */
} combination;

static int apply_combined(psd_rowset *set, stripe *s, const psd_probe *p, const uint8_t *given,
                          combination *c)
{
    uint8_t *row = (uint8_t *)c->row;
    const uint32_t *old = place_of(set, shard_of(set, p->hash), p);
    if (old)
        memcpy(row, record_at(set, s, *old), set->row_bytes);
    else
        memset(row + set->row_bytes - sizeof(psd_row_tail), 0, sizeof(psd_row_tail));
    return c->combine(c->context, p->key, (const float *)given, c->row)
               ? apply(set, s, p, row, set->changed_mark)
               : 0;
}

static int write_marked(psd_rowset *set, const psd_key_order *order, uint32_t mark, combination *c)
{
    if (set->memory)
        PSD_TRY(check_room(set, order));
    const psd_probe *probes;
    size_t count;
    size_t run = 0;
    int rc = 0;
    for (stripe *s; rc == 0 && (s = next_run(set, order, &run, &probes, &count));) {
        for (size_t turn = 0; turn < count + 2 * AHEAD && rc == 0; turn++) {
            look_ahead(set, s, probes, count, turn);
            if (turn < 2 * AHEAD)
                continue;
            const psd_probe *p = &probes[turn - 2 * AHEAD];
            const uint8_t *record = order->keys + p->position * order->stride + PSD_KEY_BYTES;
            rc = c ? apply_combined(set, s, p, record, c) : apply(set, s, p, record, mark);
        }
        pthread_mutex_unlock(&s->lock);
    }
    return rc;
}

int psd_rowset_write(psd_rowset *set, const psd_key_order *order)
{
    return write_marked(set, order, set->changed_mark, NULL);
}

int psd_rowset_fill(psd_rowset *set, const psd_key_order *order)
{
    return write_marked(set, order, 0, NULL);
}

int psd_rowset_combine(psd_rowset *set, const psd_key_order *order, psd_combiner *combine,
                       void *context)
{
    combination c;
    c.combine = combine;
    c.context = context;
    return write_marked(set, order, set->changed_mark, &c);
}

/* ---- Whole partitions ---- */

void psd_rowset_clear(psd_rowset *set, uint32_t partition)
{
    stripe *s = lock_partition(set, partition);
    shard *h = &set->shards[partition];
    for (uint32_t i = 0; i < h->index.bucket_count; i++)
        for (uint32_t used = h->index.buckets[i].state & PSD_BUCKET_USED; used; used &= used - 1)
            free_record(set, s, h->index.buckets[i].places[__builtin_ctz(used)]);
    free_index(set, h);
    h->tally = (psd_tally){0};
    pthread_mutex_unlock(&s->lock);
}

int psd_rowset_expect(psd_rowset *set, uint32_t partition, size_t records)
{
    stripe *s = lock_partition(set, partition);
    int rc = grow_index(set, &set->shards[partition], records);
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
    return rule->nonclick_weight * (show - click) + rule->click_weight * click >=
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
                rc = erase(set, s, h, b->keys[e], set->changed_mark);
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
