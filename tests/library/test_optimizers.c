/* Optimizers, initializers and admission, on cases worked out by hand. */
#include "tests/library/harness.h"

enum { CTR_WIDTH = 5, CTR_STATE = 5, CTR_SLOT = 3, CTR_KEY = 7 };

/* One key, with the rows of `occurrences` as its gradients. */
static void push_ctr(test_table table, const float *occurrences, size_t count, uint32_t batch_size)
{
    psd_matrix matrix = {.data = to_device(table.client, occurrences, count * CTR_WIDTH * 4)};
    psd_gradient gradient = {prefetch_keys(table, (uint64_t[]){CTR_KEY, CTR_KEY}, count), &matrix,
                             &(int32_t){CTR_SLOT}};
    psd_push_options options = {.size = sizeof options, .batch_size = batch_size};
    OK(psd_push(table.handle, &gradient, 1, &options, NULL));
}

/* Show, click, scalar and vector; slot, delta, both accumulators and whether the vector exists.
 * NAN stands for a random start. */
static void expect_ctr(test_table table, const double wanted[CTR_WIDTH + CTR_STATE])
{
    test_rows rows = get_rows(table, &(uint64_t){CTR_KEY}, 1);
    for (size_t i = 0; i < CTR_WIDTH + CTR_STATE; i++) {
        doing("float %zu of the row", i);
        float value = i < CTR_WIDTH ? rows.weights[i] : rows.state[i - CTR_WIDTH];
        if (isnan(wanted[i]))
            EXPECT(value > 0 && value <= 1e-4F);
        else
            NEAR(value, wanted[i], 1e-5 * fabs(wanted[i]));
    }
    SAME_FLOATS(pull_keys(table, &(uint64_t){CTR_KEY}, 1), rows.weights, CTR_WIDTH);
}

static test_table ctr_table(const float *weights, const float *state)
{
    psd_table_spec spec = spec_of(PSD_CTR, CTR_WIDTH);
    spec.initializer = (psd_initializer){PSD_INIT_CONSTANT, 0, 0};
    test_table table = open_table(OPEN_CLIENT(), "t", spec);
    if (weights)
        OK(psd_set(table.handle, &(uint64_t){CTR_KEY}, 1, weights, state));
    return table;
}

TEST(ctr_sums_duplicates_and_steps_by_the_old_accumulator)
{
    test_table table = ctr_table(NULL, NULL);
    push_ctr(table, (float[]){1, 1, -0.1F, 1, 1, 1, 0, 0.025F, 1, 1}, 2, 4);
    expect_ctr(table, (double[]){2, 1, 0.0075, 0, 0, CTR_SLOT, 1.1, 0.0225, 0, 0});
    push_ctr(table, (float[]){1, 0, 0.2F, 1, 1}, 1, 4);
    expect_ctr(table, (double[]){3, 1, -0.0323508385, 0, 0, CTR_SLOT, 1.2, 0.6625, 0, 0});
}

TEST(ctr_creates_the_vector_exactly_at_the_threshold)
{
    test_table table = ctr_table((float[]){9, 9, 0.5F, 0, 0}, (float[]){0, 0, 1, 0, 0});
    push_ctr(table, (float[]){1, 1, -0.25F, 1, 1}, 1, 2);
    expect_ctr(table, (double[]){10, 10, 0.5216506351, NAN, NAN, CTR_SLOT, 1, 1.25, 0, 1});
}

TEST(ctr_steps_and_clamps_the_vector)
{
    test_table table = ctr_table((float[]){20, 10, -0.2F, 9.99F, -0.5F}, (float[]){0, 1, 9, 1, 1});
    push_ctr(table, (float[]){1, 1, 0.5F, -1, 0.25F, 1, 0, 0.25F, -0.5F, 0.5F}, 2, 2);
    expect_ctr(table,
               (double[]){22, 11, -0.21875, 10, -0.5324759526, CTR_SLOT, 2.1, 9.5625, 2.40625, 1});
}

