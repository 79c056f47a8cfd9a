if(PSD_SANITIZE)
  return() # Python cannot load an instrumented library
endif()

add_library(psd_python MODULE shim.c sigint.c)
target_link_libraries(psd_python PRIVATE psd)
target_link_options(psd_python PRIVATE LINKER:--no-as-needed) # ctypes finds libpsd through it
set_target_properties(psd_python PROPERTIES INSTALL_RPATH $ORIGIN)

# The package as links, so that PYTHONPATH=BUILD/python runs the sources on this build.
set(package ${CMAKE_CURRENT_BINARY_DIR}/psd)
file(GLOB sources CONFIGURE_DEPENDS psd/*.py psd/py.typed psd/torch)
file(MAKE_DIRECTORY ${package})
foreach(source ${sources} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()

# What a wheel carries beside the sources. It cannot hold links, so libpsd goes by its soname.
if(SKBUILD)
  install(TARGETS psd_python DESTINATION psd/lib COMPONENT python)
  install(PROGRAMS $<TARGET_FILE:psd> RENAME $<TARGET_SONAME_FILE_NAME:psd>
          DESTINATION psd/lib COMPONENT python)
  install(PROGRAMS $<TARGET_FILE:psd_daemon> $<TARGET_FILE:psctl>
          DESTINATION psd/bin COMPONENT python)
endif()
