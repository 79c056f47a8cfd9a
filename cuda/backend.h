/* backend.h: the CUDA backend, as the client sees it. */
#ifndef PSD_CUDA_BACKEND_H
#define PSD_CUDA_BACKEND_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct psd_backend psd_backend;

#define PSD_CUDA_CURRENT_DEVICE (-1)

/* PSD_EDEVICE says why there is no such device: a build without CUDA, no driver, too few GPUs.
 * A wait for the device fails after timeout_ms. */
int psd_cuda_backend_open(int device, uint32_t timeout_ms, psd_backend **backend);

#ifdef __cplusplus
}
#endif

#endif
