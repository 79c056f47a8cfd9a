/* rowset.c: a table's life, and its reads and writes by key. */
#include "server/rowset.h"

#include <inttypes.h>
#include <stdlib.h>

#include "core/system.h"
#include "server/shard.h"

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

void psd_rowset_release(psd_rowset *set)
{
    if (!set || --set->holders)
        return;
    for (shard *s = set->shards; s < set->shards + PSD_PARTITIONS; s++) {
        psd_shard_free(set, s);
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

/* ---- Batches ---- */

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

static int rescue(psd_rowset *set, shard *h, uint64_t key, const uint8_t *record)
{
    size_t before = h->rescued.capacity;
    PSD_TRY(psd_buffer_reserve(&h->rescued, PSD_KEY_BYTES + set->row_bytes));
    set->memory->rescued += h->rescued.capacity - before;
    PSD_TRY(psd_buffer_append(&h->rescued, &key, sizeof key));
    return psd_buffer_append(&h->rescued, record, set->row_bytes);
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

PSD_INLINE int apply(psd_rowset *set, stripe *s, const psd_probe *p, const uint8_t *record,
                     uint32_t mark)
{
    shard *h = shard_of(set, p->hash);
    uint32_t *old = place_of(set, h, p);
    uint32_t flags = *psd_record_flags(record, set->row_bytes);
    if (old && h->unsaved && save_needs(set, *old))
        PSD_TRY(rescue(set, h, p->key, record_at(set, s, *old)));
    if (!flags)
        return old ? psd_shard_erase(set, s, h, p->key, mark) : 0;
    uint32_t place = mark | (flags & PSD_ROW_EXISTS ? MARK_ROW : 0);
    if (old) {
        h->changed += mark && !(*old & mark);
        h->tally.rows -= (*old & MARK_ROW) != 0;
        *old = place |= *old & NUMBER_MASK;
    } else {
        uint32_t number;
        if (h->tally.records >= index_capacity(h->index.bucket_count))
            PSD_TRY(psd_shard_grow(set, h, h->tally.records + 1));
        PSD_TRY(new_record(set, s, &number));
        psd_index_insert(h->index, p->key, salted(set, p->hash), place |= number);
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
            bytes += psd_shard_growth(h, keys) - psd_shard_growth(h, keys - 1);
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
