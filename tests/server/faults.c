#include "tests/server/faults.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/process.h"

#define MAX_FILES 256
#define MAX_NAMES 64
#define MAX_MODELLED_BYTES 8192

static _Atomic fault_kind armed;
static atomic_uint calls, trigger;
static atomic_bool persists, holding;

void fault_arm(fault_kind kind, unsigned nth, bool lasting)
{
    calls = 0;
    trigger = nth;
    persists = lasting;
    armed = kind;
}

bool fault_disarm(void)
{
    armed = FAULT_NONE;
    return calls >= trigger;
}

void fault_hold_writes(bool held)
{
    holding = held;
}

static bool fails(fault_kind kind)
{
    if (armed != kind)
        return false;
    unsigned number = ++calls;
    if (number != trigger && !(persists && number > trigger))
        return false;
    errno = kind == FAULT_MEMORY ? ENOMEM : number % 2 ? EIO : ENOSPC;
    return true;
}

#define DECLARE(type, name, parameters)                                                            \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters;                                                                 \
    type __wrap_##name parameters

#define WRAP(kind, type, failure, name, parameters, arguments)                                     \
    DECLARE(type, name, parameters)                                                                \
    {                                                                                              \
        return fails(kind) ? (failure) : __real_##name arguments;                                  \
    }

WRAP(FAULT_MEMORY, void *, NULL, malloc, (size_t a), (a))
WRAP(FAULT_MEMORY, void *, NULL, calloc, (size_t a, size_t b), (a, b))
WRAP(FAULT_MEMORY, void *, NULL, realloc, (void *a, size_t b), (a, b))
WRAP(FAULT_MEMORY, void *, NULL, aligned_alloc, (size_t a, size_t b), (a, b))
WRAP(FAULT_MEMORY, char *, NULL, strdup, (const char *a), (a))
WRAP(FAULT_MEMORY, void *, MAP_FAILED, mmap, (void *a, size_t b, int c, int d, int e, off_t f),
     (a, b, c, d, e, f))
WRAP(FAULT_MEMORY, int, EAGAIN, pthread_create,
     (pthread_t * a, const pthread_attr_t *b, void *(*c)(void *), void *d), (a, b, c, d))
WRAP(FAULT_FILE, ssize_t, -1, pread, (int a, void *b, size_t c, off_t d), (a, b, c, d))
WRAP(FAULT_FILE, int, -1, renameat, (int a, const char *b, int c, const char *d), (a, b, c, d))
WRAP(FAULT_FILE, int, -1, unlinkat, (int a, const char *b, int c), (a, b, c))
WRAP(FAULT_FILE, int, -1, scandirat, (int a, const char *b, void *c, void *d, void *e),
     (a, b, c, d, e))

/* A failing write leaves half of its bytes. */
DECLARE(ssize_t, pwrite, (int fd, const void *bytes, size_t count, off_t offset))
{
    while (holding)
        support_sleep_us(1000);
    if (!fails(FAULT_FILE))
        return __real_pwrite(fd, bytes, count, offset);
    int error = errno;
    __real_pwrite(fd, bytes, count / 2, offset);
    errno = error;
    return -1;
}

/* ---- The model. An inode's number may be reused, so the newest entry that has it counts. ---- */

typedef struct synced_name {
    char name[64];
    const struct synced *file;
} synced_name;

typedef struct synced {
    ino_t inode;
    size_t size; /* of a file in bytes, or of a folder in names */
    union {
        char bytes[MAX_MODELLED_BYTES];
        synced_name names[MAX_NAMES];
    };
} synced;

static synced model[MAX_FILES];
static size_t model_count;
static bool modelling;
static pthread_mutex_t model_lock = PTHREAD_MUTEX_INITIALIZER;

static synced *entry_of(ino_t inode, bool fresh)
{
    for (size_t i = model_count; !fresh && i--;)
        if (model[i].inode == inode)
            return &model[i];
    if (model_count == MAX_FILES)
        abort();
    model[model_count].inode = inode;
    model[model_count].size = 0;
    return &model[model_count++];
}

static size_t list_files(const char *path, synced_name names[MAX_NAMES])
{
    size_t count = 0;
    DIR *folder = opendir(path);
    for (const struct dirent *e; folder && (e = readdir(folder));) {
        if (e->d_type != DT_REG)
            continue;
        if (count == MAX_NAMES)
            abort();
        snprintf(names[count].name, sizeof names[count].name, "%.63s", e->d_name);
        names[count++].file = entry_of(e->d_ino, false);
    }
    closedir(folder);
    return count;
}

static void note_sync(const char *path)
{
    struct stat status;
    if (stat(path, &status) || status.st_size > MAX_MODELLED_BYTES)
        abort();
    synced *entry = entry_of(status.st_ino, false);
    if (S_ISDIR(status.st_mode)) {
        entry->size = list_files(path, entry->names);
        return;
    }
    FILE *file = fopen(path, "rb");
    entry->size = fread(entry->bytes, 1, sizeof entry->bytes, file);
    fclose(file);
}

DECLARE(int, fsync, (int fd))
{
    support_path path;
    if (fails(FAULT_FILE))
        return -1;
    pthread_mutex_lock(&model_lock);
    if (modelling)
        note_sync(support_format(path, "/proc/self/fd/%d", fd));
    pthread_mutex_unlock(&model_lock);
    return 0;
}

DECLARE(int, openat, (int folder, const char *name, int flags, mode_t mode))
{
    struct stat status;
    if (fails(FAULT_FILE))
        return -1;
    pthread_mutex_lock(&model_lock);
    int fd = __real_openat(folder, name, flags, mode);
    if (modelling && fd >= 0 && flags & O_TRUNC && fstat(fd, &status) == 0)
        entry_of(status.st_ino, true);
    pthread_mutex_unlock(&model_lock);
    return fd;
}

void power_reset(void)
{
    model_count = 0;
    modelling = false;
}

void power_trust(const char *folder)
{
    synced_name names[MAX_NAMES];
    support_path path;
    modelling = true;
    note_sync(folder);
    for (size_t i = list_files(folder, names); i--;)
        note_sync(support_format(path, "%s/%s", folder, names[i].name));
}

void power_cut(const char *folder, bool names_survive)
{
    synced now;
    struct stat status;
    support_path path;
    stat(folder, &status);
    now.size = list_files(folder, now.names);
    const synced *left = names_survive ? &now : entry_of(status.st_ino, false);
    for (size_t i = 0; i < now.size; i++)
        unlink(support_format(path, "%s/%s", folder, now.names[i].name));
    for (const synced_name *n = left->names; n < left->names + left->size; n++) {
        FILE *file = fopen(support_format(path, "%s/%s", folder, n->name), "wb");
        fwrite(n->file->bytes, 1, n->file->size, file);
        fclose(file);
    }
}
