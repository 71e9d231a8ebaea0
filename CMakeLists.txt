cmake_minimum_required(VERSION 4.4)
project(shunt VERSION 0.1.0 LANGUAGES C)

if(NOT (CMAKE_C_COMPILER_ID STREQUAL GNU AND CMAKE_C_COMPILER_VERSION VERSION_GREATER_EQUAL 16) AND
   NOT (CMAKE_C_COMPILER_ID STREQUAL Clang AND CMAKE_C_COMPILER_VERSION VERSION_GREATER_EQUAL 22))
    message(FATAL_ERROR "Shunt needs GCC 16 or Clang 22, or later. ${CMAKE_C_COMPILER} is "
                        "${CMAKE_C_COMPILER_ID} ${CMAKE_C_COMPILER_VERSION}; name another with CC.")
endif()

include(GNUInstallDirs)
find_package(PkgConfig REQUIRED)

option(SHUNT_LTO "Link-time optimisation, which makes the layers free" ON)
option(SHUNT_TESTS "Build the tests" OFF)
option(SHUNT_SANITIZE "Check for undefined behaviour and bad memory accesses" OFF)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
set(CMAKE_C_STANDARD 23)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_options(-Wall -Wextra -Wshadow)
# A newer compiler's warnings must not keep a user from building.
if(SHUNT_TESTS)
    add_compile_options(-Werror)
endif()
add_compile_definitions(_GNU_SOURCE SHUNT_VERSION="${PROJECT_VERSION}")
include_directories(src include)
if(SHUNT_SANITIZE)
    # Traps need no run-time library, so they also work in libshunt.so. Left out: the check of
    # pointer arithmetic, which traps on NULL + 0, the end of an empty array; and that of function
    # types, since syscall() calls the hooks with six registers and the tests call generated code.
    add_compile_options(-O1 -fsanitize=undefined -fno-sanitize=pointer-overflow,function
                        -fsanitize-undefined-trap-on-error)
endif()

add_subdirectory(src)
add_subdirectory(examples/feed)
add_subdirectory(packaging)

if(SHUNT_TESTS)
    enable_testing()
    include(tests/support/harness.cmake)
    file(GLOB suites CONFIGURE_DEPENDS tests/*/CMakeLists.txt)
    foreach(suite ${suites})
        cmake_path(GET suite PARENT_PATH folder)
        add_subdirectory(${folder})
    endforeach()
endif()
