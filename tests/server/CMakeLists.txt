add_library(psd_server_harness STATIC bare.c harness.c)
target_link_libraries(psd_server_harness PUBLIC psd_static psd_support PkgConfig::cmocka)

foreach(name access checkpoints formats heap jobs)
  psd_add_test(server-${name} SOURCES test_${name}.c LIBRARIES psd_server_harness)
endforeach()
psd_add_test(server-sharing SOURCES test_sharing.c relay.c LIBRARIES psd_server_harness)
target_compile_definitions(test-server-formats PRIVATE GOLDEN="${CMAKE_CURRENT_SOURCE_DIR}/golden")

psd_add_test(server-faults SOURCES test_faults.c faults.c LIBRARIES psd_server_harness)
foreach(name aligned_alloc calloc fsync malloc mmap openat pread pthread_create pwrite realloc
             renameat scandirat strdup unlinkat)
  target_link_options(test-server-faults PRIVATE LINKER:--wrap=${name})
endforeach()

# The golden files are also the fuzzers' seeds.
psd_add_fuzzer(frames psd_server_harness golden/frames.bin)
psd_add_fuzzer(checkpoint psd_server_harness golden/checkpoint.bin)
