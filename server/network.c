/* network.c: the event loops. The first also accepts, and deals connections out in turn.
 *
 * A connection is read only once its last reply has left, so a slow client holds one request and
 * one reply. A request that may block is served on a thread of its own; meanwhile the loop sends
 * WORKING frames, for as long as the server's long work moves on. */
#include <errno.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>
#include <uv.h>

#include "proto/address.h"
#include "server/request.h"

#define TICK_MS 100
#define TURNS 16           /* of one connection, before the others have theirs */
#define TLS_HANDSHAKE 0x16 /* a TLS client's first byte */

typedef struct loop loop;

typedef struct connection {
    uv_poll_t poll;
    loop *loop;
    LIST_ENTRY(connection) in_loop, in_network, in_mailbox;
    psd_link link;
    psd_session session;
    psd_key_name key;
    psd_frame frame;
    int events;
    uint64_t opened_ns, started_ns, progress_seen;
    bool unknown;  /* it may yet prove to speak TLS */
    bool working;  /* `worker` has the session and the frame */
    bool answered; /* the session has a reply to send */
    bool last;     /* close it once nothing is left to do */
    pthread_t worker;
    int outcome;
} connection;

struct loop {
    psd_network *network;
    uv_loop_t uv;
    uv_async_t wake;
    uv_timer_t tick;
    pthread_t thread;
    bool started;
    _Atomic uint64_t turned_ns;
    LIST_HEAD(, connection) connections;
    LIST_HEAD(, connection) mailbox; /* new, or back from a worker; under the network's lock */
};

typedef struct listener {
    uv_poll_t poll;
    psd_network *network;
    int fd;
    char *address;
} listener;

struct psd_network {
    psd_server *server;
    psd_buffer address, working_frame;
    listener *listeners;
    size_t listener_count, loop_count;
    pthread_mutex_t lock;
    LIST_HEAD(, connection) connections;
    uint64_t serial;
    size_t socket_count;
    bool closing; /* no connection is added, and loops end once they have none */
    loop loops[];
};

/* ---- A connection ---- */

static void free_connection(connection *c)
{
    psd_network *network = c->loop->network;
    pthread_mutex_lock(&network->lock);
    LIST_REMOVE(c, in_network);
    network->socket_count--;
    pthread_mutex_unlock(&network->lock);
    psd_session_end(&c->session);
    psd_link_close(&c->link);
    free(c);
}

static void on_closed(uv_handle_t *handle)
{
    free_connection(handle->data);
}

static void on_ready(uv_poll_t *poll, int status, int events);

static void watch(connection *c, int events)
{
    if (events != c->events)
        uv_poll_start(&c->poll, events, on_ready);
    c->events = events;
}

static void hang_up(connection *c)
{
    c->last = true;
    c->link.out[0].iov_len = c->link.out[1].iov_len = 0;
    watch(c, 0);
    if (c->working)
        return;
    LIST_REMOVE(c, in_loop);
    uv_close((uv_handle_t *)&c->poll, on_closed);
}

static void post(connection *c)
{
    loop *l = c->loop;
    pthread_mutex_lock(&l->network->lock);
    LIST_INSERT_HEAD(&l->mailbox, c, in_mailbox);
    uv_async_send(&l->wake);
    pthread_mutex_unlock(&l->network->lock);
}

static void *work(void *context)
{
    connection *c = context;
    c->outcome = psd_session_serve(&c->session, &c->frame, true);
    post(c);
    return NULL;
}

static void finish_request(connection *c, int outcome)
{
    psd_counters *counters = &c->session.server->counters;
    psd_histogram_add(c->frame.op == PSD_OP__EXCHANGE ? &counters->rows
                      : c->frame.op == PSD_OP__SCAN   ? &counters->scan
                                                      : &counters->control,
                      c->started_ns);
    counters->received_bytes += sizeof(psd_prefix) + c->link.in.size;
    counters->sent_bytes += c->session.head.size + c->session.payload.size;
    counters->refused_connections += !c->session.greeted;
    c->answered = outcome == 0;
    c->last |= outcome < 0 || !c->session.greeted;
}

