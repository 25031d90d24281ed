cmake_minimum_required(VERSION 3.21...4.1)
project(piton LANGUAGES CXX)

option(PITON_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
set(PITON_INSTRUCTION_SETS "" CACHE STRING
    "Instruction sets to build, with spaces between. native is the best of this CPU. Empty is all")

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

# stubgen imports the module, which a cross or sanitizer build cannot simply do. The stub is
# committed, so that mypy needs no build. An editable install updates it, and a test checks it.
if(NOT CMAKE_CROSSCOMPILING AND NOT PITON_SANITIZE)
  nanobind_add_stub(piton_stub MODULE _native OUTPUT _native.pyi DEPENDS _native
                    PYTHON_PATH $<TARGET_FILE_DIR:_native>
                    PATTERN_FILE ${CMAKE_SOURCE_DIR}/csrc/bindings/stub_patterns.txt)
  if(SKBUILD_STATE STREQUAL "editable")
    add_custom_command(TARGET piton_stub POST_BUILD COMMAND ${CMAKE_COMMAND} -E copy_if_different
                       _native.pyi ${CMAKE_SOURCE_DIR}/src/vllm_piton/devices/cpu/_native.pyi)
  endif()
endif()

separate_arguments(requested_sets UNIX_COMMAND "${PITON_INSTRUCTION_SETS}")
if("native" IN_LIST requested_sets)
  if(CMAKE_CROSSCOMPILING)
    message(FATAL_ERROR "PITON_INSTRUCTION_SETS=native cannot be cross-compiled. Name the sets.")
  endif()
  try_run(probe_status probe_built ${CMAKE_BINARY_DIR}/probe
          ${CMAKE_SOURCE_DIR}/csrc/best_instruction_set.cpp
          COMPILE_OUTPUT_VARIABLE probe_log RUN_OUTPUT_VARIABLE best_set)
  if(NOT probe_built OR NOT probe_status EQUAL 0)
    message(FATAL_ERROR "PITON_INSTRUCTION_SETS=native cannot detect this CPU: ${probe_log}")
  endif()
  message(STATUS "The best instruction set of this CPU is ${best_set}")
  list(TRANSFORM requested_sets REPLACE "^native$" ${best_set})
endif()

# At start-up each of these is checked against its plain set, which takes over after a mismatch.
set(checked_sets amx avx_vnni neon_i8mm)
set(plain_sets avx512_bf16 avx2 neon_bf16)
foreach(checked plain IN ZIP_LISTS checked_sets plain_sets)
  if(checked IN_LIST requested_sets)
    list(APPEND requested_sets ${plain})
  endif()
endforeach()

function(add_instruction_set name)
  if(requested_sets AND NOT name IN_LIST requested_sets)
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
  add_instruction_set(avx_vnni ${avx2} -mavxvnni)
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_vnni ${avx512} -mavx512vnni)
  add_instruction_set(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16)
  add_instruction_set(amx ${avx512} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-bf16 -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -DPITON_NEON -march=armv8-a)
  add_instruction_set(neon_dot -DPITON_NEON -march=armv8.2-a+dotprod)
  add_instruction_set(neon_bf16 -DPITON_NEON -march=armv8.2-a+dotprod+bf16)
  add_instruction_set(neon_i8mm -DPITON_NEON -march=armv8.2-a+dotprod+bf16+i8mm)
endif()

foreach(name IN LISTS requested_sets)
  if(NOT TARGET ${name})
    message(FATAL_ERROR "PITON_INSTRUCTION_SETS has ${name}, which is no instruction set of "
                        "${CMAKE_SYSTEM_PROCESSOR}. Use native, or leave it empty for all.")
  endif()
endforeach()
