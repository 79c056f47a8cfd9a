#include "reader.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

/* Small enough to be split into records while it is still in the processor's cache. */
#define CHUNK_BYTES (128 << 10)

struct reader {
    const char *path;
    gzFile file;
    bool seekable, ended;
    char *buffer, *next, *end; /* the unread text runs from `next` to `end`, which holds a NUL */
    uint64_t line;             /* of `next` */
};

static int read_failure(reader *in, int code, int system_error, failure *why)
{
    if (code == Z_ERRNO)
        return fail(why, "%s: %s", in->path, strerror(system_error));
    if (code == Z_BUF_ERROR)
        return fail(why, "%s: the gzip data stops short; the file was cut off", in->path);
    return fail(why, "%s: the gzip data cannot be read: %s", in->path, zError(code));
}

static int refill(reader *in, unsigned bytes, failure *why)
{
    size_t kept = (size_t)(in->end - in->next);
    in->next = memmove(in->buffer, in->next, kept);
    int got = gzread(in->file, in->buffer + kept, bytes);
    int system_error = errno, code;
    in->end = in->buffer + kept + (got > 0 ? got : 0);
    *in->end = 0;
    in->ended = got < (int)bytes;
    gzerror(in->file, &code); /* a cut file reads like a whole one, but for this */
    return code == Z_OK ? 0 : read_failure(in, code, system_error, why);
}

static int not_text(failure *why)
{
    return fail(why, "there is a NUL byte; the file must be UTF-8 or ASCII text, plain or gzipped, "
                     "so convert it if it is UTF-16, a workbook or another kind of archive");
}

static int read_head(reader *in, failure *why)
{
    in->next = in->end = in->buffer;
    in->line = 1;
    TRY(refill(in, HEAD_BYTES, why));
    if (!strncmp(in->next, "\xef\xbb\xbf", 3))
        in->next += 3;

    /* Name a binary file as such, before anyone complains of its header. */
    size_t length = strlen(in->next);
    if (length < 1024 && in->next + length < in->end) {
        uint64_t breaks;
        for (char *at = in->next; *(at = record_end(at, "", &breaks)); at = record_next(at))
            in->line++;
        not_text(why);
        return fail_at(why, in->path, in->line);
    }
    return 0;
}

int reader_open(const char *path, reader **out, failure *why)
{
    int fd = strcmp(path, "-") ? open(path, O_RDONLY | O_CLOEXEC) : dup(STDIN_FILENO);
    if (fd < 0)
        return fail(why, "%s: %s", path, strerror(errno));
    gzFile file = gzdopen(fd, "rb");
    if (!file) {
        close(fd);
        return fail(why, "%s: out of memory", path);
    }
    gzbuffer(file, CHUNK_BYTES / 2); /* zlib skips its own buffer for reads of twice this */

    reader *in = allocate(1, sizeof *in);
    *in = (reader){.path = path,
                   .file = file,
                   .seekable = lseek(fd, 0, SEEK_CUR) >= 0,
                   .buffer = allocate(MAX_RECORD_BYTES + CHUNK_BYTES + 2, 1)};
    if (read_head(in, why) < 0) {
        reader_close(in);
        return -1;
    }
    *out = in;
    return 0;
}

void reader_close(reader *in)
{
    if (!in)
        return;
    gzclose(in->file);
    free(in->buffer);
    free(in);
}

char *reader_head(const reader *in, bool *whole)
{
    size_t length = strlen(in->next);
    *whole = in->ended;
    return memcpy(allocate(length + 1, 1), in->next, length);
}

bool reader_can_rewind(const reader *in)
{
    return in->seekable;
}

int reader_rewind(reader *in, failure *why)
{
    if (gzrewind(in->file) < 0)
        return fail(why, "%s cannot be read a second time", in->path);
    return read_head(in, why);
}

int reader_next(reader *in, const char *separators, span *record, uint64_t *line, failure *why)
{
    for (;;) {
        uint64_t breaks;
        char *start = in->next, *end = record_end(start, separators, &breaks);
        if (end - start > MAX_RECORD_BYTES) {
            fail(why, "%s within %d MiB, the most that a line may hold",
                 breaks ? "a quote is not closed" : "there is no line break",
                 MAX_RECORD_BYTES >> 20);
            return fail_at(why, in->path, in->line);
        }
        if (!*end && end < in->end) {
            not_text(why);
            return fail_at(why, in->path, in->line + breaks);
        }
        /* The byte after a CR must be here too, since it may be an LF. */
        if (!in->ended && in->end - end < 2) {
            TRY(refill(in, CHUNK_BYTES, why));
            continue;
        }
        *record = (span){start, (size_t)(end - start)};
        *line = in->line;
        in->next = record_next(end);
        in->line += breaks + 1;
        if (start == in->end || !record_is_blank(start, end, separators))
            return 0;
    }
}
