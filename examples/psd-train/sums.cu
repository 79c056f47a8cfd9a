/* sums.cu: the phases of sums.h as kernels. A warp takes an example through the first three. */
#include <cuda_runtime.h>

#include "sums.h"

#define WARP 32
#define WARPS_PER_BLOCK 4

static __global__ void examples_kernel(const sums s, bool training)
{
    const size_t example = (size_t)blockIdx.x * WARPS_PER_BLOCK + threadIdx.x / WARP;
    const unsigned lane = threadIdx.x % WARP;
    if (example >= s.examples) /* the whole warp leaves together */
        return;
    for (size_t component = lane; component < s.width; component += WARP)
        sum_component(&s, example, component);
    __syncwarp();
    if (lane == 0)
        sum_example(&s, example);
    __syncwarp();
    for (size_t field = lane; training && field < s.fields; field += WARP)
        write_gradient(&s, example, field);
}

static __global__ void bias_kernel(const sums s)
{
    __shared__ float lanes[BIAS_LANES];
    lanes[threadIdx.x] = sum_every(s.errors, threadIdx.x, s.examples, BIAS_LANES);
    __syncthreads();
    if (threadIdx.x == 0)
        *s.bias = sum_every(lanes, 0, BIAS_LANES, 1);
}

const char *sums_on_gpu(const sums *s, bool training, int gpu)
{
    cudaError_t error = cudaSetDevice(gpu);
    if (error == cudaSuccess) {
        const unsigned blocks = (unsigned)((s->examples + WARPS_PER_BLOCK - 1) / WARPS_PER_BLOCK);
        examples_kernel<<<blocks, WARPS_PER_BLOCK * WARP>>>(*s, training);
        if (training)
            bias_kernel<<<1, BIAS_LANES>>>(*s);
        error = cudaGetLastError();
    }
    return error == cudaSuccess ? NULL : cudaGetErrorString(error);
}
