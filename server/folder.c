#include "server/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define RECORD_MAGIC "PSDR"

typedef struct record_header {
    char magic[4];
    uint32_t version;
    uint64_t message_bytes, payload_bytes;
    uint64_t message_checksum, payload_checksum;
} record_header;

static int failure(const char *action, const char *folder, const char *name)
{
    return psd_fail(errno == ENOENT ? PSD_ENOTFOUND : PSD_EIO, "cannot %s %s%s%s: %s", action,
                    folder, *name ? "/" : "", name, strerror(errno));
}

static int make_folder(const char *path)
{
    struct stat status;
    if (stat(path, &status) == 0 || errno != ENOENT || !*path)
        return 0; /* opening it tells what is wrong */
    char *copy = strdup(path);
    if (!copy)
        return psd_no_memory();
    psd_folder parent = {0};
    int rc = psd_folder_open(&parent, dirname(copy), true);
    free(copy);
    if (rc == 0 && mkdir(path, 0700) && errno != EEXIST)
        rc = failure("create the folder", path, "");
    if (rc == 0 && (rc = psd_folder_sync(&parent)) < 0)
        rmdir(path);
    psd_folder_close(&parent);
    return rc;
}

int psd_folder_open(psd_folder *folder, const char *path, bool create)
{
    if (create)
        PSD_TRY(make_folder(path));
    folder->fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder->fd < 0)
        return failure("open the folder", path, "");
    folder->path = strdup(path);
    if (folder->path)
        return 0;
    close(folder->fd);
    return psd_no_memory();
}

void psd_folder_close(psd_folder *folder)
{
    if (folder->path)
        close(folder->fd);
    free(folder->path);
    folder->path = NULL;
}

int psd_folder_sync(const psd_folder *folder)
{
    return fsync(folder->fd) ? failure("sync the folder", folder->path, "") : 0;
}

int psd_folder_progress(const psd_folder *folder, const char *activity, uint64_t bytes)
{
    return folder->progress ? folder->progress(folder->context, activity, bytes) : 0;
}

int psd_folder_remove(const psd_folder *folder, const char *name)
{
    if (unlinkat(folder->fd, name, 0) && errno != ENOENT)
        return failure("remove", folder->path, name);
    return 0;
}

int psd_folder_list(const psd_folder *folder, int (*visit)(void *, const char *), void *context)
{
    struct dirent **entries;
    int count = scandirat(folder->fd, ".", &entries, NULL, NULL);
    if (count < 0)
        return failure("list the folder", folder->path, "");
    int rc = 0;
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (rc == 0 && strcmp(name, ".") && strcmp(name, ".."))
            rc = visit(context, name);
        free(entries[i]);
    }
    free(entries);
    return rc;
}

int psd_folder_lock(const psd_folder *folder, const char *name, int *out)
{
    int fd = openat(folder->fd, name, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0)
        return failure("create", folder->path, name);
    if (flock(fd, LOCK_EX | LOCK_NB)) {
        int rc =
            errno == EWOULDBLOCK
                ? psd_fail(PSD_EBUSY, "the folder %s is in use by another server", folder->path)
                : failure("lock", folder->path, name);
        close(fd);
        return rc;
    }
    *out = fd;
    return 0;
}

void psd_folder_unlock(int fd)
{
    if (fd < 0)
        return;
    flock(fd, LOCK_UN); /* a forked child may hold a copy */
    close(fd);
}

static void begin_file(psd_file *file, const psd_folder *folder, const char *name, const char *tail)
{
    *file = (psd_file){.folder = folder, .fd = -1};
    (void)snprintf(file->name, sizeof file->name, "%s%s", name, tail);
}

int psd_file_open(psd_file *file, const psd_folder *folder, const char *name)
{
    struct stat status;
    begin_file(file, folder, name, "");
    file->fd = openat(folder->fd, name, O_RDONLY | O_CLOEXEC);
    if (file->fd < 0 || fstat(file->fd, &status)) {
        int rc = failure("open", folder->path, name);
        psd_file_close(file);
        return rc;
    }
    file->size = (uint64_t)status.st_size;
    return 0;
}

