/* state.h: what the files of cache/ share.
 *
 * Three things guard it, taken in this order:
 *   `calls`  makes the caller's calls take turns, all but prefetch.
 *   The baton (`busy`) belongs to whoever moves rows: the look-ahead thread, or a caller that
 *            cannot wait for it. It covers the levels, budgets, workspaces, shuttles and stats.
 *   `lock`   covers the lists of tickets and their flags, and is never held across a wait.
 *
 * (1) A key has a row in at most one level, and that row is the newest.
 * (2) The rows of a placed ticket stay where they are, until its last kernel is done.
 * (3) Being placed is only a saving. Any ticket can lose it, and is placed again when needed.
 * (4) A failure leaves every row in a level or in the store. If one could not, the cache is
 *     broken, and refuses every later call. */
#ifndef PSD_CACHE_STATE_H
#define PSD_CACHE_STATE_H

#include <sys/queue.h>

#include "cache/cache.h"
#include "cache/region.h"
#include "core/error.h"
#include "core/signal.h"

/* Not now: too much is pinned, or the room would have to be taken. It never leaves cache/. */
#define PSD_ECROWDED (-100)

#define PSD_SHUTTLES 3
#define PSD_RELAY_PARTS 4
#define PSD_WHOLE_SHARE 8

enum { PSD_DEVICE, PSD_HOST, PSD_LEVELS };

/* How far a request for room may go. */
typedef enum psd_effort {
    PSD_SPARE,  /* what is free */
    PSD_FAIR,   /* also what other tables hold beyond their share */
    PSD_NEEDED, /* also what other tickets and tables need: the caller is waiting */
} psd_effort;

/* A tier, with its memory and its policy. */
typedef struct psd_level {
    psd_cache_table *table;
    int which;
    psd_tier tier;
    psd_region region;    /* the rows */
    psd_region directory; /* the index, then the entries */
    uint32_t rows;
    uint32_t indexed;     /* the capacity that the index was built for */
    uint32_t most_rows;   /* the user's cap */
    uint32_t most_needed; /* by one batch so far */
    uint32_t cursor;      /* where the next search for victims starts */
    uint64_t clock;
    uint64_t grown_at, searches; /* when it last took an unused place, and since then */
    float evictions_per_tick;
    bool has_filled;
} psd_level;

typedef struct psd_budget {
    uint64_t limit;
    uint64_t usable; /* less, after the memory has turned out not to be there */
    uint64_t rows_bytes, scratch_bytes;
} psd_budget;

typedef struct psd_workspace {
    TAILQ_ENTRY(psd_workspace) among_idle;
    psd_plan plan;
    void *memory;
    size_t bytes;
    psd_planner *planner;
    uint64_t idle_since; /* in uses of any workspace */
} psd_workspace;

/* Pinned host memory that carries rows and their lists between the levels. */
typedef struct psd_shuttle {
    psd_region region;
    psd_event *started, *finished;
    psd_cache_table *timed_for; /* whose stats have yet to get this trip's time */
    bool took_in, took_out;

    psd_roster device; /* the keys, and their places there */
    uint8_t *uses;     /* their counts */
    psd_entry *evicted;
    psd_move *moves;
    uint32_t relayed;      /* the first moves, which go by the relay */
    psd_roster fetched;    /* keys that no level has, and their rows of the stage */
    uint32_t *fetched_for; /* their positions in `device` */
    bool *found;
    psd_roster absent;  /* keys that the store lacks too, and their places on the device */
    psd_roster written; /* rows for the store */
    uint32_t *homeless; /* positions whose victims need a host place */
    uint32_t homeless_count;
    uint32_t *host_places;
    psd_entry *host_evicted;
    uint8_t *stage; /* a row for each position in `device` */

    /* What the pool's threads see of the table: */
    psd_tier host;
    float device_fade;
} psd_shuttle;

/* Pinned host memory in which the CPU trades rows. They come and go in parts. */
typedef struct psd_relay {
    psd_region region;
    psd_event *arrived[PSD_RELAY_PARTS];
    uint32_t fixed_share;
} psd_relay;

/* A caller's batch, checked and restated in host memory. */
typedef struct psd_outline {
    psd_plan_shape shape;
    psd_plan_head *head;
    psd_port *ports;    /* in the same block */
    uint32_t slot_room; /* in those two */
} psd_outline;

typedef struct psd_cache_ticket {
    TAILQ_ENTRY(psd_cache_ticket) in_cache, in_table, among_ended; /* a spare one uses the first */
    psd_ticket id;
    psd_cache_table *table;
    bool merged; /* from others, for one push */
    psd_outline batch;
    psd_event *input;   /* the keys are written */
    psd_event *indexed; /* its last plan or probe is done */
    psd_event *ready;   /* its rows have arrived */
    psd_event *used;    /* its last pull or push is done */

    /* The baton's: */
    uint64_t stamp;     /* that its rows have at least */
    bool counted;       /* in the stats */
    uint32_t uncounted; /* of its first misses, those that are not yet */

    /* The lock's: */
    psd_workspace *workspace; /* set once it is planned */
    bool placed;
    bool keys_gone; /* so it cannot be planned again, and keeps its workspace */
    bool closing, ended;
    psd_error error; /* that the look-ahead met */

    bool awaited; /* since it was placed, the active caller has followed `ready` */
} psd_cache_ticket;

