/* steps.c: the default command, which times training steps: its options and its output. */
#include "bench/measure.h"

enum { MAX_CASES = 256 };

static const char *const regime_names[REGIMES] = {"resident", "host", "remote"};
static const char *const optimizer_names[] = {"sgd", "adagrad", "rowwise-adagrad", "adam", "ctr"};

/* The options so far, with a bit for each workload and regime that they are to run on. */
typedef struct selection {
    bench_case options;
    unsigned workloads, regimes;
    support_path label; /* the options that change the workload, as they were given */
} selection;

typedef struct command {
    selection common, current;
    bool in_case, json;
    selection cases[MAX_CASES];
    size_t count;
} command;

enum {
    OPTION_CASE = 256,
    OPTION_JSON,
    OPTION_STEPS,
    OPTION_WARMUP,
    /* From here on, an option shows in the table's label. */
    OPTION_WIDTH,
    OPTION_BATCH,
    OPTION_SKEW,
    OPTION_SCALE,
    OPTION_OPTIMIZER,
    OPTION_DRIFT,
    OPTION_COLD,
    OPTION_UNPOOLED,
    OPTION_CACHE_SHARE,
    OPTION_HOST_SHARE,
    OPTION_LOOKAHEAD,
    OPTION_THREADS,
    OPTION_SERVER_COUNT,
    OPTION_SERVER_THREADS,
    OPTION_TLS,
};

static const struct argp_option options[] = {
    {"workload", 'w', "NAMES", 0, "multihot (default), onehot, narrow, small, a list, or all", 1},
    {"regime", 'r', "NAMES", 0, "resident (default), host, remote, a list, or all", 1},
    {"device", 'd', "DEVICE", 0, "cpu, cuda:N or auto (default)", 1},
    {"case", OPTION_CASE, 0, 0, "Start another case; options before the first apply to all", 1},
    {"json", OPTION_JSON, 0, 0, "Print a JSON object for each case, one on a line", 1},
    {0, 0, 0, 0, "The workload:", 2},
    {"width", OPTION_WIDTH, "N", 0, "Floats in a row", 2},
    {"batch", OPTION_BATCH, "N", 0, "Bags in each slot", 2},
    {"skew", OPTION_SKEW, "A", 0, "Zipf's exponent (default 1.05); 0 is uniform", 2},
    {"scale", OPTION_SCALE, "X", 0, "Multiply the rows of each slot (default 1)", 2},
    {"optimizer", OPTION_OPTIMIZER, "NAME", 0,
     "sgd, adagrad, rowwise-adagrad (default), adam or ctr", 2},
    {"drift", OPTION_DRIFT, "ROWS", 0,
     "In each step, this many of a slot's coldest rows become its hottest", 2},
    {"cold", OPTION_COLD, 0, 0, "Start empty, with only new keys in every batch", 2},
    {"unpooled", OPTION_UNPOOLED, 0, 0, "Pull and push a row for each key", 2},
    {0, 0, 0, 0, "The client and its servers:", 3},
    {"cache-share", OPTION_CACHE_SHARE, "X", 0,
     "Of the rows, on the device (default 1, 0.1 or 0.05, by regime)", 3},
    {"host-share", OPTION_HOST_SHARE, "X", 0, "Of the rows, on the host (default 0.25 if remote)",
     3},
    {"lookahead", OPTION_LOOKAHEAD, "N", 0, "Batches prefetched beyond the step's (default 2)", 3},
    {"threads", OPTION_THREADS, "N", 0, "Of the client", 3},
    {"server-count", OPTION_SERVER_COUNT, "N", 0, "Daemons of the remote regime (default 2)", 3},
    {"server-threads", OPTION_SERVER_THREADS, "N", 0, "Of each daemon", 3},
    {"tls", OPTION_TLS, 0, 0, "Reach the daemons over TLS", 3},
    {0, 0, 0, 0, "Timing:", 4},
    {"steps", OPTION_STEPS, "N", 0, "Steps to time (default 100, or more if they are light)", 4},
    {"warmup", OPTION_WARMUP, "N", 0,
     "Steps before them (default 150, or until the caches have turned over)", 4},
    {0}};

