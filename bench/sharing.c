/* sharing.c: one trainer's traffic and time in direct mode, and in shared mode by staleness.
 *
 * Every case takes the same batches, whose rows an untimed first run has created. The bytes are
 * those that the server counts, headers included. */
#include "bench/workload.h"

enum { LOOKAHEAD = 1 };

typedef struct command {
    workload_options workload;
    size_t steps; /* a power of two, and the largest staleness */
    const char *device;
    bool json;
} command;

typedef struct cost {
    double sent, received, seconds; /* by the trainer, in a step */
} cost;

static cost read_meters(const cluster *servers)
{
    support_path psctl;
    support_output output = support_run((const char *[]){
        support_program(psctl, "psctl"), "-s", servers->servers, "status", "--json", NULL});
    json_t *status = json_loads(output.out, 0, NULL);
    cost meters = {0};
    if (json_unpack(status, "{s[{sF sF}]}", "servers", "received_bytes", &meters.sent, "sent_bytes",
                    &meters.received))
        die("psctl gave no counters: %s", output.err);
    json_decref(status);
    free(output.out);
    free(output.err);
    return meters;
}

static void take_steps(const workload *load, size_t steps, const uint8_t *drawn,
                       const uint8_t *copy, psd_client *client, psd_table *table, float *outputs,
                       float *gradients)
{
    psd_ticket tickets[LOOKAHEAD + 1];
    psd_matrix pulled[MAX_SLOTS];
    psd_matrix pushed[MAX_SLOTS];
    psd_push_options options = push_options_of(load);
    for (size_t s = 0; s < load->slot_count; s++) {
        pulled[s] = matrix_of(load, outputs, s);
        pushed[s] = matrix_of(load, gradients, s);
    }
    for (size_t step = 0, fetched = 0; step < steps; step++) {
        for (; fetched < smaller(steps, step + LOOKAHEAD + 1); fetched++) {
            psd_slot slots[MAX_SLOTS];
            size_t at = fetched * load->batch_bytes;
            for (size_t s = 0; s < load->slot_count; s++)
                slots[s] = slot_of(load, drawn + at, copy + at, s);
            psd_batch batch = {
                .size = sizeof batch, .slots = slots, .slot_count = load->slot_count};
            MUST(psd_prefetch(table, &batch, NULL, &tickets[fetched % COUNT_OF(tickets)]));
        }
        psd_gradient gradient = {.ticket = tickets[step % COUNT_OF(tickets)], .slots = pushed};
        MUST(psd_pull(table, gradient.ticket, pulled, NULL));
        MUST(psd_push(table, &gradient, 1, &options, NULL));
        MUST(psd_step(client, step + 1, NULL, 0));
    }
}

/* A staleness of 0 is direct mode. */
static cost measure(const command *asked, const workload *load, const uint8_t *drawn,
                    const cluster *servers, uint32_t staleness)
{
    psd_options options = options_for(servers, asked->device);
    options.mode = staleness ? PSD_MODE_SHARED : PSD_MODE_DIRECT;
    options.staleness = staleness;
    options.host_cache_bytes = 1024 * GIB; /* so that nothing is sent early */
    psd_client *client;
    psd_table *table;
    MUST(psd_open(&options, &client));
    MUST(psd_table_open(client, "rows", &load->spec, &table));
    size_t output_bytes = load->output_rows * load->spec.width * sizeof(float);
    float *random = draw_gradients(&load->spec, load->output_rows);
    float *gradients = device_copy_of(client, random, output_bytes);
    float *outputs = device_copy_of(client, random, output_bytes);
    uint8_t *copy = device_copy_of(client, drawn, asked->steps * load->batch_bytes);
    free(random);

    cost before = read_meters(servers);
    double start = support_seconds();
    take_steps(load, asked->steps, drawn, copy, client, table, outputs, gradients);
    double seconds = support_seconds() - start;
    cost after = read_meters(servers);
    psd_device_free(client, copy);
    psd_device_free(client, outputs);
    psd_device_free(client, gradients);
    psd_abandon(client);
    double steps = (double)asked->steps;
    return (cost){(after.sent - before.sent) / steps, (after.received - before.received) / steps,
                  seconds / steps};
}

