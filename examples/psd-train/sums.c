#include "sums.h"

void sums_on_cpu(const sums *s, bool training)
{
    for (size_t example = 0; example < s->examples; example++) {
        for (size_t component = 0; component < s->width; component++)
            sum_component(s, example, component);
        sum_example(s, example);
        for (size_t field = 0; training && field < s->fields; field++)
            write_gradient(s, example, field);
    }
    if (!training)
        return;
    float lanes[BIAS_LANES];
    for (size_t lane = 0; lane < BIAS_LANES; lane++)
        lanes[lane] = sum_every(s->errors, lane, s->examples, BIAS_LANES);
    *s->bias = sum_every(lanes, 0, BIAS_LANES, 1);
}

#ifndef TRAIN_CUDA
const char *sums_on_gpu(const sums *s, bool training, int gpu)
{
    (void)s, (void)training, (void)gpu;
    return "this psd-train was built without CUDA; pass --device cpu";
}
#endif