TEST(ctr_pads_with_zero_and_survives_a_push_without_shows)
{
    test_table table = ctr_table(NULL, NULL);
    PUSH_KEYS(table, &(uint64_t){0}, 1, filled(CTR_WIDTH, 1));
    SAME_FLOATS(pull_keys(table, &(uint64_t){0}, 1), filled(CTR_WIDTH, 0), CTR_WIDTH);
    EQUAL(row_count(table), 0);
    push_ctr(table, (float[]){0, 0, 1, 1, 1}, 1, 1);
    test_rows rows = get_rows(table, &(uint64_t){CTR_KEY}, 1);
    for (size_t i = 0; i < CTR_WIDTH; i++)
        EXPECT(isfinite(rows.weights[i]) && isfinite(rows.state[i]));
}

static const float *first_weights(psd_client *client, psd_initializer initializer, uint64_t seed,
                                  size_t count)
{
    enum { WIDTH = 10 };
    psd_table_spec spec = spec_of(PSD_SGD, WIDTH);
    spec.initializer = initializer;
    spec.seed = seed;
    float *weights = pull_keys(open_table(client, "t", spec), key_range(0, count), count / WIDTH);
    OK(psd_table_drop(client, "t"));
    return weights;
}

static double moment(const float *values, size_t count, double centre, int power)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += pow(values[i] - centre, power);
    return sum / (double)count;
}

TEST(initializers_have_their_distributions_and_the_cpu_bits)
{
    enum { COUNT = 100000 };
    const psd_initializer uniform = {PSD_INIT_UNIFORM, -1, 3};
    const psd_initializer normal = {PSD_INIT_NORMAL, 1, 2};
    psd_client *client = OPEN_CLIENT();
    psd_client *cpu = OPEN_CLIENT(.job = "other", .device = "cpu", .threads = 1);
    SAME_FLOATS(first_weights(client, (psd_initializer){PSD_INIT_CONSTANT, 0.5F, 0}, 1, COUNT),
                filled(COUNT, 0.5F), COUNT);

    const float *values = first_weights(client, uniform, 1, COUNT);
    SAME_FLOATS(values, first_weights(cpu, uniform, 1, COUNT), COUNT);
    EXPECT(values[0] != first_weights(client, uniform, 2, COUNT)[0]);
    for (size_t i = 0; i < COUNT; i++)
        EXPECT(values[i] >= -1 && values[i] <= 3);
    NEAR(moment(values, COUNT, 0, 1), 1, 0.02);
    NEAR(moment(values, COUNT, 1, 2), 16 / 12.0, 0.02);

    values = first_weights(client, normal, 1, COUNT);
    SAME_FLOATS(values, first_weights(cpu, normal, 1, COUNT), COUNT);
    NEAR(moment(values, COUNT, 0, 1), 1, 0.03);
    NEAR(moment(values, COUNT, 1, 2), 4, 0.1);
    NEAR(moment(values, COUNT, 1, 4), 3 * 16, 2);
}

static uint64_t digest_after_training(psd_client *client, psd_table_spec spec)
{
    enum { KEYS = 20 };
    test_table table = open_table(client, "t", spec);
    for (uint64_t push = 0; push < 16; push++) {
        float *gradients = random_floats(KEYS * spec.width, push);
        for (size_t key = 0; spec.optimizer.kind == PSD_CTR && key < KEYS; key++) {
            gradients[key * spec.width] = 2;
            gradients[key * spec.width + 1] = 1;
        }
        PUSH_KEYS(table, key_range(1, KEYS), KEYS, gradients);
    }
    uint64_t digest = digest_of(table);
    OK(psd_table_drop(client, "t"));
    return digest;
}

