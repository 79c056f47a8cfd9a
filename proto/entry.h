/* entry.h: an entry is a key followed by its record. It is aligned to four bytes only. */
#ifndef PSD_PROTO_ENTRY_H
#define PSD_PROTO_ENTRY_H

#include "proto/buffer.h"

#define PSD_KEY_BYTES sizeof(uint64_t)

/* What a partition of a table holds. */
typedef struct psd_tally {
    uint32_t records;
    uint32_t rows; /* the records with PSD_ROW_EXISTS */
} psd_tally;

PSD_INLINE uint64_t psd_key_at(const uint8_t *entry)
{
    uint64_t key;
    memcpy(&key, entry, sizeof key);
    return key;
}

/* The flags that end a record. An entry whose flags are zero deletes its key. */
PSD_INLINE uint32_t *psd_record_flags(const uint8_t *record, size_t row_bytes)
{
    return (uint32_t *)(record + row_bytes) - 1;
}

PSD_INLINE int psd_append_deletion(psd_buffer *entries, uint64_t key, size_t row_bytes)
{
    PSD_TRY(psd_buffer_reserve(entries, sizeof key + row_bytes));
    memcpy(entries->data + entries->size, &key, sizeof key);
    memset(entries->data + entries->size + sizeof key, 0, row_bytes);
    entries->size += sizeof key + row_bytes;
    return 0;
}

#endif
