#include "proto/message.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/random.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/hash.h"
#include "core/spec.h"

typedef struct allowance {
    size_t left;
    bool starved; /* malloc itself failed */
} allowance;

static void *take(void *context, size_t size)
{
    allowance *budget = context;
    size_t cost = size + 2 * sizeof(void *);
    if (cost > budget->left)
        return NULL;
    budget->left -= cost;
    void *memory = malloc(size);
    budget->starved |= !memory;
    return memory;
}

static void give(void *context, void *memory)
{
    (void)context;
    free(memory);
}

int psd_message_pack(const void *message, psd_buffer *out)
{
    PSD_TRY(psd_buffer_reserve(out, protobuf_c_message_get_packed_size(message)));
    out->size += protobuf_c_message_pack(message, out->data + out->size);
    return 0;
}

int psd_message_unpack(const ProtobufCMessageDescriptor *type, const uint8_t *bytes, size_t size,
                       void *out)
{
    allowance budget = {.left = 16 * size + 65536};
    ProtobufCAllocator allocator = {take, give, &budget};
    ProtobufCMessage *message = protobuf_c_message_unpack(type, &allocator, size, bytes);
    if (!message)
        return budget.starved ? psd_no_memory()
                              : psd_fail(PSD_EPROTOCOL, "a %s is malformed", type->name);
    memcpy(out, &message, sizeof message);
    return 0;
}

int psd_message_copy(const void *message, void *out)
{
    psd_buffer packed = {0};
    int rc = psd_message_pack(message, &packed);
    if (rc == 0)
        rc = psd_message_unpack(((const ProtobufCMessage *)message)->descriptor, packed.data,
                                packed.size, out);
    psd_buffer_free(&packed);
    return rc;
}

void psd_message_free(void *message)
{
    if (message)
        protobuf_c_message_free_unpacked(message, NULL);
}

int psd_list_append(void *items, size_t *count, const void *message)
{
    void **list;
    memcpy(&list, items, sizeof list);
    list = realloc(list, (*count + 1) * sizeof *list);
    if (!list)
        return psd_no_memory();
    memcpy(items, &list, sizeof list);
    PSD_TRY(psd_message_copy(message, &list[*count]));
    ++*count;
    return 0;
}

void psd_list_remove(void *items, size_t *count, size_t at)
{
    void **list = items;
    psd_message_free(list[at]);
    memmove(list + at, list + at + 1, (--*count - at) * sizeof *list);
}

void psd_list_clear(void *items, size_t *count)
{
    void **list;
    memcpy(&list, items, sizeof list);
    while (*count)
        psd_message_free(list[--*count]);
    free(list);
    memset(items, 0, sizeof list);
}

int psd_string_set(char **field, const char *value)
{
    char *copy = strdup(value);
    if (!copy)
        return psd_no_memory();
    if (*field != protobuf_c_empty_string)
        free(*field);
    *field = copy;
    return 0;
}

int psd_numbers_set(uint64_t **field, size_t *count, const uint64_t *values, size_t value_count)
{
    psd_buffer copy = {0};
    PSD_TRY(psd_buffer_append(&copy, values, value_count * sizeof *values));
    free(*field);
    *field = (uint64_t *)copy.data;
    *count = value_count;
    return 0;
}

/* The length of the printable UTF-8 character at `text`, or zero. */
static size_t character_bytes(const uint8_t *text)
{
    static const uint32_t least[] = {0, 0, 0xa0, 0x800, 0x10000};
    if (text[0] < 0x80)
        return text[0] >= ' ' && text[0] != 0x7f;
    size_t bytes = 8 - psd_bit_width(text[0] ^ 0xffU);
    if (bytes < 2 || bytes > 4)
        return 0;
    uint32_t point = text[0] & 0x7fU >> bytes;
    for (size_t i = 1; i < bytes; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | (text[i] & 0x3fU);
    }
    bool surrogate = point >> 11 == 0xd800 >> 11;
    return point >= least[bytes] && point <= 0x10ffff && !surrogate ? bytes : 0;
}

int psd_name_check(const char *what, const char *name)
{
    if (!name || !*name || strnlen(name, PSD_MAX_NAME + 1) > PSD_MAX_NAME)
        return psd_fail(PSD_EINVAL, "the name of a %s must have 1 to %d bytes", what, PSD_MAX_NAME);
    for (size_t at = 0, bytes; name[at]; at += bytes) {
        bytes = character_bytes((const uint8_t *)name + at);
        if (!bytes)
            return psd_fail(PSD_EINVAL,
                            "the name of a %s has a control character or invalid UTF-8 at byte %zu",
                            what, at + 1);
    }
    return 0;
}

int psd_random_id(uint64_t *id)
{
    if (getentropy(id, sizeof *id))
        return psd_fail(PSD_EIO, "cannot get random bytes: %s", strerror(errno));
    *id |= 1;
    return 0;
}

uint64_t psd_checksum(const void *bytes, size_t size)
{
    return XXH3_64bits(bytes, size);
}

