include(support.cmake)
