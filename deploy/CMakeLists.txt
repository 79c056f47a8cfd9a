# What `cmake --install` and `cpack` deliver. Each component is one Debian package.
if(SKBUILD)
  return()
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(man ${CMAKE_CURRENT_BINARY_DIR}/man1)
if(NOT PSD_SANITIZE)
  find_program(HELP2MAN help2man REQUIRED)
  add_custom_command(OUTPUT ${man}/psd.1.gz
    COMMAND ${CMAKE_COMMAND} -DHELP2MAN=${HELP2MAN} -DPSD=$<TARGET_FILE:psd_daemon>
            -DPSCTL=$<TARGET_FILE:psctl> -DVERSION=${PROJECT_VERSION} -DOUTPUT=${man}
            -P ${CMAKE_CURRENT_SOURCE_DIR}/man/manual.cmake
    DEPENDS psd_daemon psctl man/manual.cmake man/psd.h2m man/psctl.h2m man/command.h2m
    COMMENT "Making the man pages")
  add_custom_target(manual ALL DEPENDS ${man}/psd.1.gz)
endif()
set(completions ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME server)
install(TARGETS psd_daemon)
install(FILES systemd/psd.service systemd/psd@.service DESTINATION lib/systemd/system)
install(FILES systemd/psd.sysusers DESTINATION lib/sysusers.d RENAME psd.conf)
install(FILES completion/psd.bash DESTINATION ${completions} RENAME psd)
install(FILES ${man}/psd.1.gz DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES ../conf/psd.conf prometheus/alerts.yml DESTINATION ${CMAKE_INSTALL_DATADIR}/psd)
# Only the package puts a file in /etc, since dpkg keeps the operator's changes to it.
install(FILES ../conf/psd.conf DESTINATION /etc/psd COMPONENT settings EXCLUDE_FROM_ALL)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME tools)
install(TARGETS psctl)
install(FILES completion/psctl.bash DESTINATION ${completions} RENAME psctl)
install(FILES completion/_psctl DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions)
install(DIRECTORY ${man} DESTINATION ${CMAKE_INSTALL_MANDIR} FILES_MATCHING PATTERN psctl*)
install(DIRECTORY ../docs/ DESTINATION ${CMAKE_INSTALL_DOCDIR})

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME dev)
set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/psd)
install(TARGETS psd EXPORT psdTargets
        LIBRARY COMPONENT library NAMELINK_COMPONENT dev
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS psd_static)
install(FILES ../include/psd.h TYPE INCLUDE)
install(EXPORT psdTargets NAMESPACE psd:: DESTINATION ${cmake_folder})
write_basic_package_version_file(psdConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/psdConfig.cmake ${CMAKE_CURRENT_BINARY_DIR}/psdConfigVersion.cmake
        DESTINATION ${cmake_folder})

set(pc_to_prefix ${CMAKE_INSTALL_PREFIX})
cmake_path(RELATIVE_PATH pc_to_prefix BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
if(PSD_CUDA)
  set(pc_cuda "-L${CUDAToolkit_LIBRARY_DIR} -lcudart_static -lstdc++ -ldl -lrt ")
endif()
configure_file(cmake/psd.pc.in psd.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/psd.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# Every package has these two. xxHash's notice is the comment that opens its header.
find_file(XXHASH_HEADER xxhash.h REQUIRED)
file(READ ${XXHASH_HEADER} xxhash_notice LIMIT 4096)
string(REGEX REPLACE "\\*/.*" "*/" xxhash_notice "${xxhash_notice}")
if(PSD_CUDA)
  set(cuda_notice "\nlibpsd and psctl hold NVIDIA's CUDA runtime and CUB, under the terms of the CUDA Toolkit.\n")
endif()
configure_file(debian/copyright.in copyright @ONLY)
set(changelog ${CMAKE_CURRENT_BINARY_DIR}/changelog.gz)
add_custom_command(OUTPUT ${changelog} DEPENDS ../CHANGELOG.md
  COMMAND gzip -9nc ${PROJECT_SOURCE_DIR}/CHANGELOG.md > ${changelog})
add_custom_target(changelog ALL DEPENDS ${changelog})

# psd_package(COMPONENT GROUP NAME DESCRIPTION): its control files are those in debian/COMPONENT.
macro(psd_package component group name description)
  set(CPACK_DEBIAN_${group}_PACKAGE_NAME ${name})
  set(CPACK_DEBIAN_${group}_DESCRIPTION "${description}")
  file(GLOB CPACK_DEBIAN_${group}_PACKAGE_CONTROL_EXTRA debian/${component}/*)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/copyright ${changelog}
          DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/${name} COMPONENT ${component})
endmacro()

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "the psd project" CACHE STRING "The Maintainer field of the packages")
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/packages)
set(CPACK_STRIP_FILES ON)
set(CPACK_COMPONENTS_ALL server settings tools library dev)
set(CPACK_COMPONENT_SERVER_GROUP daemon)
set(CPACK_COMPONENT_SETTINGS_GROUP daemon)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_SECTION database)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)

psd_package(server DAEMON psd-server "The daemon and its systemd units. It needs no GPU and no CUDA.")
set(CPACK_DEBIAN_DAEMON_PACKAGE_DEPENDS
    "psd-tools (= ${PROJECT_VERSION}), procps, systemd | systemd-sysusers")
psd_package(tools TOOLS psd-tools "psctl, which administers the servers, and the documentation.")
psd_package(library LIBRARY libpsd${PROJECT_VERSION_MAJOR} "The shared library for trainers.")
set(CPACK_DEBIAN_LIBRARY_PACKAGE_SECTION libs)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
psd_package(dev DEV libpsd-dev "The header, the static library, and files for CMake and pkg-config.")
set(CPACK_DEBIAN_DEV_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_DEV_PACKAGE_DEPENDS
    "libpsd${PROJECT_VERSION_MAJOR} (= ${PROJECT_VERSION}), libprotobuf-c-dev, libssl-dev, libuv1-dev")
include(CPack)
