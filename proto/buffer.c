#include "proto/buffer.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* From this size on, faulting in small pages costs more than filling them. */
#define HUGE_BYTES (32U << 20)

int psd_buffer_reserve(psd_buffer *buffer, size_t more)
{
    if (buffer->data && buffer->capacity - buffer->size >= more)
        return 0;
    size_t capacity = PSD_MAX(buffer->size + more, buffer->capacity + buffer->capacity / 2 + 64);
    uint8_t *data = realloc(buffer->data, capacity);
    if (!data)
        return psd_fail(PSD_ENOMEM, "no memory for a buffer of %zu bytes", capacity);
    size_t lead = (uintptr_t)data % (size_t)getpagesize();
    if (capacity >= HUGE_BYTES)
        madvise(data - lead, lead + capacity, MADV_HUGEPAGE);
    buffer->data = data;
    buffer->capacity = capacity;
    return 0;
}

int psd_buffer_reset(psd_buffer *buffer, size_t size)
{
    buffer->size = 0;
    PSD_TRY(psd_buffer_reserve(buffer, size));
    buffer->size = size;
    return 0;
}

int psd_buffer_append(psd_buffer *buffer, const void *bytes, size_t count)
{
    if (!count)
        return 0;
    PSD_TRY(psd_buffer_reserve(buffer, count));
    memcpy(buffer->data + buffer->size, bytes, count);
    buffer->size += count;
    return 0;
}

void psd_buffer_free(psd_buffer *buffer)
{
    free(buffer->data);
    *buffer = (psd_buffer){0};
}