void psd_table_put_spec(psd_table_message *message, const psd_table_spec *spec)
{
    PsdTable *table = &message->table;
    table->width = spec->width;
    table->optimizer = spec->optimizer.kind;
    table->settings = message->settings;
    table->n_settings = psd_setting_count;
    for (size_t i = 0; i < psd_setting_count; i++)
        message->settings[i] = *psd_setting_in(&spec->optimizer, &psd_settings[i]);
    table->initializer = spec->initializer.kind;
    table->a = spec->initializer.a;
    table->b = spec->initializer.b;
    table->seed = spec->seed;
    table->padded = spec->has_padding_key;
    table->padding_key = spec->padding_key;
    table->admit_after = spec->admit_after;
}

int psd_table_get_spec(const PsdTable *table, psd_table_spec *out)
{
    if (!table || !table->id || table->n_settings != psd_setting_count ||
        table->n_slot_constants > PSD_MAX_SLOTS)
        return psd_fail(PSD_EPROTOCOL, "a table's description is incomplete");
    PSD_TRY(psd_name_check("table", table->name));
    psd_table_spec spec = {
        .size = sizeof spec,
        .width = table->width,
        .optimizer.kind = (psd_optimizer_kind)table->optimizer,
        .initializer = {(psd_initializer_kind)table->initializer, table->a, table->b},
        .seed = table->seed,
        .has_padding_key = table->padded,
        .padding_key = table->padding_key,
        .admit_after = table->admit_after,
    };
    for (size_t i = 0; i < psd_setting_count; i++)
        *psd_setting_in(&spec.optimizer, &psd_settings[i]) = table->settings[i];
    PSD_TRY(psd_spec_check(&spec));
    if (out)
        *out = spec;
    return 0;
}

PsdTable *psd_table_by_id(PsdTable *const *tables, size_t count, uint64_t id)
{
    for (size_t i = 0; i < count; i++)
        if (tables[i]->id == id)
            return tables[i];
    return NULL;
}

/* `count` if absent. */
static size_t position_of(PsdTable *const *tables, size_t count, const char *name)
{
    size_t at = 0;
    while (at < count && strcmp(tables[at]->name, name))
        at++;
    return at;
}

PsdTable *psd_table_by_name(PsdTable *const *tables, size_t count, const char *name)
{
    size_t at = position_of(tables, count, name);
    return at < count ? tables[at] : NULL;
}

void psd_reply_tables(PsdReply *reply, PsdTable **tables, size_t count, const char *name)
{
    size_t at = *name ? position_of(tables, count, name) : 0;
    reply->tables = at < count ? tables + at : NULL;
    reply->n_tables = *name ? at < count : count;
}

int psd_commit_check(const PsdCommit *commit)
{
    if (!commit || commit->n_tables > PSD_MAX_TABLES || commit->damaged)
        return psd_fail(PSD_EPROTOCOL, "a checkpoint's description is incomplete");
    PSD_TRY(psd_name_check("job", commit->job));
    if (*commit->name)
        PSD_TRY(psd_name_check("checkpoint", commit->name));
    for (size_t i = 0; i < commit->n_tables; i++) {
        PSD_TRY(psd_table_get_spec(commit->tables[i], NULL));
        if (psd_table_by_id(commit->tables, i, commit->tables[i]->id))
            return psd_fail(PSD_EPROTOCOL, "a checkpoint lists a table twice");
    }
    for (size_t i = 0; i < commit->n_parts; i++) {
        const PsdPart *part = commit->parts[i];
        if (part->first >= part->end || part->end > PSD_PARTITIONS ||
            (i && part->first != commit->parts[i - 1]->end) || part->id != commit->parts[0]->id)
            return psd_fail(PSD_EPROTOCOL, "a checkpoint's parts do not fit together");
    }
    return 0;
}

int psd_states_check(const uint64_t *sizes, size_t count, size_t state_bytes)
{
    size_t i = 0;
    for (; i < count && sizes[i] <= state_bytes; i++)
        state_bytes -= sizes[i];
    if (i < count || state_bytes || count > PSD_PARTITIONS)
        return psd_fail(PSD_EPROTOCOL, "the trainers' states do not match their sizes");
    return 0;
}

int psd_commit_check_whole(const PsdCommit *commit, size_t state_bytes)
{
    PSD_TRY(psd_commit_check(commit));
    size_t parts = commit->n_parts;
    if (parts ? commit->parts[0]->first || commit->parts[parts - 1]->end != PSD_PARTITIONS
              : commit->n_tables > 0)
        return psd_fail(PSD_EPROTOCOL, "a checkpoint lacks a part");
    return psd_states_check(commit->state_sizes, commit->n_state_sizes, state_bytes);
}

PsdCheckpointEntry psd_commit_entry(const PsdCommit *commit)
{
    PsdCheckpointEntry entry = PSD_CHECKPOINT_ENTRY__INIT;
    entry.id = commit->id;
    entry.name = commit->name;
    entry.step = commit->step;
    entry.tables = (uint32_t)commit->n_tables;
    entry.ranks = (uint32_t)commit->n_state_sizes;
    entry.damaged = commit->damaged;
    for (size_t i = 0; i < commit->n_parts; i++) {
        entry.rows += commit->parts[i]->rows;
        entry.bytes += commit->parts[i]->bytes;
    }
    return entry;
}

uint32_t psd_first_partition(size_t index, size_t count)
{
    return (uint32_t)psd_div_up(index * PSD_PARTITIONS, count);
}