static void print_case(const command *asked, uint32_t staleness, cost c, cost direct)
{
    const char *mode = staleness ? "shared" : "direct";
    double share = (c.sent + c.received) / (direct.sent + direct.received);
    if (asked->json)
        print_json(json_pack("{ss sI sf sf sf sf}", "mode", mode, "staleness",
                             (json_int_t)staleness, "sent_mb", c.sent * 1e-6, "received_mb",
                             c.received * 1e-6, "of_direct", share, "ms_per_step",
                             c.seconds * 1e3));
    else
        printf("%-6s %9.0u %8.2f %11.2f %9.3f %9.1f\n", mode, staleness, c.sent * 1e-6,
               c.received * 1e-6, share, c.seconds * 1e3);
    fflush(stdout);
}

enum { OPTION_JSON = 256, OPTION_STEPS, OPTION_WIDTH, OPTION_BATCH };

static error_t parse(int key, char *text, struct argp_state *state)
{
    command *asked = state->input;
    if (key == 'd')
        asked->device = text;
    else if (key == OPTION_STEPS)
        asked->steps = (size_t)parse_number(state, "steps", text, 1, 1024, false);
    else if (key == OPTION_WIDTH)
        asked->workload.width =
            (uint32_t)parse_number(state, "width", text, 1, PSD_MAX_WIDTH, false);
    else if (key == OPTION_BATCH)
        asked->workload.batch = (uint32_t)parse_number(state, "batch", text, 1, 1 << 20, false);
    else if (key == OPTION_JSON)
        asked->json = true;
    else
        return ARGP_ERR_UNKNOWN;
    if (asked->steps & (asked->steps - 1))
        argp_error(state, "--steps takes a power of two");
    return 0;
}

int bench_sharing(int argc, char **argv)
{
    static const struct argp_option options[] = {
        {"device", 'd', "DEVICE", 0, "cpu, cuda:N or auto (the default)", 0},
        {"steps", OPTION_STEPS, "N", 0, "Of each case, and the largest staleness (default 32)", 0},
        {"width", OPTION_WIDTH, "N", 0, "Floats in a row (default 128)", 0},
        {"batch", OPTION_BATCH, "N", 0, "Examples in a step (default 8192)", 0},
        {"json", OPTION_JSON, 0, 0, "Print a line of JSON for each case", 0},
        {0}};
    static const char about[] =
        "Measures one trainer's bytes and time per multihot step, in direct mode and in shared "
        "mode at each staleness, with a server on loopback TCP. The defaults take about 12 GB.";
    command asked = {{.kind = MULTIHOT, .skew = 1.05, .scale = 1, .optimizer = PSD_ROWWISE_ADAGRAD},
                     .steps = 32};
    argp_parse(&(struct argp){.options = options, .parser = parse, .doc = about}, argc, argv, 0,
               NULL, &asked);
    workload load = make_workload(asked.workload);
    uint8_t *drawn = allocate(asked.steps, load.batch_bytes);
    draw_batches(&load, 0, asked.steps, drawn);

    /* The rows stay, unsaved, for as long as any trainer does. */
    const cluster *servers = start_cluster((cluster_options){.count = 1});
    psd_options idle = options_for(servers, "cpu");
    psd_client *keeper;
    idle.mode = PSD_MODE_DIRECT;
    MUST(psd_open(&idle, &keeper));
    measure(&asked, &load, drawn, servers, 0);

    if (!asked.json)
        printf("mode   staleness  MB sent MB received of direct ms a step\n");
    cost direct = measure(&asked, &load, drawn, servers, 0);
    print_case(&asked, 0, direct, direct);
    for (uint32_t staleness = 1; staleness <= asked.steps; staleness *= 2)
        print_case(&asked, staleness, measure(&asked, &load, drawn, servers, staleness), direct);
    psd_abandon(keeper);
    stop_cluster();
    free(drawn);
    return EXIT_SUCCESS;
}