static int serve(connection *c)
{
    psd_server *server = c->session.server;
    c->started_ns = psd_now_ns();
    if (c->link.tls && !c->session.greeted)
        c->session.role = psd_keyring_role(server->keys, &c->key);
    int rc = psd_session_serve(&c->session, &c->frame, false);
    if (rc != PSD_WOULD_BLOCK) {
        finish_request(c, rc);
        return 0;
    }
    c->progress_seen = server->progress_bytes;
    PSD_TRY(psd_thread_start("psd-request", work, c, &c->worker));
    c->working = true;
    return 0;
}

/* A client without TLS is let as far as its greeting, to be told what it lacks. */
static int receive(connection *c)
{
    uint8_t first;
    if (c->unknown) {
        ssize_t got = recv(c->link.fd, &first, 1, MSG_PEEK);
        if (got <= 0)
            return got < 0 && errno == EAGAIN ? 0 : PSD_ENETWORK;
        c->unknown = false;
        if (first == TLS_HANDSHAKE)
            PSD_TRY(psd_link_secure(&c->link, c->session.server->keys, &c->key));
    }
    return psd_link_receive(&c->link, psd_session_admit, &c->session, &c->frame);
}

static void refuse(connection *c, int code)
{
    psd_server *server = c->session.server;
    server->counters.refused_connections++;
    psd_log(server, PSD_LOG_DEBUG, "a connection was refused: %s", psd_last_error());
    c->answered = code != PSD_EDENIED && psd_session_refuse(&c->session, code) == 0;
    c->last = true;
}

static void advance(connection *c)
{
    for (int turn = 0; turn < TURNS;) {
        int rc = psd_link_flush(&c->link);
        if (rc < 0 || (rc && c->last && !c->answered)) {
            hang_up(c);
            return;
        }
        if (rc == 0 || c->working) {
            watch(c, rc ? 0 : UV_WRITABLE);
            return;
        }
        if (c->answered) {
            c->answered = false;
            psd_link_send(&c->link, &c->session.head, c->session.payload.data,
                          c->session.payload.size);
            continue;
        }
        rc = receive(c);
        if (rc == 0) {
            watch(c, UV_READABLE | (psd_link_wants_to_write(&c->link) ? UV_WRITABLE : 0));
            return;
        }
        if (rc > 0)
            rc = serve(c);
        if (rc == PSD_ENETWORK)
            c->last = true;
        else if (rc < 0)
            refuse(c, rc);
        turn++;
    }
    watch(c, UV_READABLE | UV_WRITABLE); /* it comes back at once, even for what TLS has buffered */
}

static void on_ready(uv_poll_t *poll, int status, int events)
{
    (void)events;
    if (status < 0)
        hang_up(poll->data);
    else
        advance(poll->data);
}

/* ---- A loop ---- */

static void adopt(connection *c)
{
    if (uv_poll_init(&c->loop->uv, &c->poll, c->link.fd)) {
        free_connection(c);
        return;
    }
    c->poll.data = c;
    LIST_INSERT_HEAD(&c->loop->connections, c, in_loop);
    advance(c);
}

static void close_handle(uv_handle_t *handle, void *context)
{
    (void)context;
    if (!uv_is_closing(handle))
        uv_close(handle, NULL);
}

static void on_wake(uv_async_t *wake)
{
    loop *l = wake->data;
    bool closing;
    for (;;) {
        pthread_mutex_lock(&l->network->lock);
        connection *c = LIST_FIRST(&l->mailbox);
        if (c)
            LIST_REMOVE(c, in_mailbox);
        closing = l->network->closing;
        pthread_mutex_unlock(&l->network->lock);
        if (!c)
            break;
        c->last |= closing;
        if (!c->working) {
            adopt(c);
            continue;
        }
        pthread_join(c->worker, NULL);
        c->working = false;
        finish_request(c, c->outcome);
        advance(c);
    }
    if (!closing)
        return;
    for (connection *c = LIST_FIRST(&l->connections), *next; c; c = next) {
        next = LIST_NEXT(c, in_loop);
        if (!c->working)
            hang_up(c);
    }
    if (LIST_EMPTY(&l->connections))
        uv_walk(&l->uv, close_handle, NULL);
}

