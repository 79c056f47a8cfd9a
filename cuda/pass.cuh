/* pass.cuh: what pooling and the update share: the caller's matrices, and four columns at a time.
 *
 * Both kernels have a PLAIN form, for an unscaled batch whose matrices are aligned and evenly
 * spaced. It only leaves out tests, and gives the same bits. */
#ifndef PSD_CUDA_PASS_CUH
#define PSD_CUDA_PASS_CUH

#include "cuda/device.cuh"

#define PSD_PASS_BLOCK 128
#define PSD_QUAD 4
#define PSD_LOADS 4 /* rows that a lane asks for before it adds the first */

struct psd_device_pass {
    psd_plan plan;
    uint8_t *rows;
    uint32_t stride, width, lane_bits, bag_bits;
    psd_layout layout;
    psd_port first_port;
    ptrdiff_t port_step; /* in floats */
    bool even;           /* or else the plan's ports hold them */
    bool aligned;
    /* If compact, a source's row is source * bag_quads + slot * slot_quads quads from the first,
     * modulo 2^32 and with a sign. */
    bool compact;
    uint32_t bag_quads, slot_quads;
};

static inline bool psd_pass_is_plain(const psd_device_pass *pass)
{
    return pass->even && pass->aligned && !pass->plan.scales;
}

static inline int psd_pass_prepare(psd_backend *backend, const psd_pass *from,
                                   psd_device_pass *pass)
{
    const psd_port *ports = from->ports;
    const uint32_t slots = from->head->slot_count;
    pass->plan = *from->plan;
    pass->rows = from->tier->rows;
    pass->stride = from->tier->stride;
    pass->layout = from->tier->layout;
    pass->width = pass->layout.width;
    pass->lane_bits = psd_lane_bits(pass->width);
    pass->bag_bits = from->head->bag_bits;
    pass->first_port = ports[0];
    const uintptr_t step = slots > 1 ? (uintptr_t)ports[1].data - (uintptr_t)ports[0].data : 0;
    pass->port_step = (ptrdiff_t)step / (ptrdiff_t)sizeof(float);
    pass->even = step % sizeof(float) == 0;
    uintptr_t bits = pass->width * sizeof(float);
    for (uint32_t s = 0; s < slots; s++) {
        bits |= (uintptr_t)ports[s].data | ports[s].stride * sizeof(float);
        pass->even &= (uintptr_t)ports[s].data == (uintptr_t)ports[0].data + s * step &&
                      ports[s].stride == ports[0].stride &&
                      ports[s].slot_id == ports[0].slot_id + (int32_t)s;
    }
    pass->aligned = bits % sizeof(float4) == 0;
    const int64_t slot_floats = (int64_t)ports[0].stride << pass->bag_bits;
    pass->compact = (double)slots * fabs((double)pass->port_step) + (double)slot_floats <
                    (double)INT32_MAX * PSD_QUAD;
    pass->bag_quads = ports[0].stride / PSD_QUAD;
    pass->slot_quads = (uint32_t)((pass->port_step - slot_floats) / PSD_QUAD);
    return pass->even ? 0
                      : PSD_CALL(backend, copy, pass->plan.ports, ports, slots * sizeof *ports,
                                 from->stream);
}

template <bool PLAIN>
static __device__ __forceinline__ psd_port psd_pass_port(const psd_device_pass &pass, uint32_t slot)
{
    if (!PLAIN && !pass.even)
        return pass.plan.ports[slot];
    return {pass.first_port.data + slot * pass.port_step, pass.first_port.stride,
            pass.first_port.slot_id + (int32_t)slot};
}

static __device__ __forceinline__ float *psd_pass_row(const psd_device_pass &pass, uint32_t place)
{
    return (float *)(pass.rows + (size_t)place * pass.stride);
}

/* The lanes of this thread's group. */
static __device__ __forceinline__ uint32_t psd_group_mask(uint32_t lanes)
{
    if (lanes == PSD_WARP)
        return PSD_WHOLE_WARP;
    return PSD_WHOLE_WARP >> (PSD_WARP - lanes) << (threadIdx.x % PSD_WARP & ~(lanes - 1));
}

struct __align__(16) psd_quad
{
    float at[PSD_QUAD];

    __device__ __forceinline__ void add(psd_quad term)
    {
        for (int i = 0; i < PSD_QUAD; i++)
            at[i] += term.at[i];
    }

    __device__ __forceinline__ psd_quad times(float scale) const
    {
        return {{at[0] * scale, at[1] * scale, at[2] * scale, at[3] * scale}};
    }
};

static __device__ __forceinline__ psd_quad psd_quad_of(float4 v)
{
    return {{v.x, v.y, v.z, v.w}};
}

static __device__ __forceinline__ float4 psd_float4_of(psd_quad q)
{
    return make_float4(q.at[0], q.at[1], q.at[2], q.at[3]);
}

/* Columns from `column` of a row of `width`. Those beyond it are zeros. */
static __device__ __forceinline__ psd_quad psd_quad_load(const float *row, uint32_t column,
                                                         uint32_t width, bool aligned)
{
    psd_quad quad = {};
    if (aligned && column < width)
        quad = psd_quad_of(*(const float4 *)(row + column));
    for (uint32_t i = 0; !aligned && i < PSD_QUAD; i++)
        if (column + i < width)
            quad.at[i] = row[column + i];
    return quad;
}

/* Nothing in the step reads it again, so it is marked to leave the cache first. */
static __device__ __forceinline__ void psd_quad_store(float *row, uint32_t column, uint32_t width,
                                                      bool aligned, psd_quad quad)
{
    if (aligned && column < width)
        __stcs((float4 *)(row + column), psd_float4_of(quad));
    for (uint32_t i = 0; !aligned && i < PSD_QUAD; i++)
        if (column + i < width)
            row[column + i] = quad.at[i];
}

#endif
