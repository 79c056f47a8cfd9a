/* backend.cu: opens a GPU, and keeps its streams and events.
 *
 * It works in the device's primary context, which every CUDA runtime in the process shares, and
 * makes that current only for the length of a call. Like those runtimes, it never releases it. */
#include "cuda/backend.h"

#include <stdio.h>

#include "core/system.h"
#include "cuda/device.cuh"

#define DRIVER_API_VERSION 12000

int psd_cuda_check(psd_backend *backend, cudaError_t error, const char *what)
{
    if (error == cudaSuccess)
        return 0;
    cudaGetLastError(); /* or CUB would report it again */
    return psd_fail(error == cudaErrorMemoryAllocation ? PSD_ENOMEM : PSD_EDEVICE,
                    "%s: cannot %s: %s", backend->name, what, cudaGetErrorString(error));
}

int psd_cuda_check(psd_backend *backend, CUresult result, const char *what)
{
    if (result == CUDA_SUCCESS)
        return 0;
    const char *text = NULL;
    psd_cuda_of(backend)->cuGetErrorString(result, &text);
    return psd_fail(result == CUDA_ERROR_OUT_OF_MEMORY ? PSD_ENOMEM : PSD_EDEVICE,
                    "%s: cannot %s: %s", backend->name, what, text ? text : "unknown error");
}

/* In the relaxed mode, our calls do not spoil a graph that another thread is capturing. */
static thread_local cudaStreamCaptureMode callers_mode;

static void leave(psd_backend *backend)
{
    CUcontext ours;
    cudaThreadExchangeStreamCaptureMode(&callers_mode);
    psd_cuda_of(backend)->cuCtxPopCurrent(&ours);
}

static int enter(psd_backend *backend, psd_stream stream)
{
    psd_cuda *cuda = psd_cuda_of(backend);
    PSD_TRY(psd_cuda_check(backend, cuda->cuCtxPushCurrent(cuda->context), "use the device"));
    callers_mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&callers_mode);
    if (stream == backend->index_stream)
        return 0;
    cudaStreamCaptureStatus status;
    int rc = psd_cuda_check(backend, cudaStreamIsCapturing((cudaStream_t)stream, &status),
                            "use the stream");
    if (rc == 0 && status != cudaStreamCaptureStatusNone)
        rc = psd_fail(PSD_EINVAL, "psd's calls cannot be captured into a CUDA graph");
    if (rc < 0)
        leave(backend);
    return rc;
}

static int event_open(psd_backend *backend, bool timed, psd_event **event)
{
    unsigned flags = timed ? cudaEventDefault : cudaEventDisableTiming;
    return psd_cuda_check(backend, cudaEventCreateWithFlags((cudaEvent_t *)event, flags),
                          "create an event");
}

static void event_close(psd_backend *, psd_event *event)
{
    cudaEventDestroy((cudaEvent_t)event);
}

static int record(psd_backend *backend, psd_event *event, psd_stream stream)
{
    return psd_cuda_check(backend, cudaEventRecord((cudaEvent_t)event, (cudaStream_t)stream),
                          "record an event on the stream");
}

static int follow(psd_backend *backend, psd_stream stream, psd_event *event)
{
    return psd_cuda_check(backend, cudaStreamWaitEvent((cudaStream_t)stream, (cudaEvent_t)event),
                          "make the stream wait");
}

static int done(psd_backend *backend, psd_event *event)
{
    cudaError_t error = cudaEventQuery((cudaEvent_t)event);
    if (error != cudaErrorNotReady)
        return error == cudaSuccess ? 1 : psd_cuda_check(backend, error, "finish its work");
    cudaGetLastError();
    return 0;
}

static uint64_t stream_id(psd_backend *, psd_stream stream)
{
    unsigned long long id;
    return cudaStreamGetId((cudaStream_t)stream, &id) == cudaSuccess ? id + 1 : 0;
}

static uint64_t elapsed_ns(psd_backend *, psd_event *from, psd_event *to)
{
    float ms = 0;
    cudaEventElapsedTime(&ms, (cudaEvent_t)from, (cudaEvent_t)to);
    return (uint64_t)((double)PSD_MAX(ms, 0) * PSD_NS_PER_MS);
}

static void close_backend(psd_backend *backend)
{
    psd_cuda *cuda = psd_cuda_of(backend);
    if (cuda->context && enter(backend, backend->index_stream) == 0) {
        psd_stream streams[] = {backend->index_stream, backend->swap_stream, cuda->plan_streams[0],
                                cuda->plan_streams[1]};
        for (psd_stream stream : streams)
            if (stream)
                cudaStreamDestroy((cudaStream_t)stream);
        cudaFree(cuda->tallies);
        cudaFree(cuda->swap);
        leave(backend);
    }
    free(cuda);
}

