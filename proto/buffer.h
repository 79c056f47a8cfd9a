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

#endif
