if(NOT PSD_CUDA)
  add_library(psd_cuda OBJECT absent.c)
  return()
endif()

add_library(psd_cuda OBJECT
  backend.cu choose.cu gather.cu index.cu memory.cu move.cu plan.cu pool.cu route.cu sort.cu
  update.cu)
# No contraction, as on the CPU.
target_compile_options(psd_cuda PRIVATE -fmad=false -Xcompiler=-Wall,-Wextra,-fno-exceptions)
# CUB includes <iostream>, whose start-up code is all that needs the C++ library.
target_link_libraries(psd_cuda PUBLIC CUDA::cudart_static stdc++)
