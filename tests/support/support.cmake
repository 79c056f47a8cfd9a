# The tests and psd-bench share these, and either may be built without the other.
include_guard(GLOBAL)
add_library(psd_support STATIC ${CMAKE_CURRENT_LIST_DIR}/process.c
                               ${CMAKE_CURRENT_LIST_DIR}/stream.c)
if(PSD_CUDA)
  target_compile_definitions(psd_support PRIVATE SUPPORT_CUDA)
  target_link_libraries(psd_support PRIVATE CUDA::cudart_static)
endif()