typedef TAILQ_HEAD(psd_ticket_list, psd_cache_ticket) psd_ticket_list;

struct psd_cache_table {
    struct psd_cache_table *next;
    psd_cache *cache;
    psd_table_spec spec;
    psd_store store;
    psd_level levels[PSD_LEVELS];
    uint64_t *skipped; /* pinned */
    psd_stats stats;
    uint32_t relay_share; /* of its trips, out of PSD_WHOLE_SHARE */

    /* The caller's: */
    psd_event *last_use;  /* pulls and pushes follow one another, whatever their streams */
    uint64_t last_stream; /* the id of its stream */
    uint64_t wait_ns;

    /* The lock's: */
    psd_ticket_list tickets;
    psd_ticket horizon;  /* the look-ahead leaves tickets up to this one alone */
    uint64_t stalled_at; /* and all of them, while this is the cache's `progress` */
};

/* Pinned memory for what phases report. */
typedef struct psd_results {
    psd_plan_report report;
    uint32_t count;
} psd_results;

struct psd_cache {
    psd_backend *backend, *host; /* the second is a CPU backend */
    psd_pool *pool;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t calls;
    psd_event *call_event;
    struct psd_merger *merger; /* room to join the tickets of one push */
    LIST_HEAD(, psd_router) routers;

    psd_cache_table *tables;
    psd_budget budgets[PSD_LEVELS];
    TAILQ_HEAD(psd_workspace_list, psd_workspace) idle; /* most recently used first */
    uint64_t workspace_uses;
    psd_shuttle shuttles[PSD_SHUTTLES];
    uint32_t next_shuttle;
    psd_shuttle *putting; /* its victims may still be entering the host index */
    psd_loop *put;
    psd_relay relay;
    psd_results *results;
    psd_event *sync_event;

    pthread_mutex_t lock;
    psd_signal news;
    psd_ticket_list tickets; /* oldest first, with ended ones whose kernels may still run */
    psd_ticket_list ended, spare;
    psd_cache_ticket *ahead; /* the look-ahead is done with those before this one; NULL: all */
    psd_ticket last_id;
    uint32_t open_tickets;
    uint64_t progress; /* counts what may have made room */
    bool busy, baton_wanted, closing;
    psd_cache_ticket *wanted; /* the caller waits for this one to be placed */
    psd_cache_ticket *active; /* the caller is queueing a kernel for this one */
    psd_cache_ticket *placing, *planning;
    psd_error broken;
};

/* turns.c */
int psd_call_begin(psd_cache *cache, psd_stream stream);
int psd_call_end(psd_cache *cache, int rc);
int psd_baton_call_begin(psd_cache *cache); /* a call that holds the baton throughout */
int psd_baton_call_end(psd_cache *cache, int rc);
void psd_baton_take(psd_cache *cache);
void psd_baton_give(psd_cache *cache);
void psd_lock(psd_cache *cache);
void psd_unlock(psd_cache *cache);
void psd_unlock_and_tell(psd_cache *cache);
void psd_await_news_locked(psd_cache *cache);
int psd_break(psd_cache *cache, int rc); /* if rc is a failure */
/* `meanwhile` may be NULL. */
int psd_await(psd_cache *cache, psd_event *event, void (*meanwhile)(psd_cache *));
int psd_await_stream(psd_cache *cache, psd_event *event, psd_stream stream);
int psd_await_index(psd_cache *cache);
int psd_await_swaps(psd_cache *cache);

/* batch.c */
int psd_check_array(psd_backend *backend, const char *name, const void *array, size_t align);
int psd_batch_describe(psd_backend *backend, const psd_table_spec *spec, const psd_batch *batch,
                       psd_outline *outline);
/* Fills in its ports. */
int psd_batch_ports(psd_backend *backend, const psd_table_spec *spec, const psd_matrix *matrices,
                    const int32_t *slot_ids, const psd_outline *outline);
int psd_batch_fault(const psd_plan_head *head);

/* router.c */
void psd_routers_close(psd_cache *cache);

/* ticket.c. Those that return 1 or 0 say whether they found anything to do. */
int psd_ticket_open(psd_cache_table *table, const psd_batch *batch, psd_stream stream, bool merged,
                    psd_cache_ticket **ticket);
