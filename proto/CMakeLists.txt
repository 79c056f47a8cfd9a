pkg_check_modules(protobuf REQUIRED IMPORTED_TARGET GLOBAL libprotobuf-c)
pkg_check_modules(openssl REQUIRED IMPORTED_TARGET GLOBAL openssl>=3)
find_program(PROTOC_C protoc-c REQUIRED)

add_custom_command(OUTPUT psd.pb-c.c psd.pb-c.h
  COMMAND ${PROTOC_C} --proto_path=${CMAKE_CURRENT_SOURCE_DIR} --c_out=. psd.proto
  DEPENDS psd.proto)

add_library(psd_proto OBJECT address.c buffer.c clock.c keymap.c keys.c link.c message.c
  spool.c task.c psd.pb-c.c)
target_include_directories(psd_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
target_link_libraries(psd_proto PUBLIC psd_core PkgConfig::protobuf PkgConfig::openssl)
