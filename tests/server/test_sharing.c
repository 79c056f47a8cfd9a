/* Trainers that write the same keys: shared, direct and synchronous, and dense arrays. */
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/random.h"
#include "tests/server/relay.h"

#define TRAINERS 4
#define KEYS 200
#define BATCH 24
#define STEPS 12
#define DENSE 2500

static const char *program;
static uint64_t all_keys[KEYS];

static psd_options sharing(const rig *r, psd_mode mode)
{
    psd_options options = options_for(r);
    options.mode = mode;
    options.threads = 1;
    return options;
}

/* A push of -1 adds 1. */
static psd_table_spec counter_spec(void)
{
    psd_table_spec spec = {.size = sizeof spec, .width = WIDTH};
    psd_optimizer_defaults(PSD_SGD, &spec.optimizer);
    spec.optimizer.rate = 1;
    return spec;
}

static psd_table *table_of(psd_client *client, psd_table_spec spec)
{
    psd_table *table;
    assert_ok(psd_table_open(client, "t", &spec, &table));
    return table;
}

static int pull_keys(psd_table *table, const uint64_t *keys, size_t count, float *rows,
                     psd_ticket *ticket)
{
    psd_slot slot = {.keys = keys, .count = count};
    psd_batch batch = {.size = sizeof batch, .slots = &slot, .slot_count = 1};
    int rc = psd_prefetch(table, &batch, NULL, ticket);
    return rc < 0 ? rc : psd_pull(table, *ticket, &(psd_matrix){.data = rows}, NULL);
}

static int pulled(psd_table *table, uint64_t key)
{
    float row[WIDTH] = {0};
    psd_ticket ticket;
    assert_ok(pull_keys(table, &key, 1, row, &ticket));
    assert_ok(psd_release(table, ticket));
    return (int)row[0];
}

static void add_one(psd_client *client, psd_table *table, uint64_t key)
{
    assert_ok(push_keys(table, &key, 1, -1));
    assert_ok(psd_step(client, step_of(client) + 1, NULL, 0));
}

/* The weights and then the state of all keys, in the job's last checkpoint. */
#define SAVED_FLOATS (KEYS * 3 * WIDTH)
static void read_saved(const rig *r, const char *job, float rows[SAVED_FLOATS])
{
    psd_options options = sharing(r, PSD_MODE_READ_ONLY);
    options.job = job;
    psd_client *reader = open_client(options);
    psd_table *table;
    memset(rows, 0, sizeof(float[SAVED_FLOATS]));
    assert_ok(psd_table_open(reader, "t", NULL, &table));
    assert_ok(psd_get(table, all_keys, KEYS, rows, rows + (size_t)KEYS * WIDTH, NULL));
    assert_ok(psd_close(reader));
}

static void assert_close(const float *got, const float *wanted, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!(fabsf(got[i] - wanted[i]) <= 1e-5F * fmaxf(1, fabsf(wanted[i]))))
            fail_msg("float %zu is %.9g, not %.9g", i, got[i], wanted[i]);
}

/* ---- Trainers on threads, where nothing may assert ---- */

typedef struct trainer {
    psd_options options;
    psd_table_spec spec;
    int (*train)(struct trainer *, psd_client *, psd_table *);
    unsigned first, end; /* the ranks whose batches it takes */
    pthread_t thread;
    char error[512];
} trainer;

#define TRY(call)                                                                                  \
    do {                                                                                           \
        if ((call) < 0)                                                                            \
            return -1;                                                                             \
    } while (0)

static void *run_trainer(void *context)
{
    trainer *t = context;
    psd_client *client = NULL;
    psd_table *table;
    if (psd_open(&t->options, &client) < 0 || psd_table_open(client, "t", &t->spec, &table) < 0 ||
        t->train(t, client, table) < 0) {
        snprintf(t->error, sizeof t->error, "failed: %s", psd_last_error());
        psd_abandon(client);
    } else if (psd_close(client) < 0) {
        snprintf(t->error, sizeof t->error, "did not close: %s", psd_last_error());
    }
    return NULL;
}