TEST(every_optimizer_setting_changes_the_result_or_is_refused)
{
#define SETTING(member, value)                                                                     \
    {                                                                                              \
#member, offsetof(psd_optimizer, member), value                                            \
    }
    static const struct {
        const char *name;
        size_t offset;
        double value;
    } settings[] = {
        SETTING(rate, 0.3),
        SETTING(epsilon, 0.1),
        SETTING(initial_accumulator, 1),
        SETTING(rate_decay, 0.5),
        SETTING(beta1, 0.5),
        SETTING(beta2, 0.5),
        SETTING(ctr.nonclick_weight, 0.5),
        SETTING(ctr.click_weight, 2),
        SETTING(ctr.threshold, 3),
        SETTING(ctr.vector_range, 0.1),
        SETTING(ctr.scalar.rate, 0.2),
        SETTING(ctr.scalar.initial_g2sum, 1),
        SETTING(ctr.scalar.min, -0.01),
        SETTING(ctr.scalar.max, 0.01),
        SETTING(ctr.vector.rate, 0.2),
        SETTING(ctr.vector.initial_g2sum, 1),
        SETTING(ctr.vector.min, -0.01),
        SETTING(ctr.vector.max, 0.01),
    };
    static const size_t accepted[] = {[PSD_SGD] = 1,
                                      [PSD_ADAGRAD] = 4,
                                      [PSD_ROWWISE_ADAGRAD] = 4,
                                      [PSD_ADAM] = 4,
                                      [PSD_CTR] = 12};
    psd_client *client = OPEN_CLIENT();
    for (psd_optimizer_kind kind = PSD_SGD; kind <= PSD_CTR; kind++) {
        uint64_t plain = digest_after_training(client, spec_of(kind, 6));
        size_t effective = 0;
        for (size_t i = 0; i < COUNT_OF(settings); i++) {
            doing("%s of optimizer %d", settings[i].name, kind);
            psd_table_spec spec = spec_of(kind, 6);
            *(double *)((char *)&spec.optimizer + settings[i].offset) = settings[i].value;
            int code = psd_table_open(client, "t", &spec, &(psd_table *){NULL});
            if (code)
                REFUSED(PSD_EINVAL, settings[i].name, code);
            else
                effective += digest_after_training(client, spec) != plain;
        }
        EQUAL(effective, accepted[kind]);
    }
}

TEST(new_settings_apply_to_later_pushes_only)
{
    test_table table = open_table(OPEN_CLIENT(), "t", counter_spec(1));
    const uint64_t key = 1;
    psd_ticket early = prefetch_keys(table, &key, 1);
    PUSH_KEYS(table, &key, 1, filled(1, -1));
    OK(psd_table_set_rate(table.handle, 10));
    OK(try_push_ticket(table, early, filled(1, -1), 1));
    OK(psd_table_set_optimizer(table.handle, &(psd_optimizer){.kind = PSD_SGD, .rate = 100}));
    PUSH_KEYS(table, &key, 1, filled(1, -1));
    psd_optimizer adam = spec_of(PSD_ADAM, 1).optimizer;
    EXPECT(psd_table_set_optimizer(table.handle, &adam) < 0);
    REFUSED(PSD_EINVAL, "rate", psd_table_set_rate(table.handle, NAN));
    REFUSED(PSD_EINVAL, "rate", psd_table_set_rate(table.handle, -1));
    PUSH_KEYS(table, &key, 1, filled(1, -1));
    NEAR(get_rows(table, &key, 1).weights[0], 211, 0);
}

TEST(admission_counts_survive_eviction_and_a_checkpoint)
{
    enum { KEYS = 10 };
    psd_table_spec spec = counter_spec(1);
    spec.initializer.a = 5;
    spec.admit_after = 3;
    const uint64_t *keys = key_range(0, KEYS);
    for (size_t push = 1; push <= 4; push++) {
        doing("push %zu", push);
        psd_client *client = OPEN_CLIENT();
        test_table table = open_table(client, "t", spec);
        OK(psd_table_limit_cache(table.handle, KEYS, KEYS));
        PUSH_KEYS(table, keys, KEYS, filled(KEYS, -1));
        for (size_t other = 1; other <= 3; other++)
            pull_keys(table, key_range(other * 100, KEYS), KEYS);
        float learned = push < 3 ? 5 : 3 + (float)push;
        SAME_FLOATS(pull_keys(table, keys, KEYS), filled(KEYS, learned), KEYS);
        SAME_FLOATS(evaluate_keys(table, keys, KEYS), filled(KEYS, push < 3 ? 0 : learned), KEYS);
        EQUAL(dump_of(table).count, push < 3 ? 0 : KEYS);
        OK(close_client(client));
    }
}