static const char *name_of(int key)
{
    const struct argp_option *option = options;
    while (option->key != key)
        option++;
    return option->name;
}

/* Regimes go outermost, so that cases that can share a table follow each other. */
static void add_cases(struct argp_state *state, command *all)
{
    const bench_case *chosen = &all->current.options;
    if (!(all->current.regimes & 1U << REMOTE) && (chosen->servers.tls || chosen->servers.threads))
        argp_error(state, "options of the daemons need the remote regime");
    if (chosen->workload.optimizer == PSD_CTR && chosen->workload.width &&
        chosen->workload.width < 3)
        argp_error(state, "a ctr row's width is at least 3");
    for (unsigned i = 0; i < REGIMES * WORKLOADS; i++) {
        if (!(all->current.regimes >> i / WORKLOADS & all->current.workloads >> i % WORKLOADS & 1))
            continue;
        if (all->count == MAX_CASES)
            argp_error(state, "there are more than %d cases", MAX_CASES);
        selection *added = &all->cases[all->count++];
        *added = all->current;
        added->options.regime = (regime_kind)(i / WORKLOADS);
        added->options.workload.kind = (workload_kind)(i % WORKLOADS);
    }
}

static error_t parse(int key, char *text, struct argp_state *state)
{
#define WHOLE(low, high) (uint32_t) parse_number(state, name_of(key), text, low, high, false)
#define REAL(low, high) parse_number(state, name_of(key), text, low, high, true)
    command *all = state->input;
    bench_case *chosen = &all->current.options;
    workload_options *load = &chosen->workload;
    switch (key) {
    case 'w':
        all->current.workloads = parse_names(state, name_of(key), text, workload_names, WORKLOADS);
        break;
    case 'r':
        all->current.regimes = parse_names(state, name_of(key), text, regime_names, REGIMES);
        break;
    case 'd':
        chosen->device = text;
        break;
    case OPTION_JSON:
        all->json = true;
        break;
    case OPTION_STEPS:
        chosen->steps = WHOLE(1, 50000);
        break;
    case OPTION_WARMUP:
        chosen->warmup = WHOLE(1, 1e6);
        break;
    case OPTION_WIDTH:
        load->width = WHOLE(1, PSD_MAX_WIDTH);
        break;
    case OPTION_BATCH:
        load->batch = WHOLE(1, 1 << 20);
        break;
    case OPTION_SKEW:
        load->skew = REAL(0, 4);
        break;
    case OPTION_SCALE:
        load->scale = REAL(1e-7, 50);
        break;
    case OPTION_DRIFT:
        load->drift = WHOLE(0, 1e9);
        break;
    case OPTION_COLD:
        load->cold = true;
        break;
    case OPTION_UNPOOLED:
        load->unpooled = true;
        break;
    case OPTION_OPTIMIZER:
        load->optimizer = (psd_optimizer_kind)parse_name(state, name_of(key), text, optimizer_names,
                                                         COUNT_OF(optimizer_names));
        break;
    case OPTION_CACHE_SHARE:
        chosen->device_share = REAL(1e-6, 1);
        break;
    case OPTION_HOST_SHARE:
        chosen->host_share = REAL(1e-6, 1);
        break;
    case OPTION_LOOKAHEAD:
        chosen->lookahead = WHOLE(0, MAX_LOOKAHEAD);
        break;
    case OPTION_THREADS:
        chosen->threads = WHOLE(1, 256);
        break;
    case OPTION_SERVER_COUNT:
        chosen->servers.count = WHOLE(1, MAX_SERVERS);
        break;
    case OPTION_SERVER_THREADS:
        chosen->servers.threads = WHOLE(1, 256);
        break;
    case OPTION_TLS:
        chosen->servers.tls = true;
        break;
    case OPTION_CASE:
        if (all->in_case)
            add_cases(state, all);
        else
            all->common = all->current;
        all->current = all->common;
        all->in_case = true;
        break;
    case ARGP_KEY_END:
        add_cases(state, all);
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
    char *label = all->current.label;
    if (key >= OPTION_WIDTH)
        snprintf(label + strlen(label), sizeof(support_path) - strlen(label), " %s%s%s",
                 name_of(key), text ? "=" : "", text ? text : "");
    return 0;
#undef WHOLE
#undef REAL
}

#define PHASE(name, heading)                                                                       \
    {                                                                                              \
#name, heading, offsetof(psd_stats, name##_ns)                                             \
    }

/* What the statistics time. */
static const struct phase {
    const char *name, *heading;
    size_t offset;
} phases[] = {PHASE(plan, "plan"),          PHASE(evict, "evict"),
              PHASE(host_index, "index"),   PHASE(host_to_device, "h>d"),
              PHASE(device_to_host, "d>h"), PHASE(server_to_host, "s>h"),
              PHASE(host_to_server, "h>s"), PHASE(wait, "wait")};

static double phase_ms(const measurement *m, size_t phase)
{
    uint64_t before = *(const uint64_t *)((const char *)&m->before + phases[phase].offset);
    uint64_t after = *(const uint64_t *)((const char *)&m->after + phases[phase].offset);
    return (double)(after - before) * 1e-6 / (double)m->steps;
}

static double device_misses(const measurement *m)
{
    return (GROWTH(m, distinct_keys) - GROWTH(m, device_hits)) / (double)m->steps;
}

static double host_misses(const measurement *m)
{
    return (GROWTH(m, distinct_keys) - GROWTH(m, device_hits) - GROWTH(m, host_hits)) /
           (double)m->steps;
}

static void print_heading(void)
{
    printf("Times are in ms, and times and counts are per step. Memory is in MiB.\n");
    printf("%-8s %-8s %8s %6s |%7s%7s%7s", "regime", "workload", "step", "floor", "calls", "pull",
           "push");
    for (size_t i = 0; i < COUNT_OF(phases); i++)
        printf("%7s", phases[i].heading);
    printf(" |%9s%9s%10s |%7s%7s |%7s%8s check\n", "distinct", "dev-miss", "host-miss", "device",
           "host", "warmup", "setup-s");
}

static void print_row(const selection *chosen, const measurement *m)
{
    printf("%-8s %-8s %8.3f %6.3f | %6.3f %6.3f %6.3f", regime_names[chosen->options.regime],
           workload_names[m->load.options.kind], m->step_s * 1e3, m->floor_s * 1e3,
           m->calls_s * 1e3, m->pull_s * 1e3, m->push_s * 1e3);
    for (size_t i = 0; i < COUNT_OF(phases); i++)
        printf(" %6.3f", phase_ms(m, i));
    printf(" |%9.0f%9.0f%10.0f |%7" PRIu64 "%7" PRIu64 " |%7zu%8.1f %-5s%s\n",
           PER_STEP(m, distinct_keys), device_misses(m), host_misses(m),
           m->after.client_device_bytes / MIB, m->after.client_host_bytes / MIB, m->warmup,
           m->setup_s, m->wrong ? "WRONG" : "ok", chosen->label);
    fflush(stdout);
}

static json_t *tier_json(const measurement *m, uint64_t rows, uint64_t bytes, uint64_t all_bytes)
{
    size_t row_bytes = (m->load.spec.width + psd_state_width(&m->load.spec)) * sizeof(float);
    json_t *beyond =
        rows ? json_real((double)bytes / (double)rows - (double)row_bytes) : json_null();
    return json_pack("{sI sI sI so}", "rows", (json_int_t)rows, "bytes", (json_int_t)bytes,
                     "bytes_with_scratch", (json_int_t)all_bytes, "bytes_beyond_each_row", beyond);
}

static json_t *case_json(const selection *chosen, const measurement *m)
{
    const bench_case *c = &chosen->options;
    const workload_options *load = &m->load.options;
    const psd_stats *now = &m->after;
    json_t *settings = json_pack(
        "{si si sI sf ss sI sb sb sf sf si si sb si si}", "width", (int)load->width, "batch",
        (int)load->batch, "rows", (json_int_t)m->load.rows, "skew", load->skew, "optimizer",
        optimizer_names[load->optimizer], "drift", (json_int_t)load->drift, "cold", load->cold,
        "unpooled", load->unpooled, "cache_share", m->device_share, "host_share", m->host_share,
        "lookahead", (int)c->lookahead, "servers", c->regime == REMOTE ? (int)c->servers.count : 0,
        "tls", c->regime == REMOTE && c->servers.tls, "steps", (int)m->steps, "warmup",
        (int)m->warmup);
    json_t *times = json_pack("{sf sf sf}", "calls", m->calls_s * 1e3, "pull", m->pull_s * 1e3,
                              "push", m->push_s * 1e3);
    for (size_t i = 0; i < COUNT_OF(phases); i++)
        json_object_set_new(times, phases[i].name, json_real(phase_ms(m, i)));
    json_t *misses = json_pack("{sf sf sf}", "device", device_misses(m), "host", host_misses(m),
                               "server", PER_STEP(m, new_rows));
    json_t *memory =
        json_pack("{so so}", "device",
                  tier_json(m, now->device_rows, now->device_bytes, now->client_device_bytes),
                  "host", tier_json(m, now->host_rows, now->host_bytes, now->client_host_bytes));
    return json_pack("{ss ss ss ss ss sf sf so sf sf so so so sf sb}", "system", "psd", "workload",
                     workload_names[load->kind], "regime", regime_names[c->regime], "device",
                     m->device, "overrides", chosen->label + (chosen->label[0] == ' '),
                     "ms_per_step", m->step_s * 1e3, "floor_ms", m->floor_s * 1e3, "phase_ms",
                     times, "keys", PER_STEP(m, keys), "distinct_keys", PER_STEP(m, distinct_keys),
                     "misses", misses, "memory", memory, "settings", settings, "setup_s",
                     m->setup_s, "correct", !m->wrong);
}

int bench_steps(int argc, char **argv)
{
    static const char about[] =
        "Times training steps: prefetch, a sum-pooled pull, and a push.\v"
        "Other commands, each with its own --help:\n"
        "  psd-bench features     poolings, optimizers, modes and other calls\n"
        "  psd-bench server       rows per server CPU-second, beside Redis\n"
        "  psd-bench sharing      traffic and time of shared and direct trainers\n"
        "  psd-bench checkpoint   saving and loading\n\n"
        "Example:\n"
        "  psd-bench --case -w all -r resident,host --case -w onehot --width 64\n\n"
        "\"calls\" is the caller's time inside the library. \"pull\" and \"push\" are timed alone, "
        "after the run. The other phases run beside the step, and overlap. The floor is the bytes "
        "that must move, over the measured rate of device memory, its link or loopback TCP. "
        "Sampled "
        "rows and outputs are checked against a float64 reference, and a wrong one makes the exit "
        "status 1.";
    static command all = {
        .current = {
            .options = {.workload = {.skew = 1.05, .scale = 1, .optimizer = PSD_ROWWISE_ADAGRAD},
                        .lookahead = 2,
                        .device = "auto",
                        .servers = {.count = 2}},
            .workloads = 1U << MULTIHOT,
            .regimes = 1U << RESIDENT}};
    argp_parse(&(struct argp){.options = options, .parser = parse, .doc = about}, argc, argv,
               ARGP_IN_ORDER, NULL, &all);
    size_t wrong = 0;
    for (size_t i = 0; i < all.count; i++) {
        measurement result = measure_case(&all.cases[i].options);
        wrong += result.wrong;
        if (all.json) {
            print_json(case_json(&all.cases[i], &result));
            continue;
        }
        if (i == 0)
            print_heading();
        print_row(&all.cases[i], &result);
    }
    end_measuring();
    return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
