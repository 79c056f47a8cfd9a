/* stream.h: work that is queued on a CUDA stream, or done at once for the CPU backend.
 *
 * psd.h has no call that makes a stream or that leaves a copy running, so this uses the CUDA
 * runtime. A CUDA error is printed, and aborts. */
#ifndef PSD_SUPPORT_STREAM_H
#define PSD_SUPPORT_STREAM_H

#include "psd.h"

typedef struct support_stream {
    bool cuda;
    psd_stream handle;
} support_stream;

/* The default stream of a device, as psd_device() names it. */
support_stream support_stream_default(const char *device);

/* A stream that does not synchronise with the default one. */
support_stream support_stream_open(const char *device);
void support_stream_close(support_stream stream);

void support_stream_copy(support_stream stream, void *to, const void *from, size_t bytes);
void support_stream_fill(support_stream stream, void *to, int byte, size_t bytes);
void support_stream_delay(support_stream stream, uint64_t microseconds);
void support_stream_wait(support_stream stream);

/* Host memory that a GPU copies to and from without staging it. */
void *support_pinned_alloc(size_t bytes);
void support_pinned_free(void *memory);

/* Bytes in use on the stream's GPU, by all processes; 0 for the CPU. */
uint64_t support_gpu_bytes(support_stream stream);

#endif
