/* Servers and the trainer are killed at random moments, and the job still ends where it should.
 * The seed fixes the job, the victims and the steps near which they die; the exact moments are the
 * scheduler's. */
#include <stdatomic.h>
#include <sys/wait.h>

#include "tests/library/scenario.h"

enum { STEPS = 16, SERVERS = 3, SEED_BASE = 3000, LOST_ITS_JOB = 3 };

typedef struct progress {
    support_path servers, failure;
    uint64_t seed, attempt;
    atomic_uint_fast64_t events;  /* starts and steps */
    atomic_uint_fast64_t durable; /* the last step of which a trainer was told that it is saved */
} progress;

/* Most of a trainer's time goes into checkpoints, so that is where most kills land. */
static int save_often(void *random, psd_client *client, uint64_t step)
{
    progress *shared = shared_memory();
    shared->events++;
    if (support_one_in(random, 2))
        return 0;
    if (support_one_in(random, 2))
        return psd_checkpoint_begin(client, NULL);
    int code = psd_checkpoint(client, NULL);
    if (!code)
        shared->durable = step;
    return code;
}

static int resume_and_finish(progress *shared, const scenario *job, psd_client *client)
{
    uint64_t step = 0;
    const void *state = NULL;
    OK(psd_last_step(client, &step, &state, NULL));
    EXPECT(step >= shared->durable && (!step || !memcmp(state, &step, sizeof step)));
    shared->events++;
    uint64_t random = support_mix(shared->seed * 100 + shared->attempt);
    run_plan plan = {
        .seed = random, .small_device_cache = true, .after_step = save_often, .context = &random};
    plan.lookahead = support_between(&random, 0, MAX_LOOKAHEAD);
    plan.small_host_cache = !support_one_in(&random, 4);
    run_result result;
    int code = run_scenario(job, client, plan, &result);
    if (!code)
        return close_client(client);
    support_format(shared->failure, "%s", result.failure);
    abandon_client(client);
    return code;
}

CHILD(chaos_trainer)
{
    progress *shared = shared_memory();
    const scenario *job = make_scenario(SEED_BASE + shared->seed, STEPS);
    doing("%s: attempt %" PRIu64, job->description, shared->attempt);
    psd_client *client = NULL;
    int code = try_open_client((psd_options){.servers = shared->servers}, &client);
    if (!code)
        code = resume_and_finish(shared, job, client);
    if (code && !shared->failure[0])
        support_format(shared->failure, "%.500s", psd_last_error());
    if (code == PSD_ESTALE || code == PSD_ENETWORK)
        exit(LOST_ITS_JOB);
    if (code)
        FAIL("the trainer failed with code %d: %s", code, shared->failure);
}

static bool has_ended(pid_t pid)
{
    siginfo_t info = {0};
    return waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) || info.si_pid;
}

/* Runs one trainer with one fault, and returns whether it finished the job. */
static bool attempt_with_fault(progress *shared, support_daemon *daemons, unsigned count,
                               uint64_t *random)
{
    enum { TRAINER, SERVER, BOTH, EVERYTHING, CLEAN_RESTART };
    uint64_t fault = support_between(random, TRAINER, CLEAN_RESTART);
    uint64_t victim = support_between(random, 0, count - 1);
    /* A clean restart is only invisible to a client that is already open. */
    uint64_t moment = support_between(random, fault == CLEAN_RESTART, STEPS - 2);
    pid_t trainer = start_child("chaos_trainer");
    while (shared->events < moment && !has_ended(trainer))
        support_sleep_us(200);
    support_sleep_us(support_between(random, 0, moment ? 4000 : 40000));

    bool trainer_dies = fault != SERVER && fault != CLEAN_RESTART;
    if (trainer_dies)
        kill(trainer, SIGKILL);
    for (unsigned i = 0; fault == EVERYTHING && i < count; i++)
        kill(daemons[i].pid, SIGKILL);
    for (unsigned i = 0; fault != TRAINER && i < count; i++)
        if (i == victim || fault == EVERYTHING)
            restart_daemon(&daemons[i], fault == CLEAN_RESTART ? SIGTERM : SIGKILL);
    int status = reap_child(0);
    if (status && status != (trainer_dies ? 128 + SIGKILL : fault == SERVER ? LOST_ITS_JOB : 0))
        FAIL("after fault %" PRIu64 " the trainer ended with %d: %s", fault, status,
             shared->failure);
    return status == 0;
}

TEST(a_job_ends_with_the_same_digest_whatever_is_killed)
{
    support_daemon *daemons = start_daemons(SERVERS, NULL);
    progress *shared = shared_memory();
    for (uint64_t seed = first_seed(); seed < first_seed() + scaled(4); seed++) {
        size_t mark = memory_mark();
        const scenario *job = make_scenario(SEED_BASE + seed, STEPS);
        run_result reference = run_reference(job);
        uint64_t random = support_mix(seed);
        unsigned count = 1 + seed % SERVERS;
        for (unsigned i = 0; i < SERVERS; i++) {
            support_daemon_stop(&daemons[i], SIGKILL);
            support_folder_remove(daemons[i].data_dir);
            EXPECT(i >= count || support_daemon_start(&daemons[i]));
        }
        *shared = (progress){.seed = seed};
        support_server_list(shared->servers, daemons, count);
        bool finished = false;
        for (uint64_t faults = support_between(&random, 1, 3); !finished; shared->attempt++) {
            doing("round %" PRIu64 " on %u servers, attempt %" PRIu64, seed, count,
                  shared->attempt);
            shared->events = 0;
            shared->failure[0] = 0;
            if (shared->attempt < faults) {
                finished = attempt_with_fault(shared, daemons, count, &random);
                continue;
            }
            start_child("chaos_trainer");
            if (reap_child(0))
                FAIL("a trainer failed without a fault: %s", shared->failure);
            finished = true;
        }
        psd_client *reader = OPEN_CLIENT(.servers = shared->servers, .mode = PSD_MODE_READ_ONLY);
        run_result saved = {0};
        for (size_t t = 0; t < job->table_count; t++)
            saved.digests[t] = digest_of(existing_table(reader, job->tables[t].name));
        expect_same_digests(job, &saved, &reference);
        OK(close_client(reader));
        release_memory_since(mark);
    }
}
