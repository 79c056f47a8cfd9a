# find_package(psd) defines psd::psd, the shared library with its header.
include(${CMAKE_CURRENT_LIST_DIR}/psdTargets.cmake)