static void run_trainers(trainer model, unsigned count)
{
    trainer all[TRAINERS];
    for (unsigned i = 0; i < count; i++) {
        all[i] = model;
        all[i].first = i * TRAINERS / count;
        all[i].end = (i + 1) * TRAINERS / count;
        if (model.options.mode == PSD_MODE_SYNCHRONOUS) {
            all[i].options.rank = i;
            all[i].options.ranks = count;
        }
        assert_int_equal(pthread_create(&all[i].thread, NULL, run_trainer, &all[i]), 0);
    }
    for (unsigned i = 0; i < count; i++)
        pthread_join(all[i].thread, NULL);
    for (unsigned i = 0; i < count; i++)
        assert_string_equal(all[i].error, "");
}

static int count_up(trainer *t, psd_client *client, psd_table *table)
{
    /* Rows leave the caches between refreshes too. */
    TRY(psd_table_limit_cache(table, KEYS / 2, KEYS / 4));
    for (uint64_t step = 1; step <= STEPS; step++) {
        TRY(push_keys(table, all_keys, KEYS / 2, -1));
        TRY(push_keys(table, all_keys + KEYS / 2, KEYS / 2, -1));
        TRY(psd_step(client, step, NULL, 0));
        if (step == 3 + t->first)
            TRY(psd_checkpoint(client, NULL));
    }
    return 0;
}

static void no_update_is_lost_or_repeated(void **state)
{
    rig *r = rig_start(*state, 2);
    assert_ok(psd_close(open_client(options_for(r))));
    for (psd_mode mode = PSD_MODE_SHARED; mode <= PSD_MODE_SYNCHRONOUS; mode++) {
        support_path first, second, list, job;
        relay *relays[] = {relay_open(&r->nodes[0], 24000, first),
                           relay_open(&r->nodes[1], 24000, second)};
        trainer model = {sharing(r, mode), counter_spec(), .train = count_up};
        model.options.servers = support_format(list, "%s,%s", first, second);
        model.options.job = support_format(job, "mode %d", mode);
        run_trainers(model, TRAINERS);
        assert_true(relay_close(relays[0]) + relay_close(relays[1]) >= 10);
        float rows[SAVED_FLOATS];
        read_saved(r, job, rows);
        for (size_t i = 0; i < (size_t)KEYS * WIDTH; i++)
            assert_exactly(rows[i], TRAINERS * STEPS);
    }
}

/* Rank 1 has an empty batch in step 3, and rank 2 runs out early in each pass. */
static bool has_batch(unsigned rank, unsigned step)
{
    return !(rank == 1 && step == 3) && !(rank == 2 && step >= STEPS / 2);
}

/* The gradient depends on the rows that were pulled, so a stale one shows. */
static int learn_step(trainer *t, psd_table *table, unsigned step)
{
    uint64_t keys[TRAINERS * BATCH];
    float rows[TRAINERS * BATCH * WIDTH];
    float targets[TRAINERS * BATCH];
    size_t count = 0;
    for (unsigned rank = t->first; rank < t->end; rank++) {
        uint64_t seed = 100 * step + rank;
        for (size_t i = 0; i < BATCH && has_batch(rank, step); i++) {
            keys[count] = support_between(&seed, 1, i % 2 ? KEYS - 1 : 8);
            targets[count++] = (float)support_between(&seed, 0, 1);
        }
    }
    if (!count)
        return 0;
    psd_gradient gradient = {.slots = &(psd_matrix){.data = rows}};
    psd_push_options options = {.size = sizeof options, .scale = 0.25F};
    TRY(pull_keys(table, keys, count, rows, &gradient.ticket));
    for (size_t i = 0; i < count * WIDTH; i++)
        rows[i] = rows[i] - 1 - targets[i / WIDTH];
    if (t->spec.optimizer.kind == PSD_CTR) {
        options.batch_size = 2;
        static const int32_t slot_id = 77;
        gradient.slot_ids = &slot_id;
        for (size_t i = 0; i < count; i++) {
            rows[i * WIDTH] = 1;
            rows[i * WIDTH + 1] = targets[i];
        }
    }
    return psd_push(table, &gradient, 1, &options, NULL);
}

