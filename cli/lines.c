#include "cli/lines.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { GZIP_BUFFER_BYTES = 128 << 10 };

static int refill(line_source *source)
{
    source->filled -= source->used;
    memmove(source->buffer, source->buffer + source->used, source->filled);
    source->used = 0;
    unsigned room = LINES_BUFFER_BYTES - (unsigned)source->filled;
    if (!room)
        return psd_fail(PSD_EINVAL, "%s:%" PRIu64 ": the line is longer than %u MiB",
                        source->file.path, source->number + 1, LINES_BUFFER_BYTES >> 20);
    int got = gzread(source->stream, source->buffer + source->filled, room);
    int code; /* a stream that was cut ends like any other, apart from this */
    (void)gzerror(source->stream, &code);
    if (code == Z_ERRNO)
        return fail_file("read", source->file.path);
    if (code != Z_OK)
        return psd_fail(PSD_ECORRUPT, "%s: the gzip data is %s", source->file.path,
                        code == Z_BUF_ERROR ? "cut short" : "damaged");
    if (source->file.regular)
        file_forget(&source->file, (uint64_t)gzoffset(source->stream));
    source->filled += (size_t)got;
    source->buffer[source->filled] = 0;
    source->ended = (unsigned)got < room;
    return 0;
}

int lines_open(line_source *source, const char *path)
{
    lines_close(source);
    PSD_TRY(file_open(path, &source->file));
    source->buffer = malloc(LINES_BUFFER_BYTES + 1);
    if (source->buffer)
        source->stream = gzdopen(source->file.fd, "rb");
    if (!source->stream)
        return psd_no_memory();
    (void)gzbuffer(source->stream, GZIP_BUFFER_BYTES);
    PSD_TRY(refill(source));
    if (strlen(source->buffer) < source->filled)
        return psd_fail(PSD_EINVAL, "%s is binary or UTF-16; save it as UTF-8, or give --format",
                        source->file.path);
    if (!strncmp(source->buffer, "\xef\xbb\xbf", 3))
        source->used = 3;
    source->line_end = strchr(source->buffer, '\n') ? '\n' : '\r';
    return 0;
}

void lines_close(line_source *source)
{
    if (source->stream)
        (void)gzclose(source->stream);
    else
        (void)file_close(&source->file, false);
    free(source->buffer);
    *source = (line_source){0};
}

int lines_next(line_source *source, text_line *lines, size_t most, size_t *count)
{
    for (*count = 0; *count < most;) {
        char *start = source->buffer + source->used;
        size_t left = source->filled - source->used;
        char *end = memchr(start, source->line_end, left);
        if (end || (source->ended && left)) {
            source->used += end ? (size_t)(end - start) + 1 : left;
            end = end ? end : start + left;
            *end = 0;
            lines[(*count)++] = (text_line){start, end, ++source->number};
        } else if (source->ended || *count) {
            break;
        } else {
            PSD_TRY(refill(source));
        }
    }
    return 0;
}

double lines_done(const line_source *source)
{
    return source->file.bytes ? (double)gzoffset(source->stream) / (double)source->file.bytes : 0;
}
