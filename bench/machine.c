#include "bench/machine.h"

#include <errno.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

enum { TRIES = 4, CONNECTIONS = 4 };

static const size_t copy_bytes = 256 * MIB; /* beyond the processors' caches */
static const size_t link_bytes = 32 * MIB;
static const size_t piece_bytes = MIB;

static void copy_piece(void *memory, size_t piece)
{
    uint8_t *from = (uint8_t *)memory + piece * piece_bytes;
    memcpy(from + copy_bytes, from, piece_bytes);
}

double device_memory_rate(psd_client *client)
{
    static double rate;
    if (rate > 0)
        return rate;
    support_stream stream = support_stream_default(psd_device(client));
    uint8_t *memory = device_copy_of(client, NULL, 2 * copy_bytes);
    support_stream_fill(stream, memory, 1, copy_bytes);
    size_t repeats = stream.cuda ? 8 : 1;
    for (int try = 0; try < TRIES; try++) {
        double start = support_seconds();
        for (size_t i = 0; stream.cuda && i < repeats; i++)
            support_stream_copy(stream, memory + copy_bytes, memory, copy_bytes);
        if (!stream.cuda)
            parallel_for(copy_bytes / piece_bytes, copy_piece, memory);
        support_stream_wait(stream);
        rate = fmax(rate, (double)(2 * repeats * copy_bytes) / (support_seconds() - start));
    }
    psd_device_free(client, memory);
    return rate;
}

double device_link_rate(psd_client *client)
{
    static double rate;
    if (!strcmp(psd_device(client), "cpu"))
        return device_memory_rate(client) / 4;
    if (rate > 0)
        return rate;
    support_stream up = support_stream_open(psd_device(client));
    support_stream down = support_stream_open(psd_device(client));
    uint8_t *host = support_pinned_alloc(2 * link_bytes);
    uint8_t *device = device_copy_of(client, NULL, 2 * link_bytes);
    for (int try = 0; try < TRIES; try++) {
        double start = support_seconds();
        support_stream_copy(up, device, host, link_bytes);
        support_stream_copy(down, host + link_bytes, device + link_bytes, link_bytes);
        support_stream_wait(up);
        support_stream_wait(down);
        rate = fmax(rate, (double)link_bytes / (support_seconds() - start));
    }
    psd_device_free(client, device);
    support_pinned_free(host);
    support_stream_close(up);
    support_stream_close(down);
    return rate;
}

typedef struct socket_end {
    int socket;
    bool sends;
    pthread_t thread;
} socket_end;

static const size_t connection_bytes = 128 * MIB;

static void *move_bytes(void *context)
{
    const socket_end *end = context;
    void *buffer = allocate(piece_bytes, 1);
    for (size_t left = connection_bytes; left;) {
        size_t bytes = smaller(left, piece_bytes);
        ssize_t moved = end->sends ? send(end->socket, buffer, bytes, MSG_NOSIGNAL)
                                   : recv(end->socket, buffer, bytes, 0);
        if (moved <= 0)
            die("cannot measure loopback TCP: %s", strerror(errno));
        left -= (size_t)moved;
    }
    free(buffer);
    return NULL;
}

double loopback_rate(void)
{
    static double rate;
    if (rate > 0)
        return rate;
    struct sockaddr_in internet = {.sin_family = AF_INET,
                                   .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *address = (struct sockaddr *)&internet;
    socklen_t bytes = sizeof internet;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, address, bytes) || listen(listener, CONNECTIONS) ||
        getsockname(listener, address, &bytes))
        die("cannot listen on loopback TCP: %s", strerror(errno));
    socket_end ends[2 * CONNECTIONS];
    for (size_t i = 0; i < COUNT_OF(ends); i += 2) {
        ends[i] = (socket_end){.socket = socket(AF_INET, SOCK_STREAM, 0), .sends = true};
        if (connect(ends[i].socket, address, bytes))
            die("cannot connect on loopback TCP: %s", strerror(errno));
        ends[i + 1] = (socket_end){.socket = accept(listener, NULL, NULL)};
    }
    double start = support_seconds();
    for (size_t i = 0; i < COUNT_OF(ends); i++)
        if (pthread_create(&ends[i].thread, NULL, move_bytes, &ends[i]))
            die("cannot start a thread");
    for (size_t i = 0; i < COUNT_OF(ends); i++)
        pthread_join(ends[i].thread, NULL);
    rate = (double)(CONNECTIONS * connection_bytes) / (support_seconds() - start);
    for (size_t i = 0; i < COUNT_OF(ends); i++)
        close(ends[i].socket);
    close(listener);
    return rate;
}
