pkg_check_modules(cli_libraries REQUIRED IMPORTED_TARGET GLOBAL jansson zlib)

add_library(psctl_parts STATIC
  checkpoints.c columns.c commands.c complete.c decimal.c dump.c edit.c files.c hugectr.c lines.c
  load.c manifest.c paddle.c plan.c report.c request.c safetensors.c servers.c spec.c
  stats.c tables.c text.c text_read.c text_write.c ${PROJECT_SOURCE_DIR}/core/words.c)
target_link_libraries(psctl_parts PUBLIC psd_static PkgConfig::cli_libraries m)
# With small buffers, a fuzzer runs fast and reaches their ends.
if(PSD_SANITIZE MATCHES fuzzer)
  target_compile_definitions(psctl_parts PUBLIC FORMAT_BATCH_BYTES=65536U LINES_BUFFER_BYTES=1024U)
endif()

add_executable(psctl main.c)
target_link_libraries(psctl PRIVATE psctl_parts)
