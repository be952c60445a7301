cmake_minimum_required(VERSION 3.19)
project(jgs LANGUAGES NONE)

# Without a compiler jgs still installs, and says what is missing when it is run.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "jgs is installed without its CPU kernels, which need GCC or Clang on Linux or macOS.")
  return()
endif()
enable_language(CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib.version as v; print(v.__version__, v.__file__, sep=';', end='')"
  OUTPUT_VARIABLE jaxlib COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT jaxlib jaxlib_version jaxlib_file)
get_filename_component(jaxlib_directory "${jaxlib_file}" DIRECTORY)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG") # the kernels are vectorised by hand; -O3 only compiles slower
add_compile_options(-ffp-contract=off -fwrapv)

add_library(jgs_cpu MODULE csrc/library.cc csrc/parallel.cc csrc/order.cc csrc/kernel_handlers.cc
                           csrc/message_handler.cc csrc/unsorted.cc csrc/printed.cc csrc/launch_handler.cc)
target_link_libraries(jgs_cpu PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(jgs_cpu PROPERTIES SUFFIX ".so")
target_include_directories(jgs_cpu SYSTEM PRIVATE "${jaxlib_directory}/include")
target_compile_definitions(jgs_cpu PRIVATE JGS_JAXLIB_VERSION="${jaxlib_version}")

function(add_kernels instruction_set)
  add_library(${instruction_set} OBJECT csrc/kernels/kernels.cc)
  target_compile_options(${instruction_set} PRIVATE -DJGS_ISA=${instruction_set} ${ARGN})
  target_link_libraries(jgs_cpu PRIVATE ${instruction_set})
endfunction()

add_kernels(portable)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" JGS_X86)
if(JGS_X86)
  target_compile_definitions(jgs_cpu PRIVATE JGS_X86_KERNELS)
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512vl -mavx512bw -mavx512dq)
endif()

install(TARGETS jgs_cpu LIBRARY DESTINATION jgs)
