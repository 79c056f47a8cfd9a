/* absent.c: the CUDA backend of a build without nvcc. */
#include "core/error.h"
#include "cuda/backend.h"

int psd_cuda_backend_open(int device, uint32_t timeout_ms, psd_backend **backend)
{
    (void)device;
    (void)timeout_ms;
    (void)backend;
    return psd_fail(PSD_EDEVICE, "this libpsd was built without CUDA; rebuild it where nvcc is");
}