static void on_incoming(uv_poll_t *poll, int status, int events);

static void check_on(connection *c)
{
    psd_server *server = c->session.server;
    if (c->working) {
        uint64_t progress = server->progress_bytes;
        if (progress == c->progress_seen || c->last || psd_link_wants_to_write(&c->link))
            return;
        c->progress_seen = progress;
        psd_link_send(&c->link, &c->loop->network->working_frame, NULL, 0);
        advance(c);
        return;
    }
    bool revoked = c->session.greeted && c->link.tls &&
                   psd_keyring_role(server->keys, &c->key) != c->session.role;
    if (revoked || (!c->session.greeted &&
                    (psd_now_ns() - c->opened_ns) / PSD_NS_PER_MS > server->handshake_ms)) {
        server->counters.refused_connections++;
        hang_up(c);
    }
}

static void on_tick(uv_timer_t *tick)
{
    loop *l = tick->data;
    psd_network *network = l->network;
    l->turned_ns = psd_now_ns();
    for (connection *c = LIST_FIRST(&l->connections), *next; c; c = next) {
        next = LIST_NEXT(c, in_loop);
        check_on(c);
    }
    for (size_t i = 0; l == network->loops && i < network->listener_count; i++)
        if (!uv_is_active((uv_handle_t *)&network->listeners[i].poll))
            uv_poll_start(&network->listeners[i].poll, UV_READABLE, on_incoming);
}

static void *run(void *context)
{
    loop *l = context;
    uv_run(&l->uv, UV_RUN_DEFAULT);
    return NULL;
}

/* ---- Accepting ---- */

/* Besides max_connections, as many again may be in their handshakes. */
static bool admit(psd_network *network, connection *c)
{
    pthread_mutex_lock(&network->lock);
    bool room = !network->closing &&
                network->socket_count < 2 * (size_t)network->server->max_connections + TURNS;
    if (room) {
        c->session.connection = ++network->serial;
        c->loop = &network->loops[network->serial % network->loop_count];
        network->socket_count++;
        LIST_INSERT_HEAD(&network->connections, c, in_network);
        LIST_INSERT_HEAD(&c->loop->mailbox, c, in_mailbox);
        uv_async_send(&c->loop->wake);
    }
    pthread_mutex_unlock(&network->lock);
    return room;
}

static void on_incoming(uv_poll_t *poll, int status, int events)
{
    (void)status;
    (void)events;
    const listener *from = poll->data;
    psd_server *server = from->network->server;
    int fd = accept4(from->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0) {
        if (errno != EAGAIN)
            uv_poll_stop(poll); /* until the next tick, as descriptors may have run out */
        return;
    }
    bool tcp = !psd_address_path(from->address);
    bool guarded = tcp && !server->options.insecure;
    psd_socket_tune(fd, tcp);
    connection *c = malloc(sizeof *c);
    if (c)
        *c = (connection){.link.fd = fd,
                          .session = {server, .role = guarded ? PSD_ROLE_NONE : PSD_ROLE_ADMIN},
                          .unknown = guarded,
                          .opened_ns = psd_now_ns()};
    if (c && admit(from->network, c)) {
        server->counters.accepted_connections++;
        return;
    }
    server->counters.refused_connections++;
    psd_socket_close(fd);
    free(c);
}

/* ---- The network ---- */

static int check_uv(int status)
{
    return status ? psd_fail(PSD_ENOMEM, "cannot start an event loop: %s", uv_strerror(status)) : 0;
}

static int open_loop(psd_network *network)
{
    loop *l = &network->loops[network->loop_count];
    PSD_TRY(check_uv(uv_loop_init(&l->uv)));
    network->loop_count++;
    l->network = network;
    l->turned_ns = psd_now_ns();
    l->wake.data = l->tick.data = l;
    PSD_TRY(check_uv(uv_async_init(&l->uv, &l->wake, on_wake)));
    uv_timer_init(&l->uv, &l->tick);
    return check_uv(uv_timer_start(&l->tick, on_tick, 0, TICK_MS));
}

