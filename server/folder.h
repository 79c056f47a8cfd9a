/* folder.h: files that appear whole or not at all, and the small records kept in them.
 *
 * A file is written under its name plus ".tmp", synced, closed and renamed, and then the folder is
 * synced. A failed sync is never tried again on the same file. */
#ifndef PSD_SERVER_FOLDER_H
#define PSD_SERVER_FOLDER_H

#include "proto/message.h"
#include "proto/spool.h"

#define PSD_FILE_NAME_BYTES 64
#define PSD_TEMPORARY ".tmp"
#define PSD_DISK_VERSION 1

typedef struct psd_folder {
    int fd;
    char *path; /* NULL when closed */
    /* Optional. Told of each piece of long work, which it can end by failing. */
    int (*progress)(void *context, const char *activity, uint64_t bytes);
    void *context;
} psd_folder;

/* Creates it for its owner alone, with any missing parents, if `create`. */
int psd_folder_open(psd_folder *folder, const char *path, bool create);
void psd_folder_close(psd_folder *folder);
int psd_folder_sync(const psd_folder *folder);
int psd_folder_progress(const psd_folder *folder, const char *activity, uint64_t bytes);

/* An absent file is no error. */
int psd_folder_remove(const psd_folder *folder, const char *name);

/* Visits every name but "." and "..". The visitor may remove the file. */
int psd_folder_list(const psd_folder *folder, int (*visit)(void *, const char *), void *context);

/* Locks the file of that name until psd_folder_unlock; PSD_EBUSY if another holds it. */
int psd_folder_lock(const psd_folder *folder, const char *name, int *fd);
void psd_folder_unlock(int fd);

typedef struct psd_file {
    const psd_folder *folder;
    char name[PSD_FILE_NAME_BYTES];
    int fd; /* -1 when closed */
    bool temporary;
    uint64_t size; /* of one that was opened */
} psd_file;

/* PSD_ENOTFOUND if it is absent. */
int psd_file_open(psd_file *file, const psd_folder *folder, const char *name);
int psd_file_create(psd_file *file, const psd_folder *folder, const char *name);
int psd_file_read(const psd_file *file, uint64_t offset, void *bytes, size_t count);

/* Returns `code`, the outcome of a write of proto/spool.h. A failure gets the file's name. */
int psd_file_written(const psd_file *file, int code);
int psd_file_publish(psd_file *file);

/* Removes a created file that was not published. */
void psd_file_close(psd_file *file);

/* PSD_ECORRUPT, naming the file. */
int psd_file_damaged(const psd_file *file, const char *why);

/* A record is one message and a payload, under a checksum. `payload` may be NULL for none, or, when
 * reading, to skip it. The reader owns the message. */
int psd_record_write(const psd_folder *folder, const char *name, const void *message,
                     const psd_buffer *payload);
int psd_record_read(const psd_folder *folder, const char *name,
                    const ProtobufCMessageDescriptor *type, void *message, psd_buffer *payload);

#endif