int psd_ticket_find(psd_cache_table *table, psd_ticket id, psd_cache_ticket **ticket);
void psd_ticket_end_locked(psd_cache_ticket *ticket);
int psd_ticket_release(psd_cache_ticket *ticket);
void psd_tickets_retire(psd_cache *cache);
int psd_tickets_await_ended(psd_cache *cache);
int psd_tickets_revoke(psd_cache_table *table);
int psd_tickets_yield_workspace(psd_cache *cache);
uint32_t psd_tickets_pinned_age(psd_cache_table *table);
bool psd_ticket_has_time(psd_cache_ticket *ticket, psd_effort effort);
int psd_tickets_close(psd_cache_table *table);
void psd_tickets_free_spare(psd_cache *cache);

/* pipeline.c */
void *psd_look_ahead(void *context);
int psd_ticket_hold(psd_cache_ticket *ticket); /* leaves it placed and active */

/* workspace.c. The first four know nothing of the budget, and need no baton. */
size_t psd_workspace_bytes(psd_cache *cache, psd_plan_shape shape);
int psd_workspace_init(psd_cache *cache, size_t bytes, psd_workspace *workspace);
void psd_workspace_shape(psd_cache *cache, psd_workspace *workspace, psd_plan_shape shape);
void psd_workspace_fini(psd_cache *cache, psd_workspace *workspace);
int psd_workspace_get(psd_cache_ticket *ticket, psd_effort effort, psd_workspace **workspace);
void psd_workspace_put(psd_cache *cache, psd_workspace *workspace);
bool psd_workspace_drop_idle(psd_cache *cache);

/* budget.c */
uint64_t psd_budget_room(const psd_budget *budget);
void psd_budget_refused(psd_budget *budget, uint64_t bytes);
int psd_budget_too_small(psd_cache_table *table, int which, uint32_t rows, uint64_t scratch_bytes);
int psd_budget_trim(psd_cache *cache, int which, const psd_level *taker, uint64_t bytes,
                    psd_effort effort);
int psd_budget_grow(psd_level *level, uint64_t wanted, uint32_t needed, psd_effort effort);

/* growth.c */
void psd_level_init(psd_level *level, psd_cache_table *table, int which);
void psd_level_fini(psd_level *level);
/* What its budget counts, once it has grown to this capacity; and the inverse. */
uint64_t psd_level_bytes(const psd_level *level, uint32_t capacity);
uint32_t psd_level_rows_in(const psd_level *level, uint64_t bytes);
/* A capacity to shrink to, so that it takes at most `bytes`. */
uint32_t psd_level_rows_cut_to(const psd_level *level, uint64_t bytes);
int psd_level_resize(psd_level *level, uint32_t capacity); /* drops the rows beyond it */
int psd_level_extend(psd_level *level, uint32_t capacity); /* lets the index lag */
int psd_level_tend(psd_level *level, uint32_t searches);   /* lets it catch up, once at rest */
uint32_t psd_level_step(const psd_level *level);           /* the least that it grows by */
/* Gives so many places their rows. If the system refuses, it keeps only the places that have. */
int psd_level_map(psd_level *level, uint32_t places);

/* level.c */
int psd_level_await(psd_level *level);
void psd_level_tick(psd_level *level);
int psd_level_choose(psd_level *level, psd_choice choice, uint32_t *evictions);

/* shuttle.c */
psd_region psd_staging_region(psd_cache *cache); /* empty, for a shuttle or the relay */
int psd_shuttles_open(psd_cache *cache);
void psd_shuttles_close(psd_cache *cache);
/* Its `device` count is a share of `rows`, and at most `most`. */
int psd_shuttle_take(psd_cache_table *table, size_t rows, uint32_t most, psd_shuttle **shuttle);
void psd_shuttles_account(psd_cache *cache);
bool psd_shuttles_are_idle(psd_cache *cache);

/* relay.c */
int psd_relay_open(psd_cache *cache, uint32_t fixed_share);
void psd_relay_close(psd_cache *cache);
int psd_relay_start(psd_cache_table *table, psd_shuttle *shuttle);
int psd_relay_finish(psd_cache_table *table, const psd_shuttle *shuttle);
void psd_relay_adapt(psd_cache_table *table, bool had_time);

/* swap.c */
int psd_swap_in(psd_cache_ticket *ticket, psd_effort effort);

/* host.c */
void psd_host_take(psd_cache_table *table, psd_shuttle *shuttle);
int psd_host_fetch(psd_cache_table *table, psd_shuttle *shuttle);
void psd_host_put(psd_cache_table *table, psd_shuttle *shuttle);
void psd_host_settle(psd_cache *cache);

/* flush.c */
int psd_store_transfer(psd_cache_table *table, const psd_roster *writes, uint8_t *written_rows,
                       const psd_roster *fetches, uint8_t *fetched_rows, bool *found);
int psd_table_settle(psd_cache_table *table);
int psd_level_shrink(psd_level *level, uint32_t capacity); /* saves the rows beyond it */

#define PSD_COUNT_ROWS(table, swap, count)                                                         \
    ((table)->stats.swap##_rows += (count),                                                        \
     (table)->stats.swap##_bytes +=                                                                \
     (uint64_t)(count)*psd_row_bytes((table)->levels[PSD_DEVICE].tier.layout))

#endif
