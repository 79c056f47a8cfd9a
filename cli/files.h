/* files.h: whole reads and writes, with messages that name the file. */
#ifndef PSD_CLI_FILES_H
#define PSD_CLI_FILES_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "proto/buffer.h"
#include "proto/spool.h"

/* Fails with errno's text: "cannot VERB PATH: ...". */
#define fail_file(verb, path) psd_fail(PSD_EIO, "cannot %s %s: %m", verb, path)

/* All zeros is a closed file. */
typedef struct data_file {
    bool is_open, regular, spooled;
    psd_spool spool;
    int fd;
    uint64_t bytes; /* when it was opened */
    char path[PATH_MAX];
} data_file;

__attribute__((format(printf, 2, 3))) int path_format(char path[PATH_MAX], const char *format, ...);
bool path_is_folder(const char *path);
bool text_ends_with(const char *text, const char *suffix);

/* A NULL path is standard input, or output. */
int file_open(const char *path, data_file *file);

/* Writes will follow each other from `offset` on. */
int file_create(const char *path, uint64_t offset, data_file *file);

int file_read(const data_file *file, void *data, size_t bytes, uint64_t offset);

/* Lets the system reuse the cache of the last bytes before `offset`, which will not be read again.
 * That is quicker than new pages, and leaves memory to a server on the same machine. */
void file_forget(const data_file *file, uint64_t offset);

int file_write(data_file *file, const void *data, size_t bytes);

/* Closes, after syncing if `keep`. */
int file_close(data_file *file, bool keep);

/* Renames, and syncs the folder that holds `to`. */
int path_publish(const char *from, const char *to);

/* Removes a file or a whole folder, if it is there. */
void path_discard(const char *path);

#endif
