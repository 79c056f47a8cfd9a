find_package(ZLIB REQUIRED)
pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)

# From text to batches. The tests link this too.
add_library(train_input STATIC batch.c common.c feed.c header.c parse.c reader.c source.c text.c)
target_link_libraries(train_input PUBLIC ZLIB::ZLIB unistring Threads::Threads m)

add_executable(psd-train main.c model.c options.c position.c report.c score.c sums.c trainer.c)
target_link_libraries(psd-train PRIVATE train_input psd PkgConfig::jansson)
if(PSD_CUDA)
  target_sources(psd-train PRIVATE sums.cu)
  target_compile_definitions(psd-train PRIVATE TRAIN_CUDA)
  set_target_properties(psd-train PROPERTIES CUDA_RUNTIME_LIBRARY Static)
endif()

add_executable(psd-train-read ${PROJECT_SOURCE_DIR}/bench/train_read.c)
target_link_libraries(psd-train-read PRIVATE train_input)