int psd_file_create(psd_file *file, const psd_folder *folder, const char *name)
{
    begin_file(file, folder, name, PSD_TEMPORARY);
    file->fd = openat(folder->fd, file->name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    file->temporary = file->fd >= 0;
    return file->temporary ? 0 : failure("create", folder->path, file->name);
}

int psd_file_damaged(const psd_file *file, const char *why)
{
    return psd_fail(PSD_ECORRUPT, "%s/%s is damaged: %s", file->folder->path, file->name, why);
}

int psd_file_read(const psd_file *file, uint64_t offset, void *bytes, size_t count)
{
    for (size_t done = 0; done < count;) {
        ssize_t got = pread(file->fd, (char *)bytes + done, count - done, (off_t)(offset + done));
        if (got == 0)
            return psd_file_damaged(file, "it is cut short");
        if (got < 0 && errno != EINTR)
            return failure("read", file->folder->path, file->name);
        done += (size_t)PSD_MAX(got, 0);
    }
    return 0;
}

int psd_file_written(const psd_file *file, int code)
{
    return code < 0 ? psd_fail(code, "cannot write %s/%s: %s", file->folder->path, file->name,
                               psd_last_error())
                    : 0;
}

int psd_file_publish(psd_file *file)
{
    const psd_folder *folder = file->folder;
    if (fsync(file->fd))
        return failure("sync", folder->path, file->name);
    int fd = file->fd;
    file->fd = -1;
    if (close(fd))
        return failure("close", folder->path, file->name);
    char name[PSD_FILE_NAME_BYTES];
    memcpy(name, file->name, sizeof name);
    *strrchr(name, '.') = 0;
    if (renameat(folder->fd, file->name, folder->fd, name))
        return failure("rename", folder->path, file->name);
    file->temporary = false;
    return psd_folder_sync(folder);
}

void psd_file_close(psd_file *file)
{
    if (file->fd >= 0)
        close(file->fd);
    if (file->temporary)
        unlinkat(file->folder->fd, file->name, 0);
    file->fd = -1;
    file->temporary = false;
}

static int write_both(int fd, const psd_buffer *head, const psd_buffer *payload)
{
    psd_spool spool = {.fd = fd, .offset = head->size};
    int rc = psd_write_at(fd, head->data, head->size, 0);
    if (rc == 0 && (rc = psd_spool_write(&spool, payload->data, payload->size)) == 0)
        rc = psd_spool_finish(&spool);
    psd_spool_free(&spool);
    return rc;
}

int psd_record_write(const psd_folder *folder, const char *name, const void *message,
                     const psd_buffer *payload)
{
    const psd_buffer none = {0};
    payload = payload ? payload : &none;
    psd_buffer head = {0};
    psd_file file = {.fd = -1};
    record_header header = {RECORD_MAGIC, PSD_DISK_VERSION, .payload_bytes = payload->size,
                            .payload_checksum = psd_checksum(payload->data, payload->size)};
    int rc = psd_buffer_reset(&head, sizeof header);
    if (rc == 0 && (rc = psd_message_pack(message, &head)) == 0) {
        header.message_bytes = head.size - sizeof header;
        header.message_checksum = psd_checksum(head.data + sizeof header, header.message_bytes);
        memcpy(head.data, &header, sizeof header);
        rc = psd_file_create(&file, folder, name);
    }
    if (rc == 0)
        rc = psd_file_written(&file, write_both(file.fd, &head, payload));
    if (rc == 0)
        rc = psd_file_publish(&file);
    psd_file_close(&file);
    psd_buffer_free(&head);
    return rc;
}

static int read_checked(const psd_file *file, uint64_t offset, uint64_t count, uint64_t checksum,
                        psd_buffer *bytes)
{
    PSD_TRY(psd_buffer_reset(bytes, count));
    PSD_TRY(psd_file_read(file, offset, bytes->data, count));
    return psd_checksum(bytes->data, count) == checksum
               ? 0
               : psd_file_damaged(file, "its checksum is wrong");
}

static int read_record(const psd_file *file, psd_buffer *packed, psd_buffer *payload)
{
    record_header header;
    PSD_TRY(psd_file_read(file, 0, &header, sizeof header));
    if (memcmp(header.magic, RECORD_MAGIC, sizeof header.magic) ||
        header.version != PSD_DISK_VERSION)
        return psd_file_damaged(file, "it is not a record that this version of psd can read");
    uint64_t rest = file->size - sizeof header;
    if (header.message_bytes > rest || header.payload_bytes != rest - header.message_bytes)
        return psd_file_damaged(file, "its length is wrong");
    PSD_TRY(
        read_checked(file, sizeof header, header.message_bytes, header.message_checksum, packed));
    return payload ? read_checked(file, sizeof header + header.message_bytes, header.payload_bytes,
                                  header.payload_checksum, payload)
                   : 0;
}

int psd_record_read(const psd_folder *folder, const char *name,
                    const ProtobufCMessageDescriptor *type, void *message, psd_buffer *payload)
{
    psd_file file;
    psd_buffer packed = {0};
    PSD_TRY(psd_file_open(&file, folder, name));
    int rc = read_record(&file, &packed, payload);
    if (rc == 0)
        rc = psd_message_unpack(type, packed.data, packed.size, message);
    if (rc == PSD_EPROTOCOL)
        rc = psd_file_damaged(&file, psd_last_error());
    psd_buffer_free(&packed);
    psd_file_close(&file);
    return rc;
}
