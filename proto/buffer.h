/* buffer.h: a run of bytes that grows. A zeroed one is empty. */
#ifndef PSD_PROTO_BUFFER_H
#define PSD_PROTO_BUFFER_H

#include "core/error.h"
#include "core/portable.h"

typedef struct psd_buffer {
    uint8_t *data;
    size_t size, capacity;
} psd_buffer;

#define psd_no_memory() psd_fail(PSD_ENOMEM, "out of memory")

/* Makes room for `more` bytes past the size. On success, `data` is not NULL. */
int psd_buffer_reserve(psd_buffer *buffer, size_t more);

/* Empties the buffer and gives it `size` bytes of unspecified content. */
int psd_buffer_reset(psd_buffer *buffer, size_t size);
int psd_buffer_append(psd_buffer *buffer, const void *bytes, size_t count);
void psd_buffer_free(psd_buffer *buffer);

/* An entry is a key followed by its record. It is aligned to four bytes only. */
#define PSD_KEY_BYTES sizeof(uint64_t)

PSD_INLINE uint64_t psd_entry_key(const uint8_t *entry)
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

int psd_append_deletion(psd_buffer *entries, uint64_t key, size_t row_bytes);

/* Starts to load a record, or as much as the hardware will not follow by itself. */
PSD_INLINE void psd_prefetch_record(const uint8_t *record, size_t row_bytes)
{
    const size_t line = 64;
    size_t bytes = PSD_MIN(row_bytes, 16 * line);
    for (size_t at = 0; at < bytes; at += line)
        psd_prefetch_line(record + at);
    psd_prefetch_line(record + bytes - 1);
}

#endif