static int learn(trainer *t, psd_client *client, psd_table *table)
{
    for (unsigned pass = 0; pass < 2; pass++) {
        for (unsigned step = 0; step < (t->first == 2 ? STEPS / 2 : STEPS); step++) {
            TRY(learn_step(t, table, step));
            TRY(psd_step(client, pass * STEPS + step + 1, NULL, 0));
        }
        TRY(psd_finish_pass(client));
    }
    return 0;
}

static void train_job(const rig *r, trainer model, psd_mode mode, unsigned count, float *rows)
{
    static unsigned jobs;
    support_path job;
    model.options = sharing(r, mode);
    model.options.job = support_format(job, "job %u", jobs++);
    run_trainers(model, count);
    read_saved(r, job, rows);
}

static void every_mode_computes_what_one_trainer_does(void **state)
{
    rig *r = rig_start(*state, 2);
    for (psd_optimizer_kind kind = PSD_SGD; kind <= PSD_CTR; kind++) {
        trainer model = {.spec = {.size = sizeof model.spec, .width = WIDTH, .admit_after = 2},
                         .train = learn};
        model.spec.initializer = (psd_initializer){PSD_INIT_UNIFORM, -1, 1};
        psd_optimizer_defaults(kind, &model.spec.optimizer);
        float wanted[SAVED_FLOATS], got[SAVED_FLOATS], again[SAVED_FLOATS];
        train_job(r, model, PSD_MODE_EXCLUSIVE, 1, wanted);
        train_job(r, model, PSD_MODE_DIRECT, 1, got);
        assert_memory_equal(got, wanted, sizeof got);
        train_job(r, model, PSD_MODE_SYNCHRONOUS, TRAINERS, got);
        assert_close(got, wanted, SAVED_FLOATS);
        if (kind == PSD_ADAM)
            train_job(r, model, PSD_MODE_SYNCHRONOUS, TRAINERS, again);
        else
            train_job(r, model, PSD_MODE_SHARED, 1, again);
        if (kind == PSD_ADAM)
            assert_memory_equal(again, got, sizeof got);
        assert_close(again, wanted, SAVED_FLOATS);
    }
}

/* ---- One thread, so that the order is known ---- */

static void shared_rows_are_never_staler_than_the_bound(void **state)
{
    rig *r = rig_start(*state, 2);
    psd_options options = sharing(r, PSD_MODE_SHARED);
    options.staleness = 3;
    psd_client *shared = open_client(options);
    psd_client *direct = open_client(sharing(r, PSD_MODE_DIRECT));
    psd_table *cached = table_of(shared, counter_spec());
    psd_table *fresh = table_of(direct, counter_spec());
    for (int done = 0; done < 10; done++) {
        assert_int_equal(pulled(fresh, 1), done / 3 * 3);
        assert_int_equal(pulled(cached, 1), done);
        assert_int_equal(pulled(cached, 2), done / 3 * 3);
        add_one(direct, fresh, 2);
        add_one(shared, cached, 1);
    }
    assert_ok(psd_flush(cached));
    assert_int_equal(pulled(fresh, 1), 10);
    assert_ok(psd_set(cached, &(uint64_t){1}, 1, (float[WIDTH]){50}, NULL));
    add_one(shared, cached, 1);
    assert_ok(psd_close(shared));
    assert_int_equal(pulled(fresh, 1), 51);
    assert_ok(psd_close(direct));
}

