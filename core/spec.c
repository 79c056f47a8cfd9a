#include "core/spec.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "core/error.h"
#include "core/row.h"

enum {
    ADAGRADS = 1U << PSD_ADAGRAD | 1U << PSD_ROWWISE_ADAGRAD,
    ADAM = 1U << PSD_ADAM,
    CTR = 1U << PSD_CTR,
};

#define SETTING(member, kinds, min, max)                                                           \
    {                                                                                              \
#member, offsetof(psd_optimizer, member), kinds, min, max                                  \
    }

const psd_setting psd_settings[] = {
    SETTING(rate, 1U << PSD_SGD | ADAGRADS | ADAM, 0, FLT_MAX),
    SETTING(epsilon, ADAGRADS | ADAM, FLT_MIN, FLT_MAX),
    SETTING(initial_accumulator, ADAGRADS, 0, FLT_MAX),
    SETTING(rate_decay, ADAGRADS, 0, FLT_MAX),
    SETTING(beta1, ADAM, 0, 1 - FLT_EPSILON),
    SETTING(beta2, ADAM, 0, 1 - FLT_EPSILON),
    SETTING(ctr.nonclick_weight, CTR, -FLT_MAX, FLT_MAX),
    SETTING(ctr.click_weight, CTR, -FLT_MAX, FLT_MAX),
    SETTING(ctr.threshold, CTR, -FLT_MAX, FLT_MAX),
    SETTING(ctr.vector_range, CTR, 0, FLT_MAX),
    SETTING(ctr.scalar.rate, CTR, 0, FLT_MAX),
    SETTING(ctr.scalar.initial_g2sum, CTR, FLT_MIN, FLT_MAX),
    SETTING(ctr.scalar.min, CTR, -FLT_MAX, FLT_MAX),
    SETTING(ctr.scalar.max, CTR, -FLT_MAX, FLT_MAX),
    SETTING(ctr.vector.rate, CTR, 0, FLT_MAX),
    SETTING(ctr.vector.initial_g2sum, CTR, FLT_MIN, FLT_MAX),
    SETTING(ctr.vector.min, CTR, -FLT_MAX, FLT_MAX),
    SETTING(ctr.vector.max, CTR, -FLT_MAX, FLT_MAX),
};
const size_t psd_setting_count = PSD_COUNT_OF(psd_settings);

static const struct {
    const char *name;
    psd_optimizer defaults;
} optimizers[] = {
    [PSD_SGD] = {"sgd", {.rate = 0.001}},
    [PSD_ADAGRAD] = {"adagrad", {.rate = 0.01, .epsilon = 1e-10}},
    [PSD_ROWWISE_ADAGRAD] = {"rowwise-adagrad", {.rate = 0.01, .epsilon = 1e-8}},
    [PSD_ADAM] = {"adam", {.rate = 0.001, .epsilon = 1e-8, .beta1 = 0.9, .beta2 = 0.999}},
    [PSD_CTR] = {"ctr",
                 {.ctr = {.nonclick_weight = 0.1,
                          .click_weight = 1,
                          .threshold = 10,
                          .vector_range = 1e-4,
                          .scalar = {.rate = 0.05, .initial_g2sum = 3, .min = -10, .max = 10},
                          .vector = {.rate = 0.05, .initial_g2sum = 3, .min = -10, .max = 10}}}},
};

double *psd_setting_in(const psd_optimizer *optimizer, const psd_setting *setting)
{
    return (double *)((const char *)optimizer + setting->offset);
}

const char *psd_optimizer_name(psd_optimizer_kind kind)
{
    return (size_t)kind < PSD_COUNT_OF(optimizers) ? optimizers[kind].name : NULL;
}

const char *psd_initializer_name(psd_initializer_kind kind)
{
    static const char *const names[] = {"constant", "uniform", "normal"};
    return (size_t)kind < PSD_COUNT_OF(names) ? names[kind] : NULL;
}

static int check_kind(psd_optimizer_kind kind)
{
    return psd_optimizer_name(kind) ? 0 : psd_fail(PSD_EINVAL, "%d is not an optimizer", (int)kind);
}

int psd_optimizer_defaults(psd_optimizer_kind kind, psd_optimizer *optimizer)
{
    PSD_TRY(check_kind(kind));
    if (!optimizer)
        return psd_fail(PSD_EINVAL, "the optimizer to fill is NULL");
    *optimizer = optimizers[kind].defaults;
    optimizer->kind = kind;
    return 0;
}

uint32_t psd_state_width(const psd_table_spec *spec)
{
    return psd_layout_of(spec->optimizer.kind, spec->width).state_width;
}

