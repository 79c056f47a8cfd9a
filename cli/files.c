#include "cli/files.h"

#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define FORGOTTEN_BYTES (16U << 20) /* more than any one read */

int path_format(char path[PATH_MAX], const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path, PATH_MAX, format, arguments);
    va_end(arguments);
    return length < PATH_MAX ? 0 : psd_fail(PSD_EINVAL, "the path %.60s... is too long", path);
}

bool path_is_folder(const char *path)
{
    struct stat status;
    return !stat(path, &status) && S_ISDIR(status.st_mode);
}

bool text_ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text);
    return length >= strlen(suffix) && !strcasecmp(text + length - strlen(suffix), suffix);
}

static int adopt(const char *path, int fd, data_file *file)
{
    struct stat status;
    if (fd < 0)
        return fail_file("open", path);
    *file = (data_file){.is_open = true, .fd = fd};
    int rc = fstat(fd, &status) ? fail_file("open", path) : path_format(file->path, "%s", path);
    if (rc == 0 && S_ISDIR(status.st_mode))
        rc = psd_fail(PSD_EINVAL, "%s is a folder, not a file", path);
    if (rc < 0) {
        (void)file_close(file, false);
        return rc;
    }
    file->regular = S_ISREG(status.st_mode);
    file->bytes = (uint64_t)status.st_size;
    return 0;
}

int file_open(const char *path, data_file *file)
{
    return path ? adopt(path, open(path, O_RDONLY | O_CLOEXEC), file)
                : adopt("standard input", dup(STDIN_FILENO), file);
}

int file_create(const char *path, uint64_t offset, data_file *file)
{
    if (!path)
        return adopt("standard output", dup(STDOUT_FILENO), file);
    PSD_TRY(adopt(path, open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666), file));
    file->spooled = file->regular || offset;
    file->spool = (psd_spool){.fd = file->fd, .offset = offset};
    return 0;
}

int file_read(const data_file *file, void *data, size_t bytes, uint64_t offset)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(file->fd, (char *)data + done, bytes - done, (off_t)(offset + done));
        if (got < 0)
            return fail_file("read", file->path);
        if (!got)
            return psd_fail(PSD_ECORRUPT, "%s is cut short", file->path);
        done += (size_t)got;
    }
    return 0;
}

void file_forget(const data_file *file, uint64_t offset)
{
    uint64_t bytes = PSD_MIN(offset, FORGOTTEN_BYTES);
    if (bytes)
        (void)posix_fadvise(file->fd, (off_t)(offset - bytes), (off_t)bytes, POSIX_FADV_DONTNEED);
}

static int written(const data_file *file, int code)
{
    return code < 0 ? psd_fail(code, "cannot write %s: %s", file->path, psd_last_error()) : 0;
}

int file_write(data_file *file, const void *data, size_t bytes)
{
    if (file->spooled)
        return written(file, psd_spool_write(&file->spool, data, bytes));
    for (size_t done = 0; done < bytes;) {
        ssize_t put = write(file->fd, (const char *)data + done, bytes - done);
        if (put < 0)
            return fail_file("write", file->path);
        done += (size_t)put;
    }
    return 0;
}

int file_close(data_file *file, bool keep)
{
    if (!file->is_open)
        return 0;
    file->is_open = false;
    int rc = keep ? written(file, psd_spool_finish(&file->spool)) : 0;
    psd_spool_free(&file->spool);
    if (rc == 0 && keep && file->regular && fsync(file->fd))
        rc = fail_file("sync", file->path);
    return close(file->fd) && keep && rc == 0 ? fail_file("close", file->path) : rc;
}

static int sync_folder(const char *path)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return fail_file("open", path);
    int rc = fsync(fd) ? fail_file("sync", path) : 0;
    close(fd);
    return rc;
}

int path_publish(const char *from, const char *to)
{
    char parent[PATH_MAX];
    PSD_TRY(path_format(parent, "%s", to));
    if (path_is_folder(from))
        PSD_TRY(sync_folder(from));
    if (rename(from, to))
        return fail_file("create", to);
    return sync_folder(dirname(parent));
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

void path_discard(const char *path)
{
    (void)nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}
