#include "tests/server/relay.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "support/random.h"

struct relay {
    struct sockaddr_un server;
    int listener;
    size_t most_bytes;
    pthread_t thread;
    atomic_uint cuts, connections;
};

typedef struct direction {
    relay *relay;
    int from, to;
    size_t left;
} direction;

static void *forward(void *context)
{
    direction *d = context;
    char bytes[1 << 14];
    while (d->left) {
        ssize_t count = read(d->from, bytes, d->left < sizeof bytes ? d->left : sizeof bytes);
        if (count <= 0 || send(d->to, bytes, (size_t)count, MSG_NOSIGNAL) != count)
            break;
        d->left -= (size_t)count;
    }
    d->relay->cuts += !d->left;
    shutdown(d->from, SHUT_RDWR);
    shutdown(d->to, SHUT_RDWR);
    return NULL;
}

static void *serve(void *context)
{
    direction *both = context;
    relay *r = both->relay;
    pthread_t back;
    if (connect(both->to, (struct sockaddr *)&r->server, sizeof r->server) == 0 &&
        pthread_create(&back, NULL, forward, both + 1) == 0) {
        forward(both);
        pthread_join(back, NULL);
    }
    close(both->from);
    close(both->to);
    free(both);
    r->connections--;
    return NULL;
}

static void *listen_to_clients(void *context)
{
    relay *r = context;
    uint64_t seed = 1;
    for (int client; (client = accept(r->listener, NULL, NULL)) >= 0;) {
        int server = socket(AF_UNIX, SOCK_STREAM, 0);
        direction *both = malloc(2 * sizeof *both);
        both[0] = (direction){r, client, server, support_between(&seed, 1, r->most_bytes)};
        both[1] = (direction){r, server, client, support_between(&seed, 1, r->most_bytes)};
        pthread_t thread;
        r->connections++;
        if (pthread_create(&thread, NULL, serve, both))
            abort();
        pthread_detach(thread);
    }
    return NULL;
}

relay *relay_open(const node *server, size_t most_bytes, support_path address)
{
    relay *r = calloc(1, sizeof *r);
    struct sockaddr_un own = {.sun_family = AF_UNIX};
    support_format(address, "%s.relay", server->address);
    assert_true(strlen(address) < sizeof own.sun_path);
    r->server = own;
    stpcpy(own.sun_path, address + strlen("unix:"));
    stpcpy(r->server.sun_path, server->address + strlen("unix:"));
    r->most_bytes = most_bytes;
    r->listener = socket(AF_UNIX, SOCK_STREAM, 0);
    unlink(own.sun_path);
    assert_int_equal(bind(r->listener, (struct sockaddr *)&own, sizeof own), 0);
    assert_int_equal(listen(r->listener, 64), 0);
    assert_int_equal(pthread_create(&r->thread, NULL, listen_to_clients, r), 0);
    return r;
}

unsigned relay_close(relay *r)
{
    shutdown(r->listener, SHUT_RDWR);
    pthread_join(r->thread, NULL);
    close(r->listener);
    assert_soon(!r->connections);
    unsigned cuts = r->cuts;
    free(r);
    return cuts;
}
