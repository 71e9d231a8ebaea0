cmake_minimum_required(VERSION 3.20)
project(shunt VERSION 0.1.0 LANGUAGES C)

include(GNUInstallDirs)
find_package(PkgConfig REQUIRED)

option(SHUNT_LTO "Link-time optimisation, which makes the layers free" ON)
option(SHUNT_TESTS "Build the tests" OFF)
option(SHUNT_SANITIZE "Check for undefined behaviour and bad memory accesses" OFF)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
set(CMAKE_C_STANDARD 17)
set(CMAKE_C_EXTENSIONS ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes)
# A newer compiler's warnings must not keep a user from building.
if(SHUNT_TESTS)
    add_compile_options(-Werror)
endif()
add_compile_definitions(_GNU_SOURCE SHUNT_VERSION="${PROJECT_VERSION}")
include_directories(src include)
if(SHUNT_SANITIZE)
    # Traps need no run-time library, so they also work in libshunt.so. The check of pointer
    # arithmetic is left out, since it traps on NULL + 0, the end of an empty array.
    add_compile_options(-O1 -fsanitize=undefined -fno-sanitize=pointer-overflow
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
        get_filename_component(folder ${suite} DIRECTORY)
        add_subdirectory(${folder})
    endforeach()
endif()
