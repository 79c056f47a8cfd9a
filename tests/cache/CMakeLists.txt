psd_add_test(cache SOURCES test_cache.c LIBRARIES psd_cache psd_cuda psd_core)