static int open_listeners(psd_network *network, const psd_words *addresses)
{
    network->listeners = calloc(addresses->count, sizeof(listener));
    if (!network->listeners)
        return psd_no_memory();
    for (size_t i = 0; i < addresses->count; i++) {
        listener *l = &network->listeners[i];
        PSD_TRY(psd_address_listen(addresses->items[i], &l->fd, &l->address));
        network->listener_count++;
        l->network = network;
        l->poll.data = l;
        PSD_TRY(check_uv(uv_poll_init(&network->loops[0].uv, &l->poll, l->fd)));
        PSD_TRY(psd_buffer_append(&network->address, l->address, strlen(l->address)));
        PSD_TRY(psd_buffer_append(&network->address, i + 1 < addresses->count ? "," : "", 1));
    }
    return 0;
}

int psd_network_open(psd_server *server, const char *listen, bool is_list)
{
    uint32_t threads = server->options.threads;
    psd_network *network = server->network = calloc(1, sizeof *network + threads * sizeof(loop));
    if (!network)
        return psd_no_memory();
    network->server = server;
    pthread_mutex_init(&network->lock, NULL);
    PSD_TRY(psd_frame_begin(&network->working_frame, PSD_OP__WORKING, NULL, 0));
    while (network->loop_count < threads)
        PSD_TRY(open_loop(network));
    psd_words addresses = {1, (char **)&listen};
    if (is_list)
        PSD_TRY(psd_words_split(listen, &addresses));
    int rc = open_listeners(network, &addresses);
    if (is_list)
        free(addresses.items);
    /* The first goes last, so that it deals connections only to loops that run. */
    for (loop *l = network->loops + threads; rc == 0 && l-- > network->loops;)
        l->started = (rc = psd_thread_start("psd-loop", run, l, &l->thread)) == 0;
    return rc;
}

void psd_network_stop(psd_network *network)
{
    if (!network)
        return;
    loop *end = network->loops + network->loop_count;
    pthread_mutex_lock(&network->lock);
    network->closing = true;
    for (loop *l = network->loops; l < end; l++)
        if (l->started)
            uv_async_send(&l->wake);
    pthread_mutex_unlock(&network->lock);
    for (loop *l = network->loops; l < end; l++)
        if (l->started)
            pthread_join(l->thread, NULL);
}

void psd_network_close(psd_network *network)
{
    if (!network)
        return;
    for (loop *l = network->loops; l < network->loops + network->loop_count; l++) {
        uv_walk(&l->uv, close_handle, NULL);
        uv_run(&l->uv, UV_RUN_DEFAULT);
        uv_loop_close(&l->uv);
    }
    for (size_t i = 0; i < network->listener_count; i++) {
        const listener *l = &network->listeners[i];
        if (psd_address_path(l->address))
            unlink(psd_address_path(l->address));
        psd_socket_close(l->fd);
        free(l->address);
    }
    psd_buffer_free(&network->address);
    psd_buffer_free(&network->working_frame);
    pthread_mutex_destroy(&network->lock);
    free(network->listeners);
    free(network);
}

bool psd_network_is_open(psd_network *network, uint64_t serial)
{
    pthread_mutex_lock(&network->lock);
    const connection *c = LIST_FIRST(&network->connections);
    while (c && c->session.connection != serial)
        c = LIST_NEXT(c, in_network);
    pthread_mutex_unlock(&network->lock);
    return c != NULL;
}

const char *psd_server_address(const psd_server *server)
{
    return (const char *)server->network->address.data;
}

bool psd_server_alive(const psd_server *server, uint32_t within_ms)
{
    for (size_t i = 0; i < server->network->loop_count; i++) {
        uint64_t turned = server->network->loops[i].turned_ns;
        if ((psd_now_ns() - turned) / PSD_NS_PER_MS > within_ms)
            return false;
    }
    return true;
}
