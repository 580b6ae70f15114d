option(SKIPSTONE_EMULATE "Emulate the AVX-512 and AVX-VNNI kernels too" OFF)

file(GLOB test_sources CONFIGURE_DEPENDS test_*.cpp)
add_executable(test_core main.cpp random.cpp ${test_sources})
# The references are plain loops over small inputs, so compiling them is the larger cost.
target_compile_options(test_core PRIVATE -O1 -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(test_core PRIVATE core)

add_executable(bench_kernels EXCLUDE_FROM_ALL bench_kernels.cpp)
target_link_libraries(bench_kernels PRIVATE core)
add_executable(bench_encoder EXCLUDE_FROM_ALL bench_encoder.cpp random.cpp)
target_link_libraries(bench_encoder PRIVATE core)

if(CMAKE_CROSSCOMPILING)
  # So that an emulator needs none of the target's libraries.
  target_link_options(test_core PRIVATE -static)
endif()
if(NOT SKIPSTONE_EMULATE)
  return()
endif()

# SIMDe builds AVX-512 and VNNI out of AVX2. That takes minutes to compile, so it is on request.
include(CheckCXXSourceRuns)
check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"avx2\"); }" has_avx2)
find_path(simde_folder simde/x86/avx512.h)

function(emulate isa header)
  add_kernels(emulated_${isa} ${header} ${avx2_flags} -O1 -Wno-psabi -DSKIPSTONE_EMULATE ${ARGN})
  target_include_directories(emulated_${isa} SYSTEM PRIVATE ${simde_folder})
endfunction()

if(has_avx2 AND simde_folder)
  emulate(avxvnni avx2.h -DSKIPSTONE_VNNI)
  emulate(avx512 avx512.h)
  emulate(avx512vnni avx512.h -DSKIPSTONE_VNNI)
  target_compile_definitions(test_core PRIVATE SKIPSTONE_TEST_EMULATED)
else()
  message(WARNING "No kernels are emulated: that takes SIMDe (libsimde-dev) and a CPU with AVX2.")
endif()