static void a_live_reader_keeps_to_its_bound(void **state)
{
    rig *r = rig_start(*state, 1);
    psd_client *writer = open_client(sharing(r, PSD_MODE_DIRECT));
    psd_table *table = table_of(writer, counter_spec());
    psd_options options = sharing(r, PSD_MODE_READ_ONLY);
    options.live = true;
    options.max_age_ms = 20;
    psd_client *eager = open_client(options);
    options.max_age_ms = PSD_NEVER;
    psd_client *lazy = open_client(options);
    for (int count = 1; count <= 3; count++) {
        add_one(writer, table, 1);
        support_sleep_us(21000);
        assert_int_equal(pulled(table_of(eager, counter_spec()), 1), count);
        assert_int_equal(pulled(table_of(lazy, counter_spec()), 1), 1);
    }
    assert_ok(psd_close(lazy));
    assert_ok(psd_close(eager));
    assert_ok(psd_close(writer));
}

static void counts_add_up_and_a_ctr_vector_is_created_once(void **state)
{
    rig *r = rig_start(*state, 1);
    psd_table_spec spec = {.size = sizeof spec, .width = WIDTH};
    psd_optimizer_defaults(PSD_CTR, &spec.optimizer);
    spec.initializer.a = 3;
    psd_client *clients[3];
    float own[WIDTH], rows[SAVED_FLOATS];
    for (size_t i = 0; i < 3; i++) {
        psd_table *table = table_of(clients[i] = open_client(sharing(r, PSD_MODE_SHARED)), spec);
        psd_gradient gradient = {.slots = &(psd_matrix){.data = (float[WIDTH]){20, 10, -20}}};
        assert_ok(pull_keys(table, &all_keys[1], 1, own, &gradient.ticket));
        psd_push_options options = {.size = sizeof options, .batch_size = 1};
        assert_ok(psd_push(table, &gradient, 1, &options, NULL));
        assert_ok(psd_get(table, &all_keys[1], 1, own, NULL, NULL));
    }
    for (size_t i = 0; i < 3; i++)
        assert_ok(psd_close(clients[i]));
    read_saved(r, NULL, rows);
    assert_close(rows + WIDTH, (float[]){60, 30, 3.15F}, 3);
    assert_true(own[3] > 0 && fabsf(rows[WIDTH + 3] / own[3] - 1) < 1e-5F);
    assert_close(rows + (size_t)KEYS * WIDTH + 5, (float[]){0, 33, 3, 0, 1}, 5);
}

static void bases_stay_within_the_host_budget(void **state)
{
    rig *r = rig_start(*state, 1);
    psd_options options = sharing(r, PSD_MODE_SHARED);
    options.host_cache_bytes = 1 << 20;
    options.staleness = 1000000;
    psd_client *client = open_client(options);
    psd_table *table = table_of(client, counter_spec());
    psd_stats stats = {.size = sizeof stats};
    for (uint64_t step = 0; step < 300; step++) {
        uint64_t keys[KEYS];
        for (size_t i = 0; i < KEYS; i++)
            keys[i] = i ? step * KEYS + i : 0;
        assert_ok(push_keys(table, keys, KEYS, -1));
        assert_ok(psd_table_stats(table, &stats));
        assert_int_equal(stats.host_budget_bytes, options.host_cache_bytes);
        assert_in_range(stats.client_host_bytes, 1, stats.host_budget_bytes);
    }
    assert_int_equal(pulled(table, 0), 300);
    assert_ok(psd_close(client));
}

/* The process that a test kills. It has sent one update, and holds another. */
static int be_doomed(const char *servers, psd_mode mode)
{
    static rig r;
    support_format(r.servers, "%s", servers);
    psd_options options = sharing(&r, mode);
    options.rank = mode == PSD_MODE_SYNCHRONOUS;
    options.ranks = options.rank + 1;
    psd_table *table = table_of(open_client(options), counter_spec());
    assert_ok(push_keys(table, all_keys, 1, -1));
    assert_ok(psd_flush(table));
    assert_ok(push_keys(table, all_keys, 1, -1));
    return raise(SIGKILL);
}

