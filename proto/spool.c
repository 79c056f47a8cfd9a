#include "proto/spool.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "proto/buffer.h"

#define CHUNK_BYTES ((size_t)2 << 20)
#define ALIGNMENT ((size_t)64 << 10) /* of memory, enough for any page or block */

int psd_write_at(int fd, const void *bytes, size_t count, uint64_t offset)
{
    for (size_t done = 0; done < count;) {
        ssize_t put = pwrite(fd, (const char *)bytes + done, count - done, (off_t)(offset + done));
        if (put < 0 && errno != EINTR)
            return psd_fail(PSD_EIO, "%s", strerror(errno));
        done += (size_t)PSD_MAX(put, 0);
    }
    return 0;
}

/* The ordinary way takes whatever the direct one refuses, and finds the true cause of a failure. */
static int write_flight(void *context)
{
    const psd_spool *s = context;
    ssize_t done = 0;
    if (s->flight.count == CHUNK_BYTES && fcntl(s->fd, F_SETFL, O_DIRECT) == 0) {
        done = pwrite(s->fd, s->flight.bytes, CHUNK_BYTES, (off_t)s->flight.offset);
        done = PSD_MAX(done, 0);
        (void)fcntl(s->fd, F_SETFL, 0);
    }
    return psd_write_at(s->fd, s->flight.bytes + done, s->flight.count - (size_t)done,
                        s->flight.offset + (size_t)done);
}

static uint8_t *place_of(const psd_spool *s, uint64_t offset)
{
    return s->chunks + offset % (2 * CHUNK_BYTES);
}

/* Makes the waiting bytes the next flight, once the last has landed. */
static int board(psd_spool *s)
{
    PSD_TRY(psd_task_join(&s->writer));
    s->flight.offset = s->offset - s->filled;
    s->flight.bytes = place_of(s, s->flight.offset);
    s->flight.count = s->filled;
    s->filled = 0;
    return 0;
}

int psd_spool_write(psd_spool *s, const void *bytes, size_t count)
{
    if (count && !s->chunks && !(s->chunks = aligned_alloc(ALIGNMENT, 2 * CHUNK_BYTES)))
        return psd_no_memory();
    for (size_t done = 0; done < count;) {
        if (s->filled && s->offset % CHUNK_BYTES == 0) {
            PSD_TRY(board(s));
            psd_task_start(&s->writer, "psd-spool", write_flight, s);
        }
        size_t taken = PSD_MIN(count - done, CHUNK_BYTES - s->offset % CHUNK_BYTES);
        memcpy(place_of(s, s->offset), (const char *)bytes + done, taken);
        s->offset += taken;
        s->filled += taken;
        done += taken;
    }
    return 0;
}

int psd_spool_finish(psd_spool *s)
{
    if (!s->chunks)
        return 0;
    PSD_TRY(board(s));
    return write_flight(s);
}

void psd_spool_free(psd_spool *s)
{
    psd_task_wait(&s->writer);
    free(s->chunks);
    s->chunks = NULL;
}
