/* cluster.h: a client's servers, and its connections to them.
 *
 * A channel belongs to one thread at a time. It connects when first used. If the connection breaks
 * it connects again and repeats what was unanswered, until the deadline: every request is safe to
 * repeat. A server that has lost rows in the meantime is noticed by its boot ids. */
#ifndef PSD_CLIENT_CLUSTER_H
#define PSD_CLIENT_CLUSTER_H

#include <stdatomic.h>

#include "core/system.h"
#include "proto/address.h"
#include "proto/clock.h"
#include "proto/link.h"
#include "server/server.h"

#define PSD_SLICE_MS 50 /* of a wait, between looks at what could end it */

typedef struct psd_cluster psd_cluster;

typedef struct psd_peer {
    const char *address;
    uint64_t id, first_boot; /* zero until it has answered */
    _Atomic uint64_t boot;   /* the latest */
    uint32_t first, end;
    bool formed;
} psd_peer;

typedef struct psd_channel {
    psd_cluster *cluster;
    psd_peer *peer;
    psd_link link;
    psd_buffer head, body; /* of the request being sent; the body is its builder's to use */
    PsdReply *reply;       /* with `frame`, the last reply */
    psd_frame frame;
    size_t sent; /* requests of this errand that have been queued on this connection */
    bool bound;
    uint64_t stream;           /* for one that writes */
    uint64_t sequence;         /* of its last acknowledged write */
    bool unsure;               /* later ones may have been applied too */
    bool hasty;                /* it gives up soon, because its caller has failed already */
    bool parting;              /* and it does not wait for a server that is down */
    const atomic_bool *cancel; /* for a background thread's, in place of `interrupted` */
} psd_channel;

struct psd_cluster {
    psd_words addresses;
    size_t count;
    psd_peer *peers;
    psd_channel *control; /* one for each server, in the order of their partitions */
    psd_keyring *keys;
    uint32_t timeout_ms;
    bool (*interrupted)(void *);
    void *interrupted_context;

    char job[PSD_MAX_NAME + 1];
    uint64_t client;
    uint64_t clock, head, head_step; /* the highest that any server knew of at the start */

    /* What channels bind to. They change only while no channel is in use. */
    uint64_t epoch;
    PsdCommit *view; /* a reader's checkpoint */
    bool writer, live;
    _Atomic uint64_t durable_step;

    char *local_dir;
    pthread_mutex_t local_lock;
    psd_server *local; /* if this client runs it */
};

/* Connects to nothing yet. psd_cluster_close follows, even after a failure. */
int psd_cluster_init(psd_cluster *cluster, const psd_options *options);

/* Greets the servers, and puts them in order. Servers that belong to no cluster take the list's. */
int psd_cluster_assemble(psd_cluster *cluster);

/* Makes the servers remember that order. Whoever changes anything does so first. */
int psd_cluster_form(psd_cluster *cluster);

/* A local server gets `grace_ms` for its other clients to leave; those that stay take it over. */
int psd_cluster_close(psd_cluster *cluster, uint32_t grace_ms);

/* For a `local:` address that does not answer: starts the server, unless another process has. */
int psd_cluster_start_local(psd_cluster *cluster);

/* `each` channels to every server, for the caller's own use. */
int psd_channels_open(psd_cluster *cluster, size_t each, bool writing, const atomic_bool *cancel,
                      psd_channel **channels);
void psd_channels_close(psd_channel *channels, size_t count);

/* Makes the channels forget an epoch. */
void psd_channels_reset(psd_channel *channels, size_t count);

/* ---- Requests ---- */

/* A run of pipelined requests. `build` ends in psd_channel_send, and may be called again for the
 * same `index`; `done` is the number that have been taken. */
typedef struct psd_errand {
    PsdOp op;
    size_t count, done;
    int (*build)(struct psd_errand *errand, psd_channel *channel, size_t index);
    int (*take)(struct psd_errand *errand, psd_channel *channel); /* may be NULL */
} psd_errand;

int psd_channel_send(psd_channel *channel, PsdOp op, const PsdRequest *request, const void *payload,
                     size_t bytes);
int psd_channel_run(psd_channel *channel, psd_errand *errand);

/* One request, whose job, client, epoch, clock and partitions are filled in. The reply stays in the
 * channel until its next request, after a refusal too. `payload` may be NULL. */
int psd_call(psd_channel *channel, PsdOp op, const PsdRequest *request, const psd_buffer *payload);

/* Sends a request ahead, if that takes no waiting. The same psd_call must follow. */
void psd_call_ahead(psd_channel *channel, PsdOp op, const PsdRequest *request);

/* The same request to all servers at once, over one channel each. */
int psd_call_all(psd_channel *channels, PsdOp op, const PsdRequest *request);

/* To the holder of partition 0, waiting out a lease whose holder has stopped renewing it. */
int psd_call_when_free(psd_cluster *cluster, PsdOp op, const PsdRequest *request);

/* Takes the last reply away from the channel. */
PsdReply *psd_take_reply(psd_channel *channel);

/* PSD_EINTERRUPTED if the caller asks for that. */
int psd_check_interrupt(const psd_cluster *cluster);
uint64_t psd_deadline_ns(const psd_cluster *cluster);

#endif