static pid_t crash_a_trainer(const rig *r, psd_mode mode)
{
    support_path number;
    pid_t pid = support_spawn(
        (const char *const[]){program, r->servers, support_format(number, "%d", mode), NULL}, NULL);
    assert_int_equal(support_reap(pid, 0), 128 + SIGKILL);
    return pid;
}

static void trainers_come_and_go(void **state)
{
    rig *r = *state;
    rig_plan(r, 1);
    r->nodes[0].options.lease_ms = 1000;
    node_start(&r->nodes[0]);
    crash_a_trainer(r, PSD_MODE_SHARED);
    support_sleep_us(1100000);
    psd_client *stayer = open_client(sharing(r, PSD_MODE_DIRECT));
    psd_table *table = table_of(stayer, counter_spec());
    assert_int_equal(pulled(table, 0), 1);

    psd_client *quitter = open_client(sharing(r, PSD_MODE_DIRECT));
    add_one(quitter, table_of(quitter, counter_spec()), 0);
    psd_abandon(quitter);
    psd_options options = options_for(r);
    assert_code(psd_open(&options, &quitter), PSD_EBUSY);
    assert_int_equal(pulled(table, 0), 2);
    assert_ok(psd_close(stayer));

    quitter = open_client(sharing(r, PSD_MODE_DIRECT));
    add_one(quitter, table_of(quitter, counter_spec()), 0);
    psd_abandon(quitter);
    stayer = open_client(sharing(r, PSD_MODE_SHARED));
    assert_int_equal(pulled(table_of(stayer, counter_spec()), 0), 2);
    assert_ok(psd_close(stayer));
}

static void a_dead_or_missing_rank_is_named(void **state)
{
    rig *r = rig_start(*state, 2);
    support_path name;
    psd_options options = sharing(r, PSD_MODE_SYNCHRONOUS);
    options.ranks = 2;
    psd_client *client = open_client(options);
    support_format(name, "(pid %d ", crash_a_trainer(r, PSD_MODE_SYNCHRONOUS));
    assert_fails(psd_step(client, 1, NULL, 0), PSD_ESTALE, name);
    assert_non_null(strstr(psd_last_error(), "rank 1"));
    psd_abandon(client);

    options.timeout_ms = 1000;
    client = open_client(options);
    assert_fails(psd_step(client, 1, NULL, 0), PSD_ETIMEDOUT, "rank 1");
    psd_abandon(client);
}

static void a_restart_keeps_the_gradients_of_a_step(void **state)
{
    rig *r = rig_start(*state, 1);
    psd_client *client = open_client(sharing(r, PSD_MODE_SYNCHRONOUS));
    psd_table *table = table_of(client, counter_spec());
    add_one(client, table, 1);
    assert_ok(push_keys(table, &all_keys[1], 1, -1));
    assert_int_equal(pulled(table, 1), 1);
    node_stop(&r->nodes[0]);
    node_start(&r->nodes[0]);
    add_one(client, table, 1);
    assert_int_equal(pulled(table, 1), 3);
    assert_ok(psd_close(client));
}

static int count_checkpoint(void *count, const psd_checkpoint_info *info)
{
    *(unsigned *)count += info->step > 0;
    return 0;
}

static void checkpoints_come_by_themselves(void **state)
{
    rig *r = rig_start(*state, 2);
    for (psd_mode mode = PSD_MODE_SHARED; mode <= PSD_MODE_SYNCHRONOUS; mode++) {
        support_path job;
        psd_options options = sharing(r, mode);
        options.job = support_format(job, "mode %d", mode);
        options.checkpoint_interval_ms = 20;
        psd_client *idle = mode == PSD_MODE_SYNCHRONOUS ? NULL : open_client(options);
        psd_client *client = open_client(options);
        psd_table *table = table_of(client, counter_spec());
        unsigned count = 0;
        assert_soon((add_one(client, table, 0),
                     psd_checkpoint_list(client, count_checkpoint, &count), count));
        psd_abandon(client);
        psd_abandon(idle);
        client = open_client(options);
        assert_true(step_of(client) > 0);
        assert_int_equal(pulled(table_of(client, counter_spec()), 0), step_of(client));
        assert_ok(psd_close(client));
    }
}