static int find_device(int *device)
{
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error == cudaErrorInsufficientDriver)
        return psd_fail(PSD_EDEVICE, "there is no NVIDIA driver, or it is too old for CUDA %d",
                        CUDART_VERSION / 1000);
    if (error == cudaSuccess && *device == PSD_CUDA_CURRENT_DEVICE)
        error = cudaGetDevice(device);
    if (error != cudaSuccess)
        return psd_fail(PSD_EDEVICE, "no GPU can be used: %s", cudaGetErrorString(error));
    if (*device < 0 || *device >= count)
        return psd_fail(PSD_EDEVICE, "there is no cuda:%d; this process sees %d GPU%s", *device,
                        count, count == 1 ? "" : "s");
    return 0;
}

static int open_context(psd_cuda *cuda)
{
    psd_backend *backend = &cuda->base;
    cudaDriverEntryPointQueryResult found;
#define LOAD(name)                                                                                 \
    if (cudaGetDriverEntryPointByVersion(#name, (void **)&cuda->name, DRIVER_API_VERSION,          \
                                         cudaEnableDefault, &found) != cudaSuccess ||              \
        found != cudaDriverEntryPointSuccess)                                                      \
        return psd_fail(PSD_EDEVICE, "the NVIDIA driver lacks " #name);
    PSD_DRIVER_CALLS(LOAD)
#undef LOAD
    CUdevice device;
    PSD_TRY(psd_cuda_check(backend, cuda->cuDeviceGet(&device, cuda->device), "find the device"));
    return psd_cuda_check(backend, cuda->cuDevicePrimaryCtxRetain(&cuda->context, device),
                          "start the device");
}

/* Their kernels are short and a thread waits for them, so they go before the trainer's. */
static int open_stream(psd_backend *backend, void *stream)
{
    int least;
    int greatest;
    PSD_TRY(psd_cuda_check(backend, cudaDeviceGetStreamPriorityRange(&least, &greatest),
                           "create a stream"));
    return psd_cuda_check(
        backend,
        cudaStreamCreateWithPriority((cudaStream_t *)stream, cudaStreamNonBlocking, greatest),
        "create a stream");
}

static __global__ void nothing()
{
}

static int start(psd_cuda *cuda)
{
    psd_backend *backend = &cuda->base;
    cudaFuncAttributes attributes;
    PSD_TRY(psd_cuda_check(backend, cudaFuncGetAttributes(&attributes, nothing),
                           "run this build's kernels"));
    int same_pointers = 0;
    cudaDeviceGetAttribute(&same_pointers, cudaDevAttrCanUseHostPointerForRegisteredMem,
                           cuda->device);
    if (!same_pointers)
        return psd_fail(PSD_EDEVICE, "%s cannot address pinned host memory", backend->name);
    PSD_TRY(open_stream(backend, &backend->index_stream));
    PSD_TRY(open_stream(backend, &backend->swap_stream));
    for (cudaStream_t &stream : cuda->plan_streams)
        PSD_TRY(open_stream(backend, &stream));
    PSD_TRY(PSD_CALL(backend, alloc, PSD_MEMORY_DEVICE, sizeof *cuda->swap, (void **)&cuda->swap));
    PSD_TRY(PSD_CALL(backend, alloc, PSD_MEMORY_DEVICE, sizeof *cuda->tallies,
                     (void **)&cuda->tallies));
    PSD_TRY(PSD_CALL(backend, clear, cuda->tallies, sizeof *cuda->tallies, backend->index_stream));
    return psd_cuda_measure_memory(cuda);
}

static void fill_ops(psd_backend_ops *ops)
{
    ops->close = close_backend;
    ops->enter = enter;
    ops->leave = leave;
    ops->event_open = event_open;
    ops->event_close = event_close;
    ops->record = record;
    ops->follow = follow;
    ops->done = done;
    ops->stream_id = stream_id;
    ops->elapsed_ns = elapsed_ns;
    psd_cuda_memory_ops(ops);
    psd_cuda_plan_ops(ops);
    psd_cuda_index_ops(ops);
    psd_cuda_choose_ops(ops);
    psd_cuda_move_ops(ops);
    psd_cuda_pool_ops(ops);
    psd_cuda_update_ops(ops);
    psd_cuda_route_ops(ops);
}

int psd_cuda_backend_open(int device, uint32_t timeout_ms, psd_backend **out)
{
    uint64_t began = psd_now_ns();
    PSD_TRY(find_device(&device));
    psd_cuda *cuda = (psd_cuda *)calloc(1, sizeof *cuda);
    if (!cuda)
        return psd_fail(PSD_ENOMEM, "no memory for the CUDA backend");
    psd_backend *backend = &cuda->base;
    fill_ops(&cuda->ops);
    backend->ops = &cuda->ops;
    backend->timeout_ms = timeout_ms;
    snprintf(backend->name, sizeof backend->name, "cuda:%d", device);
    cuda->device = device;
    int rc = open_context(cuda);
    if (rc == 0 && (rc = enter(backend, backend->index_stream)) == 0) {
        rc = start(cuda);
        leave(backend);
    }
    if (rc < 0) {
        close_backend(backend);
        return rc;
    }
    backend->start_ns = psd_now_ns() - began;
    *out = backend;
    return 0;
}
