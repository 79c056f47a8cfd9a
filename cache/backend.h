/* backend.h: the phases that a device carries out for the cache.
 *
 * Phases are queued, each on the stream that its comment names, and an event tells when they are
 * done. The CPU backend does them at once instead. Arrays that are not part of a tier or a plan
 * are in pinned host memory. Calls return zero or a negative PSD_E* code. */
#ifndef PSD_CACHE_BACKEND_H
#define PSD_CACHE_BACKEND_H

#include "cache/plan.h"
#include "cache/tier.h"
#include "core/optimizer.h"

typedef struct psd_backend psd_backend;
typedef struct psd_event psd_event;
typedef struct psd_planner psd_planner; /* what a backend keeps beside one plan's memory */

typedef enum psd_memory { PSD_MEMORY_DEVICE, PSD_MEMORY_PINNED } psd_memory;

#define PSD_STAGED PSD_TIER_MAX_ROWS
#define PSD_MOVE_BITS 18
#define PSD_MOST_MOVES (1U << PSD_MOVE_BITS) /* in an exchange */

/* The device row at `place` goes out to a host place, and another comes in: from a host place, or
 * from row i of the stage if `in` is PSD_STAGED + i. Either may be PSD_NO_PLACE. */
typedef struct psd_move {
    uint32_t place, in, out;
} psd_move;

typedef struct psd_exchange {
    const psd_move *moves;
    uint32_t count, host_places;
    uint8_t *host_rows, *stage;
} psd_exchange;

/* Rows of a tier, by position in a list. PSD_NO_PLACE leaves a position out. */
typedef struct psd_roster {
    uint32_t count;
    uint64_t *keys;
    uint32_t *places;
} psd_roster;

/* A pull's or a push's view of its batch. */
typedef struct psd_pass {
    const psd_plan *plan;
    const psd_plan_head *head; /* in host memory, with the report */
    const psd_port *ports;     /* in host memory */
    const psd_tier *tier;      /* only its rows, layout and stride */
    psd_stream stream;
} psd_pass;

/* Where a plan's distinct keys go, each rank's together. The arrays are in device memory. */
typedef struct psd_deal {
    uint32_t ranks;
    uint64_t *keys;
    int64_t *counts; /* by rank; all -1 if the batch has a fault */
    psd_plan_report *report;
} psd_deal;

typedef struct psd_backend_ops {
    void (*close)(psd_backend *);

    /* Bracket a thread's use of the backend. Entering fails if `stream` cannot take work. */
    int (*enter)(psd_backend *, psd_stream stream);
    void (*leave)(psd_backend *);

    /* Memory. Blocks are aligned to 128 bytes. */
    int (*alloc)(psd_backend *, psd_memory, size_t bytes, void **memory);
    void (*free)(psd_backend *, psd_memory, void *memory);
    int (*copy)(psd_backend *, void *to, const void *from, size_t bytes, psd_stream);
    int (*clear)(psd_backend *, void *memory, size_t bytes, psd_stream);
    bool (*reaches)(psd_backend *, const void *memory);
    int (*reserve)(psd_backend *, size_t bytes, void **addresses);
    void (*unreserve)(psd_backend *, void *addresses, size_t bytes);
    int (*map)(psd_backend *, void *address, size_t bytes);
    void (*unmap)(psd_backend *, void *address, size_t bytes);
    int (*pin)(psd_backend *, void *host_address, size_t bytes);
    void (*unpin)(psd_backend *, void *host_address);

    /* Events. One that was never recorded is done. */
    int (*event_open)(psd_backend *, bool timed, psd_event **);
    void (*event_close)(psd_backend *, psd_event *);
    int (*record)(psd_backend *, psd_event *, psd_stream);
    int (*follow)(psd_backend *, psd_stream, psd_event *);
    int (*done)(psd_backend *, psd_event *);          /* 1 if so */
    uint64_t (*stream_id)(psd_backend *, psd_stream); /* never used again for another; or 0 */
    uint64_t (*elapsed_ns)(psd_backend *, psd_event *from, psd_event *to);

    /* Builds a plan from `head`, on a stream of the planner's, between two events. */
    size_t (*temporary_bytes)(psd_backend *, uint32_t keys);
    int (*planner_open)(psd_backend *, psd_planner **);
    void (*planner_close)(psd_backend *, psd_planner *);
    int (*plan)(psd_backend *, psd_planner *, const psd_plan *, const psd_plan_head *head,
                psd_event *after, psd_event *planned);

    /* On the index stream. */
    /* Finds and touches each leader's row, lists the leaders that have none, and reports. */
    int (*probe)(psd_backend *, const psd_tier *, const psd_plan *, psd_plan_report *);
    /* Fills in the keys of the misses from `first` on. */
    int (*list_misses)(psd_backend *, const psd_plan *, uint32_t first, const psd_roster *);
    /* Changes nothing. `chosen` is how many it found. */
    int (*choose)(psd_backend *, const psd_tier *, const psd_choice *, uint32_t *chosen);
    /* Gives those misses their places, in the index and the plan, with these counts of uses. */
    int (*admit)(psd_backend *, const psd_tier *, const psd_plan *, uint32_t first,
                 const psd_roster *, const uint8_t *uses);
    /* Fills in the places of keys, without touching them. */
    int (*locate)(psd_backend *, const psd_tier *, const psd_roster *);
    /* Enters every row into an empty index, and counts them. */
    int (*reindex)(psd_backend *, const psd_tier *, uint32_t *rows);
    /* Lists the changed rows among the roster's count of places from `first`. */
    int (*list_changed)(psd_backend *, const psd_tier *, uint32_t first, const psd_roster *,
                        uint32_t *changed);

    /* On the swap stream. */
    int (*exchange)(psd_backend *, const psd_tier *, const psd_exchange *);
    /* Copies the roster's rows to the same positions of `stage`, or from them. Outward, the
     * positions that are left out may be overwritten. */
    int (*ferry)(psd_backend *, const psd_tier *, const psd_roster *, uint8_t *stage, bool inward);
    int (*create)(psd_backend *, const psd_tier *, const psd_roster *, const psd_origin *);
    int (*mark_clean)(psd_backend *, const psd_tier *, const psd_roster *);

    /* On the caller's stream. */
    int (*pool)(psd_backend *, const psd_pass *, bool existing_only);
    int (*update)(psd_backend *, const psd_pass *, const psd_rule *, uint64_t *skipped);
    /* Builds a plan, and gives each leader its position among the dealt keys as its place. */
    int (*deal)(psd_backend *, psd_planner *, const psd_plan *, const psd_plan_head *head,
                const psd_deal *, psd_stream);
    /* Writes each leader's summed gradient at its place, whose row has no state and no tail. */
    int (*sum)(psd_backend *, const psd_pass *);
    int (*route)(psd_backend *, const uint64_t *keys, size_t count, uint32_t ranks, int32_t *owners,
                 psd_stream);
} psd_backend_ops;

struct psd_backend {
    const psd_backend_ops *ops;
    char name[24];
    bool is_host; /* its memory is the host's */
    uint64_t free_bytes, total_bytes;
    size_t page_bytes; /* the unit of reserve and map */
    uint64_t start_ns;
    uint32_t timeout_ms;
    psd_stream index_stream, swap_stream;
};

/* PSD_CALL(backend, probe, ...) */
#define PSD_CALL(backend, op, ...) ((backend)->ops->op(backend, __VA_ARGS__))

#endif