/* A GPU has loops of its own for these widths, which need aligned gradients. */
TEST(the_alignment_of_gradients_changes_no_bit)
{
    enum { COUNT = 600, KEYS = 40 };
    static const uint32_t widths[] = {8, 16, 32, 64, 128, 256};
    psd_client *client = OPEN_CLIENT();
    uint64_t *keys = NEW(uint64_t, COUNT);
    for (size_t i = 0; i < COUNT; i++)
        keys[i] = i % 2 ? 1 : 1 + i * i % KEYS;
    for (size_t round = 0; round < 5 * COUNT_OF(widths); round++) {
        const size_t width = widths[round / 5];
        psd_table_spec spec = spec_of((psd_optimizer_kind)(round % 5), (uint32_t)width);
        spec.optimizer.ctr.threshold = 0;
        doing("optimizer %d, width %zu", spec.optimizer.kind, width);
        float *gradients = random_floats(COUNT * width + 1, round);
        for (size_t i = 0; i < COUNT; i++)
            gradients[1 + i * width] = 1; /* a CTR row's show */
        uint64_t digests[2];
        for (size_t shift = 0; shift < 2; shift++) {
            test_table table = open_table(client, "t", spec);
            float *copy = to_device(client, gradients + 1 - shift, (COUNT * width + shift) * 4);
            psd_push_options options = {sizeof options,
                                        .batch_size = spec.optimizer.kind == PSD_CTR};
            for (size_t push = 0; push < 3; push++) {
                psd_gradient gradient = {prefetch_keys(table, keys, COUNT),
                                         &(psd_matrix){.data = copy + shift}, NULL};
                OK(psd_push(table.handle, &gradient, 1, &options, NULL));
            }
            digests[shift] = digest_of(table);
            OK(psd_table_drop(client, "t"));
        }
        EQUAL(digests[1], digests[0]);
    }
}

TEST(a_non_finite_gradient_never_reaches_a_row)
{
    enum { KEYS = 6, COUNT = KEYS + 3000 };
    static const uint32_t widths[] = {4, 37, 260};
    psd_client *client = OPEN_CLIENT();
    for (size_t round = 0; round < 5 * COUNT_OF(widths); round++) {
        psd_optimizer_kind kind = (psd_optimizer_kind)(round % 5);
        size_t width = widths[round / 5];
        doing("optimizer %d, width %zu", kind, width);
        psd_table_spec spec = spec_of(kind, (uint32_t)width);
        spec.optimizer.ctr.threshold = 0;
        test_table table = open_table(client, "t", spec);
        uint64_t *keys = key_range(1, COUNT);
        for (size_t i = KEYS; i < COUNT; i++)
            keys[i] = KEYS;
        float *gradients = filled(COUNT * width, 1);
        PUSH_KEYS(table, keys, KEYS, gradients);
        test_rows before = get_rows(table, keys, KEYS);

        /* Every second key is spoilt, the last by one of its many occurrences. */
        gradients[2 * width - 1] = NAN;
        gradients[3 * width] = -INFINITY;
        gradients[(COUNT - 7) * width + 2] = INFINITY;
        PUSH_KEYS(table, keys, COUNT, gradients);
        REFUSED(PSD_ENONFINITE, "finite", psd_flush(table.handle));
        OK(psd_flush(table.handle));
        EQUAL(stats_of(table).skipped_rows, KEYS / 2);
        test_rows after = get_rows(table, keys, KEYS);
        for (size_t key = 1; key < KEYS; key += 2) {
            size_t state = key * table.state_width;
            SAME_FLOATS(after.weights + key * width, before.weights + key * width, width);
            SAME_FLOATS(after.state + state, before.state + state, table.state_width);
            EXPECT(after.weights[key * width - 1] != before.weights[key * width - 1]);
        }
        OK(psd_table_drop(client, "t"));
    }
}

TEST(a_step_reports_skipped_rows_and_still_counts)
{
    psd_client *client = OPEN_CLIENT();
    test_table table = open_table(client, "t", counter_spec(1));
    PUSH_KEYS(table, key_range(1, 1), 1, filled(1, NAN));
    NEAR(pull_keys(table, key_range(1, 1), 1)[0], 0, 0);
    REFUSED(PSD_ENONFINITE, "finite", psd_step(client, 1, NULL, 0));
    OK(psd_step(client, 2, NULL, 0));
}
