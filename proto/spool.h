/* spool.h: writes a long run of a file at the disk's pace, while its owner makes the next bytes.
 *
 * Whole chunks go past the page cache, where the file system allows that. Filling the cache would
 * cost more than the write, and a server's memory is for rows. The run's ragged ends take the
 * ordinary way, so several runs may share a file if each opens it anew. Nothing here syncs. */
#ifndef PSD_PROTO_SPOOL_H
#define PSD_PROTO_SPOOL_H

#include "core/portable.h"
#include "proto/task.h"

typedef struct psd_spool {
    int fd;
    uint64_t offset; /* of the next byte */
    size_t filled;   /* bytes before that which wait in a chunk */
    uint8_t *chunks; /* two; one fills while the other is written */
    psd_task writer;
    struct {
        const uint8_t *bytes;
        uint64_t offset;
        size_t count;
    } flight;
} psd_spool;

/* A spool starts with `fd` and `offset`, and is otherwise zeroed. These two fail with the cause
 * alone, to which the caller adds the file's name. A failure may come late, but is never lost. */
int psd_spool_write(psd_spool *spool, const void *bytes, size_t count);
int psd_spool_finish(psd_spool *spool);

/* Comes before the file is closed, even after a failure. It keeps this thread's message. */
void psd_spool_free(psd_spool *spool);

/* A plain write of all the bytes, which fails in the same way. */
int psd_write_at(int fd, const void *bytes, size_t count, uint64_t offset);

#endif
