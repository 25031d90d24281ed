cmake_minimum_required(VERSION 3.21...4.1)
project(piton LANGUAGES CXX)

option(PITON_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
set(PITON_INSTRUCTION_SETS "" CACHE STRING "Build only these, with spaces between. Empty for all")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_library(piton_options INTERFACE)
target_include_directories(piton_options INTERFACE csrc)
# Contraction would let two instantiations of one kernel round differently.
target_compile_options(piton_options INTERFACE -Wall -ffp-contract=off -fno-math-errno)
if(PITON_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(piton_options INTERFACE ${sanitizers} -O1 -g1)
  target_link_options(piton_options INTERFACE ${sanitizers})
endif()

file(GLOB common CONFIGURE_DEPENDS csrc/bindings/*.cpp csrc/runtime/*.cpp csrc/weights/*.cpp)
file(GLOB kernels CONFIGURE_DEPENDS csrc/kernels/*.cpp)

nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${common})
target_link_libraries(_native PRIVATE piton_options Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION vllm_piton/devices/cpu)

function(add_instruction_set name)
  separate_arguments(wanted UNIX_COMMAND "${PITON_INSTRUCTION_SETS}")
  if(wanted AND NOT name IN_LIST wanted)
    return()
  endif()
  add_library(${name} OBJECT ${kernels})
  target_compile_definitions(${name} PRIVATE PITON_ISA=${name} PITON_TABLE=${name}_kernels)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE piton_options)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# Lowest first: of an inline function that several objects share, the linker keeps the first copy,
# and every one of them must be able to run it.
add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns about the undefined vectors inside its own AVX-512 headers.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -Wno-uninitialized
             $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_vnni ${avx512} -mavx512vnni)
  add_instruction_set(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -DPITON_NEON -march=armv8-a)
  add_instruction_set(neon_dot -DPITON_NEON -march=armv8.2-a+dotprod)
  add_instruction_set(neon_bf16 -DPITON_NEON -march=armv8.2-a+dotprod+bf16)
endif()
