#include "core/optimizer.h"

#include "core/error.h"

static psd_ctr_rule ctr_rule_of(psd_ctr_part part)
{
    return (psd_ctr_rule){(float)part.rate, (float)part.initial_g2sum, (float)part.min,
                          (float)part.max};
}

static double rate_at(const psd_optimizer *optimizer, double push_number)
{
    if (optimizer->kind == PSD_ADAM)
        return optimizer->rate * sqrt(1 - pow(optimizer->beta2, push_number)) /
               (1 - pow(optimizer->beta1, push_number));
    return optimizer->rate / (1 + (push_number - 1) * optimizer->rate_decay);
}

int psd_rule_of(const psd_table_spec *spec, const psd_optimizer *optimizer, uint64_t push_number,
                uint64_t step, const psd_push_options *options, psd_rule *rule)
{
    bool ctr = optimizer->kind == PSD_CTR;
    if (ctr && !options->batch_size)
        return psd_fail(PSD_EINVAL, "a push to a ctr table needs batch_size in its options");
    if (!ctr && options->batch_size)
        return psd_fail(PSD_EINVAL, "only a push to a ctr table takes batch_size");
    if (!isfinite(options->scale))
        return psd_fail(PSD_EINVAL, "the scale of a push must be finite");
    float scale = options->scale == 0 ? 1 : options->scale;
    *rule = (psd_rule){
        .kind = optimizer->kind,
        .width = spec->width,
        .step = (uint32_t)step,
        .admit_after = spec->admit_after,
        .scale = ctr ? -(float)options->batch_size * scale : scale,
        .rate = (float)rate_at(optimizer, (double)push_number),
        .epsilon = (float)optimizer->epsilon,
        .gain1 = (float)(1 - optimizer->beta1),
        .gain2 = (float)(1 - optimizer->beta2),
        .nonclick_weight = (float)optimizer->ctr.nonclick_weight,
        .click_weight = (float)optimizer->ctr.click_weight,
        .threshold = (float)optimizer->ctr.threshold,
        .vector_range = (float)optimizer->ctr.vector_range,
        .scalar = ctr_rule_of(optimizer->ctr.scalar),
        .vector = ctr_rule_of(optimizer->ctr.vector),
        .seed = spec->seed,
    };
    return 0;
}

void psd_rule_keep_sums(psd_rule *rule)
{
    rule->counts = rule->kind == PSD_CTR ? PSD_CTR_SCALAR : 0;
    rule->row_floats = psd_row_floats(psd_layout_of(rule->kind, rule->width));
    rule->kind = PSD_SUMS;
}
