add_library(psd_cuda OBJECT absent.c)
