set(CMAKE_INTERPROCEDURAL_OPTIMIZATION ${SHUNT_LTO})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# The layers that the library, the programs and the unit tests share.
file(GLOB common CONFIGURE_DEPENDS base/*.c proto/*.c proto/*/*.c control/*.c)
add_library(shunt_common STATIC ${common})

# AddressSanitizer hooks the same calls as libshunt.so, so the two cannot share a process. Code that
# runs in or under the library links to shunt_common_preload.
if(SHUNT_SANITIZE)
    add_library(shunt_common_preload STATIC ${common})
    target_compile_options(shunt_common PUBLIC -fsanitize=address)
    target_link_options(shunt_common PUBLIC -fsanitize=address)
else()
    add_library(shunt_common_preload ALIAS shunt_common)
endif()

# libshunt.so enters other people's processes, so it links to libc alone.
file(GLOB library CONFIGURE_DEPENDS proc/*.c path/*.c path/*/*.c sock/*.c wait/*.c hook/*.c)
add_library(libshunt SHARED ${library})
set_target_properties(libshunt PROPERTIES OUTPUT_NAME shunt)
target_link_libraries(libshunt PRIVATE shunt_common_preload)
target_compile_options(libshunt PRIVATE -U_FORTIFY_SOURCE -fno-plt -ftls-model=initial-exec)
target_link_options(libshunt PRIVATE LINKER:-z,now,-z,defs,-z,nodelete,-Bsymbolic)
# The linker learns of functions written in assembly only from finished objects.
set_source_files_properties(hook/audit.c hook/vfork.c PROPERTIES COMPILE_OPTIONS -fno-lto)

# Each program has a folder with a CMakeLists.txt of its own.
file(GLOB programs CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(program ${programs})
    cmake_path(GET program PARENT_PATH folder)
    add_subdirectory(${folder})
endforeach()
