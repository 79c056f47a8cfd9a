# What the tests and psd-bench share. Nothing here is installed.
add_library(psd_support STATIC EXCLUDE_FROM_ALL formulas.c process.c stream.c)
target_link_libraries(psd_support PUBLIC m)
if(PSD_CUDA)
  target_compile_definitions(psd_support PRIVATE SUPPORT_CUDA)
  target_link_libraries(psd_support PRIVATE CUDA::cudart_static)
endif()