static atomic_bool enough;

/* At any moment the counts fall from the first key to the last, by 1 at most. */
static void *count_in_order(void *table)
{
    for (size_t i = 0; !enough; i = (i + 1) % BATCH)
        if (push_keys(table, &all_keys[i], 1, -1) < 0)
            return table;
    return NULL;
}

static void a_checkpoint_under_writes_shows_one_moment(void **state)
{
    rig *r = rig_start(*state, 3);
    psd_client *writer = open_client(sharing(r, PSD_MODE_DIRECT));
    psd_client *saver = open_client(sharing(r, PSD_MODE_DIRECT));
    pthread_t thread;
    float rows[SAVED_FLOATS] = {0};
    assert_int_equal(
        pthread_create(&thread, NULL, count_in_order, table_of(writer, counter_spec())), 0);
    unsigned torn = 0;
    for (unsigned round = 0; round < 8 || rows[0] < 2; round++) {
        assert_ok(psd_checkpoint(saver, NULL));
        read_saved(r, NULL, rows);
        for (size_t i = WIDTH; i < (size_t)BATCH * WIDTH; i += WIDTH)
            torn += rows[i] > rows[i - WIDTH] || rows[i] < rows[0] - 1;
    }
    enough = true;
    void *failed;
    pthread_join(thread, &failed);
    assert_null(failed);
    assert_int_equal(torn, 0);
    assert_ok(psd_close(saver));
    assert_ok(psd_close(writer));
}

static void a_refused_write_is_never_sent_again(void **state)
{
    rig *r = *state;
    rig_plan(r, 1);
    r->nodes[0].options.max_memory = 8 << 20;
    node_start(&r->nodes[0]);
    psd_client *stayer = open_client(sharing(r, PSD_MODE_DIRECT));
    psd_client *client = open_client(sharing(r, PSD_MODE_SHARED));
    psd_table *table = table_of(client, counter_spec());
    add_one(client, table, 0);
    assert_ok(psd_flush(table));
    assert_code(set_rows(open_table(stayer, "filler"), 0, 1000000, 1), PSD_EFULL);
    assert_ok(push_keys(table, all_keys, KEYS, -1));
    assert_fails(psd_flush(table), PSD_EFULL, "max_memory");
    assert_fails(psd_flush(table), PSD_ESTALE, "max_memory");
    assert_code(psd_close(client), PSD_ESTALE);
    assert_int_equal(pulled(table_of(stayer, counter_spec()), 0), 1);
    psd_abandon(stayer);
}

static psd_dense_spec dense_spec(const float *initial, uint32_t send_every)
{
    return (psd_dense_spec){sizeof(psd_dense_spec), DENSE, counter_spec().optimizer, initial,
                            send_every};
}

static void assert_dense(psd_table *table, float times)
{
    float values[DENSE + 1] = {[DENSE] = -7};
    assert_ok(psd_dense_pull(table, values, NULL));
    for (size_t i = 0; i <= DENSE; i++)
        assert_exactly(values[i], i < DENSE ? times * (float)i : -7);
}

