#include "proto/address.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "proto/buffer.h"

#define SOCKET_FLAGS (SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC)
#define SOCKET_MODE 0660

int psd_words_split(const char *list, psd_words *words)
{
    size_t most = 1;
    for (const char *c = list; *c; c++)
        most += *c == ',';
    size_t bytes = strlen(list) + 1;
    *words = (psd_words){.items = malloc(most * sizeof(char *) + bytes)};
    if (!words->items)
        return psd_no_memory();
    char *rest = memcpy(words->items + most, list, bytes);
    for (char *word; (word = strsep(&rest, ","));) {
        while (isspace((unsigned char)*word))
            word++;
        for (char *end = word + strlen(word); end > word && isspace((unsigned char)end[-1]);)
            *--end = 0;
        if (*word)
            words->items[words->count++] = word;
    }
    return 0;
}

const char *psd_address_path(const char *address)
{
    return strncasecmp(address, "unix:", 5) == 0 ? address + 5 : NULL;
}

static int split_host(const char *address, char host[NI_MAXHOST], const char **port)
{
    const char *colon = strrchr(address, ':');
    size_t digits = colon ? strspn(colon + 1, "0123456789") : 0;
    size_t length = colon ? (size_t)(colon - address) : 0;
    if (!length || length >= NI_MAXHOST || !digits || colon[1 + digits] ||
        strtoul(colon + 1, NULL, 10) > UINT16_MAX || strpbrk(address, "/ ;"))
        return psd_fail(PSD_EINVAL,
                        "\"%.200s\" is not an address: write unix:PATH or HOST:PORT, with commas "
                        "between several",
                        address);
    int bracket = address[0] == '[' && colon[-1] == ']';
    (void)snprintf(host, NI_MAXHOST, "%.*s", (int)length - 2 * bracket, address + bracket);
    *port = colon + 1;
    return 0;
}

int psd_address_check(const char *address)
{
    char host[NI_MAXHOST];
    const char *port;
    const char *path = psd_address_path(address);
    if (!path)
        return split_host(address, host, &port);
    return *path ? 0 : psd_fail(PSD_EINVAL, "the address \"unix:\" has no path");
}

static int resolve(const char *address, struct addrinfo **found)
{
    char host[NI_MAXHOST];
    const char *port;
    PSD_TRY(split_host(address, host, &port));
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int error = getaddrinfo(host, port, &hints, found);
    return error ? psd_fail(PSD_ENETWORK, "cannot resolve %s: %s", host, gai_strerror(error)) : 0;
}

/* Binds or connects, and returns errno. A path too long for a socket address is reached through a
 * descriptor of its folder. */
static int reach_path(int fd, const char *path, bool binding)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    const char *slash = strrchr(path, '/');
    int folder = -1;
    size_t length = (size_t)snprintf(name.sun_path, sizeof name.sun_path, "%s", path);
    if (length >= sizeof name.sun_path && slash && slash - path < PATH_MAX) {
        char parent[PATH_MAX];
        (void)snprintf(parent, sizeof parent, "%.*s", (int)(slash - path), path);
        folder = open(parent, O_PATH | O_DIRECTORY | O_CLOEXEC);
        if (folder < 0)
            return errno;
        length = (size_t)snprintf(name.sun_path, sizeof name.sun_path, "/proc/self/fd/%d%s", folder,
                                  slash);
    }
    int error = ENAMETOOLONG;
    const struct sockaddr *general = (const struct sockaddr *)&name;
    if (length < sizeof name.sun_path)
        error = (binding ? bind(fd, general, sizeof name) : connect(fd, general, sizeof name))
                    ? errno
                    : 0;
    if (folder >= 0)
        close(folder);
    return error;
}

static int connect_path(const char *path, int *fd)
{
    *fd = socket(AF_UNIX, SOCKET_FLAGS, 0);
    int error = *fd < 0 ? errno : reach_path(*fd, path, false);
    if (error && *fd >= 0)
        close(*fd);
    return error;
}

static int connect_failure(int error)
{
    if (error == EACCES)
        return psd_fail(
            PSD_EDENIED,
            "cannot connect: %s; only the server's user and the members of its socket's group may",
            strerror(error));
    return psd_fail(PSD_ENETWORK, "cannot connect: %s", strerror(error));
}

