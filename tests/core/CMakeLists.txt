psd_add_test(core SOURCES test_core.c LIBRARIES psd_core)