static void dense_arrays_are_shared_and_saved(void **state)
{
    rig *r = rig_start(*state, 2);
    float ramp[DENSE];
    for (size_t i = 0; i < DENSE; i++)
        ramp[i] = (float)i;
    psd_client *eager = open_client(sharing(r, PSD_MODE_SHARED));
    psd_client *local = open_client(sharing(r, PSD_MODE_DIRECT));
    psd_table *each_push, *every_other;
    psd_dense_spec spec = dense_spec(ramp, 0);
    assert_ok(psd_dense_open(eager, "w", &spec, &each_push));
    assert_ok(psd_dense_push(each_push, ramp,
                             &(psd_push_options){sizeof(psd_push_options), .scale = -9}, NULL));
    spec.send_every = 2;
    assert_ok(psd_dense_open(local, "w", &spec, &every_other));
    for (int step = 1; step <= 2; step++) {
        assert_dense(each_push, 10);
        assert_ok(psd_dense_push(every_other, ramp, NULL, NULL));
        assert_dense(every_other, (float)(10 - step));
        assert_ok(psd_step(local, step, NULL, 0));
    }
    assert_dense(each_push, 8);
    assert_fails(psd_dense_open(eager, "w", &spec, &every_other), PSD_EINVAL, "send_every");
    spec.count--;
    assert_fails(psd_dense_open(eager, "w", &spec, &every_other), PSD_EMISMATCH, "length");
    assert_ok(psd_close(eager));
    assert_ok(psd_close(local));

    const psd_mode modes[] = {PSD_MODE_SYNCHRONOUS, PSD_MODE_EXCLUSIVE, PSD_MODE_READ_ONLY};
    for (size_t i = 0; i < 3; i++) {
        psd_client *client = open_client(sharing(r, modes[i]));
        spec = dense_spec(NULL, 0);
        assert_ok(psd_dense_open(client, "w", &spec, &each_push));
        assert_dense(each_push, (float)(8 - i));
        assert_code(psd_dense_push(each_push, ramp, NULL, NULL), i < 2 ? 0 : PSD_EREADONLY);
        assert_ok(psd_close(client));
    }
}

static void what_cannot_be_shared_is_refused(void **state)
{
    rig *r = rig_start(*state, 1);
    psd_options options = sharing(r, PSD_MODE_SHARED);
    psd_client *client = open_client(options);
    psd_table_spec spec = small_spec();
    psd_table *table;
    psd_optimizer_defaults(PSD_ADAM, &spec.optimizer);
    assert_fails(psd_table_open(client, "t", &spec, &table), PSD_EINVAL, "adam");
    assert_code(psd_table_open(client, "t", NULL, &table), PSD_ENOTFOUND);
    assert_fails(psd_checkpoint_restore(client, NULL), PSD_EINVAL, "exclusive");
    assert_ok(psd_close(client));
    options.ranks = 2;
    assert_fails(psd_open(&options, &client), PSD_EINVAL, "no ranks");
    options = sharing(r, PSD_MODE_DIRECT);
    options.staleness = 2;
    assert_fails(psd_open(&options, &client), PSD_EINVAL, "staleness");
    options = sharing(r, PSD_MODE_READ_ONLY);
    options.max_age_ms = 2;
    assert_fails(psd_open(&options, &client), PSD_EINVAL, "max_age_ms");
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(no_update_is_lost_or_repeated),
        RIG_TEST(every_mode_computes_what_one_trainer_does),
        RIG_TEST(shared_rows_are_never_staler_than_the_bound),
        RIG_TEST(a_live_reader_keeps_to_its_bound),
        RIG_TEST(counts_add_up_and_a_ctr_vector_is_created_once),
        RIG_TEST(bases_stay_within_the_host_budget),
        RIG_TEST(trainers_come_and_go),
        RIG_TEST(a_dead_or_missing_rank_is_named),
        RIG_TEST(a_restart_keeps_the_gradients_of_a_step),
        RIG_TEST(checkpoints_come_by_themselves),
        RIG_TEST(a_checkpoint_under_writes_shows_one_moment),
        RIG_TEST(a_refused_write_is_never_sent_again),
        RIG_TEST(dense_arrays_are_shared_and_saved),
        RIG_TEST(what_cannot_be_shared_is_refused),
    };
    program = argv[0];
    for (size_t i = 0; i < KEYS; i++)
        all_keys[i] = i;
    if (argc == 3)
        return be_doomed(argv[1], (psd_mode)strtol(argv[2], NULL, 10));
    return cmocka_run_group_tests(tests, NULL, NULL);
}
