/* backend.c: the CPU backend's memory and events, and its table of phases. */
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cache/cache.h"
#include "cache/cpu/group.h"
#include "core/error.h"
#include "core/system.h"

#define BLOCK_ALIGN 128
#define HUGE_PAGE ((size_t)2 << 20)

/* Phases end before their calls return, so an event is only the time of its recording. */
struct psd_event {
    _Atomic uint64_t at_ns;
};

/* These implement an interface, and most have no use for all of its arguments. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter) */

static void close_backend(psd_backend *backend)
{
    free(backend);
}

static int enter(psd_backend *backend, psd_stream stream)
{
    return 0;
}

static void leave(psd_backend *backend)
{
}

static int alloc(psd_backend *backend, psd_memory kind, size_t bytes, void **memory)
{
    if (posix_memalign(memory, bytes < HUGE_PAGE ? BLOCK_ALIGN : HUGE_PAGE, bytes))
        return psd_fail(PSD_ENOMEM, "cannot allocate %zu bytes of memory", bytes);
    if (bytes >= HUGE_PAGE)
        madvise(*memory, bytes, MADV_HUGEPAGE);
    return 0;
}

static void release(psd_backend *backend, psd_memory kind, void *memory)
{
    free(memory);
}

typedef struct span {
    uint8_t *to;
    const uint8_t *from;
} span;

static void copy_part(void *context, size_t begin, size_t end)
{
    const span *s = context;
    memcpy(s->to + begin, s->from + begin, end - begin);
}

static int copy(psd_backend *backend, void *to, const void *from, size_t bytes, psd_stream stream)
{
    psd_pool_run(psd_cpu_pool(backend), bytes, HUGE_PAGE, copy_part, &(span){to, from});
    return 0;
}

static void clear_part(void *memory, size_t begin, size_t end)
{
    memset((uint8_t *)memory + begin, 0, end - begin);
}

static int clear(psd_backend *backend, void *memory, size_t bytes, psd_stream stream)
{
    psd_pool_run(psd_cpu_pool(backend), bytes, HUGE_PAGE, clear_part, memory);
    return 0;
}

static bool reaches(psd_backend *backend, const void *memory)
{
    return true;
}

static int reserve(psd_backend *backend, size_t bytes, void **addresses)
{
    uint8_t *raw = mmap(NULL, bytes + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (raw == MAP_FAILED)
        return psd_fail(PSD_ENOMEM, "cannot reserve %zu bytes of addresses: %s", bytes,
                        strerror(errno));
    size_t lead = psd_round_up((uintptr_t)raw, HUGE_PAGE) - (uintptr_t)raw;
    munmap(raw, lead);
    munmap(raw + lead + bytes, HUGE_PAGE - lead);
    *addresses = raw + lead;
    madvise(*addresses, bytes, MADV_HUGEPAGE);
    /* A forked data loader has no use for the cache, and would copy all that is pinned. */
    madvise(*addresses, bytes, MADV_DONTFORK);
    return 0;
}

static void unreserve(psd_backend *backend, void *addresses, size_t bytes)
{
    munmap(addresses, bytes);
}

static int map(psd_backend *backend, void *address, size_t bytes)
{
    if (mprotect(address, bytes, PROT_READ | PROT_WRITE))
        return psd_fail(PSD_ENOMEM, "cannot map %zu bytes of memory: %s", bytes, strerror(errno));
    return 0;
}

static void unmap(psd_backend *backend, void *address, size_t bytes)
{
    madvise(address, bytes, MADV_DONTNEED);
    mprotect(address, bytes, PROT_NONE);
}

static int pin(psd_backend *backend, void *address, size_t bytes)
{
    return 0;
}

static void unpin(psd_backend *backend, void *address)
{
}

static int event_open(psd_backend *backend, bool timed, psd_event **event)
{
    *event = calloc(1, sizeof **event);
    return *event ? 0 : psd_fail(PSD_ENOMEM, "no memory for an event");
}

static void event_close(psd_backend *backend, psd_event *event)
{
    free(event);
}

static int record(psd_backend *backend, psd_event *event, psd_stream stream)
{
    event->at_ns = psd_now_ns();
    return 0;
}

static int follow(psd_backend *backend, psd_stream stream, psd_event *event)
{
    return 0;
}

static int done(psd_backend *backend, psd_event *event)
{
    return 1;
}

static uint64_t stream_id(psd_backend *backend, psd_stream stream)
{
    return 0;
}

static uint64_t elapsed_ns(psd_backend *backend, psd_event *from, psd_event *to)
{
    return to->at_ns - from->at_ns;
}

static size_t temporary_bytes(psd_backend *backend, uint32_t keys)
{
    return psd_grouping_bytes(keys);
}

static int planner_open(psd_backend *backend, psd_planner **planner)
{
    *planner = NULL;
    return 0;
}

static void planner_close(psd_backend *backend, psd_planner *planner)
{
}

/* NOLINTEND(misc-unused-parameters, readability-non-const-parameter) */

static const psd_backend_ops ops = {
    .close = close_backend,
    .enter = enter,
    .leave = leave,
    .alloc = alloc,
    .free = release,
    .copy = copy,
    .clear = clear,
    .reaches = reaches,
    .reserve = reserve,
    .unreserve = unreserve,
    .map = map,
    .unmap = unmap,
    .pin = pin,
    .unpin = unpin,
    .event_open = event_open,
    .event_close = event_close,
    .record = record,
    .follow = follow,
    .done = done,
    .stream_id = stream_id,
    .elapsed_ns = elapsed_ns,
    .temporary_bytes = temporary_bytes,
    .planner_open = planner_open,
    .planner_close = planner_close,
    .plan = psd_cpu_plan,
    .probe = psd_cpu_probe,
    .list_misses = psd_cpu_list_misses,
    .choose = psd_cpu_choose,
    .admit = psd_cpu_admit,
    .locate = psd_cpu_locate,
    .reindex = psd_cpu_reindex,
    .list_changed = psd_cpu_list_changed,
    .exchange = psd_cpu_exchange,
    .ferry = psd_cpu_ferry,
    .create = psd_cpu_create,
    .mark_clean = psd_cpu_mark_clean,
    .pool = psd_cpu_pool_rows,
    .update = psd_cpu_update,
    .deal = psd_cpu_deal,
    .sum = psd_cpu_sum,
    .route = psd_cpu_route,
};

int psd_cpu_backend_open(psd_pool *pool, psd_backend **backend)
{
    uint64_t start = psd_now_ns();
    psd_cpu *cpu = malloc(sizeof *cpu);
    if (!cpu)
        return psd_fail(PSD_ENOMEM, "no memory for the CPU backend");
    uint64_t memory = psd_memory_limit();
    cpu->pool = pool;
    cpu->base = (psd_backend){
        .ops = &ops,
        .name = "cpu",
        .is_host = true,
        .free_bytes = memory / 2,
        .total_bytes = memory,
        .page_bytes = (size_t)sysconf(_SC_PAGESIZE),
        .start_ns = psd_now_ns() - start,
    };
    *backend = &cpu->base;
    return 0;
}
