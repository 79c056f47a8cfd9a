/* Caches, look-ahead, threads, streams and servers never change a result. */
#include "tests/library/scenario.h"

enum { STEPS = 14, ROUNDS = 15, RUNS_PER_ROUND = 4 };

static const char *describe(const scenario *job, run_plan plan, psd_options options)
{
    static support_path text;
    snprintf(text, sizeof text,
             "%.200s: look-ahead %zu, small caches %d/%d, budgets %" PRIu64 "/%" PRIu64
             ", %u threads, streams %d, meddling %d, %.150s",
             job->description, plan.lookahead, plan.small_device_cache, plan.small_host_cache,
             options.device_cache_bytes, options.host_cache_bytes, options.threads, plan.streams,
             plan.meddle, options.servers ? options.servers : "local");
    return text;
}

/* Byte budgets are doubled until they are enough, so such runs are close to the least that is. */
static run_result run_and_compare(const scenario *job, run_plan plan, psd_options options,
                                  const run_result *reference)
{
    for (;; options.device_cache_bytes *= 2, options.host_cache_bytes *= 2) {
        doing("%s", describe(job, plan, options));
        psd_client *client = NULL;
        run_result result = {0};
        int code = try_open_client(options, &client);
        if (code != PSD_ETOOSMALL) {
            OK(code);
            code = run_scenario(job, client, plan, &result);
            abandon_client(client);
        }
        if (code == PSD_ETOOSMALL && options.device_cache_bytes &&
            options.device_cache_bytes < 256 * MIB)
            continue;
        if (code)
            FAIL("the run failed: %s", result.failure);
        expect_same_outputs(job, &result, reference);
        expect_same_digests(job, &result, reference);
        return result;
    }
}

TEST(results_are_the_same_for_every_configuration)
{
    const char *servers[] = {NULL, server_list(start_daemons(1, NULL), 1),
                             server_list(start_daemons(3, NULL), 3)};
    for (uint64_t seed = first_seed(); seed < first_seed() + scaled(ROUNDS); seed++) {
        size_t mark = memory_mark();
        const scenario *job = make_scenario(seed, STEPS);
        run_result reference = run_reference(job);
        uint64_t random = support_mix(~seed);
        for (size_t run = 0; run < RUNS_PER_ROUND; run++) {
            psd_options options = {.servers = servers[(seed + run) % COUNT_OF(servers)],
                                   .threads = (uint32_t)support_between(&random, 0, 5)};
            run_plan plan = {.seed = support_random(&random)};
            plan.lookahead = support_between(&random, 0, MAX_LOOKAHEAD);
            plan.streams = support_one_in(&random, 2);
            plan.meddle = support_one_in(&random, 2);
            plan.small_device_cache = run < 2 || (run == 2 && support_one_in(&random, 2));
            plan.small_host_cache = run == 0 || (run < 3 && support_one_in(&random, 2));
            if (run == 3) {
                options.device_cache_bytes = support_between(&random, 256 * KIB, 512 * KIB);
                options.host_cache_bytes = support_between(&random, 256 * KIB, MIB);
            }
            run_and_compare(job, plan, options, &reference);
        }
        release_memory_since(mark);
    }
}

/* Holds the server still for a moment, so that the threads that wait for it fall behind. */
static int stall_server(void *context, psd_client *client, uint64_t step)
{
    (void)client;
    const support_daemon *daemon = context;
    if (step % 3 == 0) {
        kill(daemon->pid, SIGSTOP);
        support_sleep_us(1000);
        kill(daemon->pid, SIGCONT);
    }
    return 0;
}

TEST(look_ahead_never_evicts_a_row_in_use)
{
    support_daemon *daemon = start_daemons(1, NULL);
    psd_stats swaps = {0};
    for (uint64_t seed = first_seed(); seed < first_seed() + scaled(2); seed++) {
        const scenario *job = make_scenario(seed + 1000, 2 * (size_t)STEPS);
        run_result reference = run_reference(job);
        for (size_t depth = 0; depth <= MAX_LOOKAHEAD; depth++) {
            size_t mark = memory_mark();
            run_plan plan = {.seed = seed + depth,
                             .lookahead = depth,
                             .small_device_cache = true,
                             .small_host_cache = true,
                             .streams = true,
                             .after_step = stall_server,
                             .context = daemon};
            psd_options options = {.servers = daemon->address};
            psd_stats run = run_and_compare(job, plan, options, &reference).all_swaps;
            swaps.host_to_device_rows += run.host_to_device_rows;
            swaps.device_to_host_rows += run.device_to_host_rows;
            swaps.server_to_host_rows += run.server_to_host_rows;
            swaps.host_to_server_rows += run.host_to_server_rows;
            release_memory_since(mark);
        }
    }
    EXPECT(swaps.host_to_device_rows && swaps.device_to_host_rows);
    EXPECT(swaps.server_to_host_rows && swaps.host_to_server_rows);
}
