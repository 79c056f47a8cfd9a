pkg_check_modules(inih REQUIRED IMPORTED_TARGET GLOBAL inih)
pkg_check_modules(daemon_libraries REQUIRED IMPORTED_TARGET libmicrohttpd libsystemd)

add_library(psd_daemon_config STATIC config.c ${PROJECT_SOURCE_DIR}/core/words.c)
target_link_libraries(psd_daemon_config PUBLIC psd_server PkgConfig::inih)

add_executable(psd_daemon arguments.c http.c log.c main.c metrics.c)
set_target_properties(psd_daemon PROPERTIES OUTPUT_NAME psd)
target_link_libraries(psd_daemon PRIVATE psd_daemon_config PkgConfig::daemon_libraries)

# The sanitizers bring their own allocator.
if(NOT PSD_SANITIZE)
  pkg_check_modules(jemalloc REQUIRED IMPORTED_TARGET jemalloc)
  target_compile_definitions(psd_daemon PRIVATE PSD_JEMALLOC)
  target_link_libraries(psd_daemon PRIVATE PkgConfig::jemalloc)
endif()
