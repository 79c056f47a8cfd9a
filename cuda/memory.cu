/* memory.cu: blocks, growing regions and pinned host memory. */
#include "cuda/device.cuh"

#define KNOWN_PAGE_BITS 21

static int alloc(psd_backend *backend, psd_memory kind, size_t bytes, void **memory)
{
    if (kind == PSD_MEMORY_DEVICE)
        return psd_cuda_check(backend, cudaMalloc(memory, bytes), "allocate device memory");
    return psd_cuda_check(backend, cudaMallocHost(memory, bytes), "allocate pinned memory");
}

static void release(psd_backend *, psd_memory kind, void *memory)
{
    if (kind == PSD_MEMORY_DEVICE)
        cudaFree(memory);
    else
        cudaFreeHost(memory);
}

static int copy(psd_backend *backend, void *to, const void *from, size_t bytes, psd_stream stream)
{
    return psd_cuda_check(
        backend, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, (cudaStream_t)stream), "copy");
}

static int clear(psd_backend *backend, void *memory, size_t bytes, psd_stream stream)
{
    return psd_cuda_check(backend, cudaMemsetAsync(memory, 0, bytes, (cudaStream_t)stream),
                          "clear memory");
}

/* A kernel that meets a host pointer ruins the process's context, so every array is checked.
 * Asking the driver each time would cost more than a small step. */
static bool reaches(psd_backend *backend, const void *memory)
{
    psd_cuda *cuda = psd_cuda_of(backend);
    uintptr_t page = ((uintptr_t)memory >> KNOWN_PAGE_BITS) + 1;
    uintptr_t *known = &cuda->known_pages[page % PSD_KNOWN_PAGES];
    if (__atomic_load_n(known, __ATOMIC_RELAXED) == page)
        return true;
    cudaPointerAttributes attributes;
    if (cudaPointerGetAttributes(&attributes, memory) != cudaSuccess) {
        cudaGetLastError();
        return false;
    }
    if (attributes.type != cudaMemoryTypeDevice)
        return attributes.type != cudaMemoryTypeUnregistered;
    if (attributes.device == cuda->device)
        __atomic_store_n(known, page, __ATOMIC_RELAXED);
    return attributes.device == cuda->device;
}

static CUmemAllocationProp properties_of(const psd_cuda *cuda)
{
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = cuda->device;
    return properties;
}

int psd_cuda_measure_memory(psd_cuda *cuda)
{
    psd_backend *backend = &cuda->base;
    CUmemAllocationProp properties = properties_of(cuda);
    PSD_TRY(psd_cuda_check(backend,
                           cuda->cuMemGetAllocationGranularity(&backend->page_bytes, &properties,
                                                               CU_MEM_ALLOC_GRANULARITY_MINIMUM),
                           "map memory"));
    return psd_cuda_check(backend, cudaMemGetInfo(&backend->free_bytes, &backend->total_bytes),
                          "measure memory");
}

static int reserve(psd_backend *backend, size_t bytes, void **addresses)
{
    return psd_cuda_check(
        backend,
        psd_cuda_of(backend)->cuMemAddressReserve((CUdeviceptr *)addresses, bytes, 0, 0, 0),
        "reserve addresses");
}

static void unreserve(psd_backend *backend, void *addresses, size_t bytes)
{
    psd_cuda_of(backend)->cuMemAddressFree((CUdeviceptr)addresses, bytes);
}

static void unmap(psd_backend *backend, void *address, size_t bytes)
{
    psd_cuda_of(backend)->cuMemUnmap((CUdeviceptr)address, bytes);
}

static int map(psd_backend *backend, void *address, size_t bytes)
{
    psd_cuda *cuda = psd_cuda_of(backend);
    CUmemAllocationProp properties = properties_of(cuda);
    CUmemGenericAllocationHandle handle;
    PSD_TRY(psd_cuda_check(backend, cuda->cuMemCreate(&handle, bytes, &properties, 0),
                           "allocate device memory"));
    CUresult result = cuda->cuMemMap((CUdeviceptr)address, bytes, 0, handle, 0);
    cuda->cuMemRelease(handle); /* the mapping keeps the memory */
    PSD_TRY(psd_cuda_check(backend, result, "map memory"));
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    result = cuda->cuMemSetAccess((CUdeviceptr)address, bytes, &access, 1);
    if (result != CUDA_SUCCESS)
        unmap(backend, address, bytes);
    return psd_cuda_check(backend, result, "map memory");
}

static int pin(psd_backend *backend, void *address, size_t bytes)
{
    return psd_cuda_check(backend, cudaHostRegister(address, bytes, cudaHostRegisterMapped),
                          "pin host memory");
}

static void unpin(psd_backend *, void *address)
{
    cudaHostUnregister(address);
}

void psd_cuda_memory_ops(psd_backend_ops *ops)
{
    ops->alloc = alloc;
    ops->free = release;
    ops->copy = copy;
    ops->clear = clear;
    ops->reaches = reaches;
    ops->reserve = reserve;
    ops->unreserve = unreserve;
    ops->map = map;
    ops->unmap = unmap;
    ops->pin = pin;
    ops->unpin = unpin;
}