static int check_optimizer(const psd_optimizer *optimizer)
{
    PSD_TRY(check_kind(optimizer->kind));
    const char *name = psd_optimizer_name(optimizer->kind);
    for (const psd_setting *s = psd_settings; s < psd_settings + psd_setting_count; s++) {
        double value = *psd_setting_in(optimizer, s);
        bool used = s->kinds >> optimizer->kind & 1;
        if (!used && value != 0)
            return psd_fail(PSD_EINVAL, "the %s optimizer has no setting %s", name, s->name);
        if (used && !(value >= s->min && value <= s->max))
            return psd_fail(PSD_EINVAL, "%s of the %s optimizer is %g, and must be from %g to %g",
                            s->name, name, value, s->min, s->max);
    }
    if (optimizer->ctr.scalar.min > optimizer->ctr.scalar.max ||
        optimizer->ctr.vector.min > optimizer->ctr.vector.max)
        return psd_fail(PSD_EINVAL, "a min of the ctr optimizer is above its max");
    return 0;
}

static int check_initializer(psd_initializer init)
{
    if (!psd_initializer_name(init.kind))
        return psd_fail(PSD_EINVAL, "%d is not an initializer", (int)init.kind);
    if (!isfinite(init.b - init.a))
        return psd_fail(PSD_EINVAL, "the initializer's parameters are not finite");
    if (init.kind == PSD_INIT_CONSTANT && init.b != 0)
        return psd_fail(PSD_EINVAL, "the constant initializer takes one parameter, but b is set");
    if (init.kind == PSD_INIT_UNIFORM && init.a > init.b)
        return psd_fail(PSD_EINVAL, "the uniform initializer's range, %g to %g, is reversed",
                        init.a, init.b);
    if (init.kind == PSD_INIT_NORMAL && init.b < 0)
        return psd_fail(PSD_EINVAL, "the normal initializer's deviation, %g, is negative", init.b);
    return 0;
}

int psd_spec_check(psd_table_spec *spec)
{
    if (spec->width < 1 || spec->width > PSD_MAX_WIDTH)
        return psd_fail(PSD_EINVAL, "the width is %u, and must be from 1 to %d", spec->width,
                        PSD_MAX_WIDTH);
    PSD_TRY(check_optimizer(&spec->optimizer));
    PSD_TRY(check_initializer(spec->initializer));
    if (spec->admit_after > PSD_MAX_ADMIT_AFTER)
        return psd_fail(PSD_EINVAL, "admit_after is %u, and must be at most %d", spec->admit_after,
                        PSD_MAX_ADMIT_AFTER);
    if (!spec->has_padding_key && spec->padding_key)
        return psd_fail(PSD_EINVAL, "padding_key is set, but has_padding_key is not");
    if (spec->optimizer.kind == PSD_CTR) {
        if (spec->width < PSD_CTR_VECTOR)
            return psd_fail(PSD_EINVAL, "a ctr table's width counts show, click and the scalar "
                                        "weight, so it is at least 3");
        if (spec->padding_key)
            return psd_fail(PSD_EINVAL, "a ctr table's padding key is 0");
        spec->has_padding_key = true;
    }
    spec->admit_after = PSD_MAX(spec->admit_after, 1);
    return 0;
}

int psd_spec_match(const char *table, const psd_table_spec *stored, const psd_table_spec *wanted)
{
#define DIFFERS(what, format, was, now)                                                            \
    psd_fail(PSD_EMISMATCH, "table \"%s\" has " what " " format ", not " format, table, was, now)
    const psd_initializer *had = &stored->initializer;
    const psd_initializer *asked = &wanted->initializer;
    if (stored->width != wanted->width)
        return DIFFERS("width", "%u", stored->width, wanted->width);
    if (stored->optimizer.kind != wanted->optimizer.kind)
        return DIFFERS("optimizer", "%s", psd_optimizer_name(stored->optimizer.kind),
                       psd_optimizer_name(wanted->optimizer.kind));
    if (stored->seed != wanted->seed)
        return DIFFERS("seed", "%" PRIu64, stored->seed, wanted->seed);
    if (had->kind != asked->kind || had->a != asked->a || had->b != asked->b)
        return psd_fail(PSD_EMISMATCH, "table \"%s\" has initializer %s(%g, %g), not %s(%g, %g)",
                        table, psd_initializer_name(had->kind), had->a, had->b,
                        psd_initializer_name(asked->kind), asked->a, asked->b);
    if (stored->optimizer.initial_accumulator != wanted->optimizer.initial_accumulator)
        return DIFFERS("initial_accumulator", "%g", stored->optimizer.initial_accumulator,
                       wanted->optimizer.initial_accumulator);
    if (stored->has_padding_key != wanted->has_padding_key)
        return DIFFERS("has_padding_key", "%d", stored->has_padding_key, wanted->has_padding_key);
    if (stored->padding_key != wanted->padding_key)
        return DIFFERS("padding key", "%" PRIu64, stored->padding_key, wanted->padding_key);
    if (stored->admit_after != wanted->admit_after)
        return DIFFERS("admit_after", "%u", stored->admit_after, wanted->admit_after);
    return 0;
#undef DIFFERS
}
