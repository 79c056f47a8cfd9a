/* The device's part in sharing a job, and parameter statistics. tests/server has the rest. */
#include "tests/library/harness.h"

enum { USES = 600, KEYS = 40 };

static test_rows train_alone(psd_mode mode, psd_table_spec spec)
{
    support_path job;
    psd_client *client =
        OPEN_CLIENT(.mode = mode,
                    .job = support_format(job, "%d-%d-%u", mode, spec.optimizer.kind, spec.width));
    test_table table = open_table(client, "t", spec);
    uint64_t *keys = NEW(uint64_t, USES);
    for (uint64_t step = 1, random = 1; step <= 5; step++) {
        float *gradients = random_floats((size_t)USES * spec.width, step);
        for (size_t i = 0; i < USES; i++) {
            keys[i] = i % 2 ? 1 : support_between(&random, 1, KEYS);
            if (spec.optimizer.kind == PSD_CTR)
                gradients[i * spec.width] = gradients[i * spec.width + 1] = 1;
        }
        psd_gradient gradient = {
            prefetch_keys(table, keys, USES),
            &(psd_matrix){.data = to_device(client, gradients, sizeof(float) * USES * spec.width)},
            NULL};
        psd_push_options options = {sizeof options, .scale = 0.5F};
        static const int32_t slot_id = 77;
        if (spec.optimizer.kind == PSD_CTR) {
            options.batch_size = 3;
            gradient.slot_ids = &slot_id;
        }
        OK(psd_push(table.handle, &gradient, 1, &options, NULL));
        OK(psd_step(client, step, NULL, 0));
    }
    test_rows rows = get_rows(table, key_range(1, KEYS), KEYS);
    abandon_client(client);
    return rows;
}

static void expect_close(const float *got, const float *wanted, size_t count)
{
    for (size_t i = 0; i < count; i++)
        NEAR(got[i], wanted[i], 1e-5 * fmax(1, fabsf(wanted[i])));
}

TEST(a_trainer_alone_gets_the_same_rows_in_every_mode)
{
    static const uint32_t widths[] = {5, 32, 130};
    psd_client *owner = OPEN_CLIENT(.job = "keeps the server running");
    for (psd_optimizer_kind kind = PSD_SGD; kind <= PSD_CTR; kind++) {
        psd_table_spec spec = spec_of(kind, widths[kind % COUNT_OF(widths)]);
        spec.admit_after = 9;
        test_rows wanted = train_alone(PSD_MODE_EXCLUSIVE, spec);
        for (psd_mode mode = PSD_MODE_SHARED + (kind == PSD_ADAM); mode <= PSD_MODE_DIRECT;
             mode++) {
            doing("optimizer %d in mode %d", kind, mode);
            test_rows got = train_alone(mode, spec);
            expect_close(got.weights, wanted.weights, (size_t)KEYS * spec.width);
            expect_close(got.state, wanted.state, (size_t)KEYS * psd_state_width(&spec));
        }
    }
    abandon_client(owner);
}

TEST(a_dense_array_learns_and_is_summarized)
{
    enum { COUNT = PSD_DENSE_CHUNK + 6 };
    psd_client *client = OPEN_CLIENT(.mode = PSD_MODE_DIRECT);
    psd_dense_spec spec = {sizeof spec, COUNT, .initial = filled(COUNT, 1)};
    OK(psd_optimizer_defaults(PSD_ADAGRAD, &spec.optimizer));
    spec.optimizer.rate = 4;
    psd_table *table;
    OK(psd_dense_open(client, "w", &spec, &table));
    float *drawn = filled(COUNT, 2);
    drawn[COUNT - 1] = -8;
    float *gradient = to_device(client, drawn, sizeof(float[COUNT]));
    float *values = device_memory(client, sizeof(float[COUNT]));
    OK(psd_dense_push(table, gradient, NULL, NULL));
    OK(psd_dense_pull(table, values, NULL));
    float *wanted = filled(COUNT, -3);
    wanted[COUNT - 1] = 5;
    SAME_FLOATS(to_host(client, values, sizeof(float[COUNT])), wanted, COUNT);

    psd_summary summary = {.size = sizeof summary};
    OK(psd_table_summarize(table, gradient, COUNT, NULL, &summary));
    EQUAL(summary.weights, COUNT);
    NEAR(summary.mean_value, 3 + 2.0 / COUNT, 1e-9);
    NEAR(summary.max_value, 5, 0);
    NEAR(summary.mean_gradient, 2 + 6.0 / COUNT, 1e-9);
    NEAR(summary.max_gradient, 8, 0);
    NEAR(summary.min_rate, 0.5, 0);
    NEAR(summary.mean_rate, 2 - 1.5 / COUNT, 1e-9);
    NEAR(summary.max_rate, 2, 0);
}

CPU_TEST(a_summary_has_each_optimizers_rate)
{
    static const float state[][8] = {
        {0}, {4, 4, 4, 16}, {4}, {9, 9, 9, 9, 4, 4, 4, 16}, {7, 7, 9, 45, 1}};
    const double adam = 0.001 * sqrt(0.001) / 0.1;
    const double ranges[][2] = {
        {0.001, 0.001}, {0.0025, 0.005}, {0.005, 0.005}, {adam / 4, adam / 2}, {0.0125, 0.025}};
    psd_client *client = OPEN_CLIENT(.job = "summaries");
    for (psd_optimizer_kind kind = PSD_SGD; kind <= PSD_CTR; kind++) {
        support_path name;
        psd_table_spec spec = {.size = sizeof spec, .width = 4};
        OK(psd_optimizer_defaults(kind, &spec.optimizer));
        test_table table = open_table(client, support_format(name, "%d", kind), spec);
        OK(psd_set(table.handle, key_range(1, 1), 1, (float[]){-9, 1, 2, -4}, state[kind]));
        psd_summary summary = {.size = sizeof summary};
        OK(psd_table_summarize(table.handle, NULL, 0, NULL, &summary));
        NEAR(summary.mean_value, kind == PSD_CTR ? 3 : 4, 0);
        NEAR(summary.min_rate, ranges[kind][0], 1e-8);
        NEAR(summary.max_rate, ranges[kind][1], 1e-8);
    }
}