static int connect_host(const struct addrinfo *host, int (*wait)(void *, int), void *context,
                        int *fd)
{
    *fd = socket(host->ai_family, SOCKET_FLAGS, 0);
    if (*fd < 0)
        return connect_failure(errno);
    int rc = 0;
    int error = connect(*fd, host->ai_addr, host->ai_addrlen) ? errno : 0;
    if (error == EINPROGRESS && (rc = wait(context, *fd)) == 0)
        getsockopt(*fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (error)
        close(*fd);
    return rc == 0 && error ? connect_failure(error) : rc;
}

int psd_address_connect(const char *address, int (*wait)(void *, int), void *context, int *out)
{
    int fd = -1;
    int rc = PSD_ENETWORK;
    const char *path = psd_address_path(address);
    if (path) {
        int error = connect_path(path, &fd);
        rc = error ? connect_failure(error) : 0;
    } else {
        struct addrinfo *hosts;
        PSD_TRY(resolve(address, &hosts));
        for (const struct addrinfo *host = hosts; host && rc == PSD_ENETWORK; host = host->ai_next)
            rc = connect_host(host, wait, context, &fd);
        freeaddrinfo(hosts);
    }
    PSD_TRY(rc);
    psd_socket_tune(fd, !path);
    *out = fd;
    return 0;
}

static int bind_path(const char *path, int *fd)
{
    struct stat old;
    int probe;
    if (lstat(path, &old) == 0 && S_ISSOCK(old.st_mode)) {
        int error = connect_path(path, &probe);
        if (error == ECONNREFUSED)
            unlink(path);
        else if (!error)
            close(probe);
    }
    *fd = socket(AF_UNIX, SOCKET_FLAGS, 0);
    int error = *fd < 0 ? errno : reach_path(*fd, path, true);
    /* Nobody can connect before listen(), so the mode is in place in time. */
    return error || chmod(path, SOCKET_MODE) == 0 ? error : errno;
}

static int bind_host(const struct addrinfo *host, int *fd, char port[NI_MAXSERV])
{
    struct sockaddr_storage name;
    socklen_t size = sizeof name;
    *fd = socket(host->ai_family, SOCKET_FLAGS, 0);
    if (*fd < 0 || setsockopt(*fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        bind(*fd, host->ai_addr, host->ai_addrlen) ||
        getsockname(*fd, (struct sockaddr *)&name, &size))
        return errno;
    return getnameinfo((struct sockaddr *)&name, size, NULL, 0, port, NI_MAXSERV, NI_NUMERICSERV)
               ? EINVAL
               : 0;
}

int psd_address_listen(const char *address, int *out, char **bound)
{
    int fd = -1;
    int error;
    char port[NI_MAXSERV] = "";
    const char *path = psd_address_path(address);
    if (path) {
        error = bind_path(path, &fd);
    } else {
        struct addrinfo *hosts;
        PSD_TRY(resolve(address, &hosts));
        error = bind_host(hosts, &fd, port);
        freeaddrinfo(hosts);
    }
    if (!error && listen(fd, SOMAXCONN))
        error = errno;
    int kept = (int)(path ? strlen(address) : (size_t)(strrchr(address, ':') + 1 - address));
    if (!error && asprintf(bound, "%.*s%s", kept, address, port) < 0)
        error = ENOMEM;
    if (error) {
        if (fd >= 0)
            close(fd);
        return psd_fail(PSD_ENETWORK, "cannot listen on %s: %s", address, strerror(error));
    }
    *out = fd;
    return 0;
}

static void set_option(int fd, int level, int name, int value)
{
    (void)setsockopt(fd, level, name, &value, sizeof value);
}

void psd_socket_tune(int fd, bool tcp)
{
    if (!tcp) {
        set_option(fd, SOL_SOCKET, SO_SNDBUF, 2 << 20);
        return;
    }
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    /* A peer that vanished gives up its connection after two minutes. */
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 60);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 10);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, 6);
}

void psd_socket_close(int fd)
{
    shutdown(fd, SHUT_RDWR);
    close(fd);
}
