/* message.h: owning, checking and converting the messages of psd.proto.
 *
 * An owned message holds only memory from malloc, and psd_message_free frees all of it.
 * A `void *out` here is the address of a pointer to a message. */
#ifndef PSD_PROTO_MESSAGE_H
#define PSD_PROTO_MESSAGE_H

#include <psd.pb-c.h>

#include "core/row.h"
#include "proto/entry.h"

/* Appends the packed message. */
int psd_message_pack(const void *message, psd_buffer *out);

/* PSD_EPROTOCOL if it is malformed, or would take memory out of proportion to its size. */
int psd_message_unpack(const ProtobufCMessageDescriptor *type, const uint8_t *bytes, size_t size,
                       void *out);
int psd_message_copy(const void *message, void *out);
void psd_message_free(void *message);

/* A repeated message field of an owned message. Appending makes a copy. */
#define PSD_APPEND(owner, field, message)                                                          \
    psd_list_append(&(owner)->field, &(owner)->n_##field, message)
#define PSD_REMOVE(owner, field, at) psd_list_remove((owner)->field, &(owner)->n_##field, at)
#define PSD_CLEAR(owner, field) psd_list_clear(&(owner)->field, &(owner)->n_##field)
int psd_list_append(void *items, size_t *count, const void *message);
void psd_list_remove(void *items, size_t *count, size_t at);
void psd_list_clear(void *items, size_t *count);

/* Replace a field of an owned message with a copy. On failure it is unchanged. */
int psd_string_set(char **field, const char *value);
int psd_numbers_set(uint64_t **field, size_t *count, const uint64_t *values, size_t value_count);

/* `what` is "job", "table" or the like. */
int psd_name_check(const char *what, const char *name);

/* Never zero. */
int psd_random_id(uint64_t *id);
uint64_t psd_checksum(const void *bytes, size_t size);

#define PSD_MAX_SETTINGS 32

/* A PsdTable on the stack, which borrows its name. */
typedef struct psd_table_message {
    PsdTable table;
    double settings[PSD_MAX_SETTINGS];
} psd_table_message;

/* Puts the spec into `message`, and leaves its other fields. */
void psd_table_put_spec(psd_table_message *message, const psd_table_spec *spec);

/* Checks a table from the wire or the disk. `spec` may be NULL. */
int psd_table_get_spec(const PsdTable *table, psd_table_spec *spec);

PSD_INLINE psd_layout psd_table_layout(const PsdTable *table)
{
    return psd_layout_of((psd_optimizer_kind)table->optimizer, table->width);
}

/* The size of a record in a frame, which is its start and its tail. */
PSD_INLINE uint32_t psd_sent_bytes(psd_layout layout, bool weights_only)
{
    return psd_row_bytes((psd_layout){layout.width, weights_only ? 0 : layout.state_width});
}

/* A gradient has no state. */
PSD_INLINE uint32_t psd_written_bytes(PsdMerge merge, psd_layout layout)
{
    return psd_sent_bytes(layout, merge == PSD_MERGE__UPDATE || merge == PSD_MERGE__STAGE);
}

PSD_INLINE uint32_t psd_fetched_bytes(const PsdRequest *request, psd_layout layout)
{
    return psd_sent_bytes(layout, request->weights_only);
}

/* NULL if absent. */
PsdTable *psd_table_by_id(PsdTable *const *tables, size_t count, uint64_t id);
PsdTable *psd_table_by_name(PsdTable *const *tables, size_t count, const char *name);

/* Lends a reply the tables, or just the one with `name` unless that is empty. */
void psd_reply_tables(PsdReply *reply, PsdTable **tables, size_t count, const char *name);

/* Checks the names, the tables, and that the parts follow each other. */
int psd_commit_check(const PsdCommit *commit);

/* Checks that a commit's parts are all there, and its states `state_bytes` long. */
int psd_commit_check_whole(const PsdCommit *commit, size_t state_bytes);
int psd_states_check(const uint64_t *sizes, size_t count, size_t state_bytes);

/* Its name is borrowed. */
PsdCheckpointEntry psd_commit_entry(const PsdCommit *commit);

/* The first partition of server `index`; for `count`, the end of the last. */
uint32_t psd_first_partition(size_t index, size_t count);

#endif
