add_library(psd_core OBJECT compose.c error.c optimizer.c pool.c signal.c spec.c system.c)
target_compile_definitions(psd_core PRIVATE PSD_VERSION="${PROJECT_VERSION}")
target_link_libraries(psd_core PUBLIC PkgConfig::uv Threads::Threads m)
