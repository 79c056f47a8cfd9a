#include "support/stream.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/process.h"

#ifdef SUPPORT_CUDA
#include <cuda_runtime_api.h>

static void check(cudaError_t error, const char *call)
{
    if (error == cudaSuccess)
        return;
    fprintf(stderr, "%s: %s\n", call, cudaGetErrorString(error));
    abort();
}

static void sleep_for(void *microseconds)
{
    support_sleep_us(*(uint64_t *)microseconds);
    free(microseconds);
}

static cudaError_t queue_sleep(cudaStream_t stream, uint64_t microseconds)
{
    uint64_t *argument = malloc(sizeof *argument);
    if (!argument)
        return cudaErrorMemoryAllocation;
    *argument = microseconds;
    return cudaLaunchHostFunc(stream, sleep_for, argument);
}

#define CUDA(call) check(call, #call)
#else
#define CUDA(call) abort()
#endif

support_stream support_stream_default(const char *device)
{
    support_stream stream = {.cuda = strcmp(device, "cpu") != 0};
    if (stream.cuda)
        CUDA(cudaSetDevice((int)strtol(device + strlen("cuda:"), NULL, 10)));
    return stream;
}

support_stream support_stream_open(const char *device)
{
    support_stream stream = support_stream_default(device);
    if (stream.cuda)
        CUDA(cudaStreamCreateWithFlags((cudaStream_t *)&stream.handle, cudaStreamNonBlocking));
    return stream;
}

void support_stream_close(support_stream stream)
{
    if (stream.handle)
        CUDA(cudaStreamDestroy(stream.handle));
}

void support_stream_copy(support_stream stream, void *to, const void *from, size_t bytes)
{
    if (stream.cuda)
        CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream.handle));
    else
        memcpy(to, from, bytes);
}

void support_stream_fill(support_stream stream, void *to, int byte, size_t bytes)
{
    if (stream.cuda)
        CUDA(cudaMemsetAsync(to, byte, bytes, stream.handle));
    else
        memset(to, byte, bytes);
}

void support_stream_delay(support_stream stream, uint64_t microseconds)
{
    if (stream.cuda)
        CUDA(queue_sleep(stream.handle, microseconds));
    else
        support_sleep_us(microseconds);
}

void support_stream_wait(support_stream stream)
{
    if (stream.cuda)
        CUDA(cudaStreamSynchronize(stream.handle));
}

void *support_pinned_alloc(size_t bytes)
{
    void *memory = NULL;
    (void)bytes;
    CUDA(cudaMallocHost(&memory, bytes));
    return memory;
}

void support_pinned_free(void *memory)
{
    (void)memory;
    CUDA(cudaFreeHost(memory));
}

uint64_t support_gpu_bytes(support_stream stream)
{
    size_t available = 0;
    size_t total = 0;
    if (stream.cuda)
        CUDA(cudaMemGetInfo(&available, &total));
    return total - available;
}
