# The module cwt_ext._cuda: built whenever nvcc is found, with or without a GPU, unless CWT_CUDA=0.
# CWT_CUDA=1 makes a missing nvcc an error.
set(switch "$ENV{CWT_CUDA}")
if(NOT switch MATCHES "^[01]?$")
  message(FATAL_ERROR "CWT_CUDA must be 0 or 1, not '${switch}'.")
endif()
find_program(nvcc NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
             PATH_SUFFIXES bin NO_CACHE)
if(switch STREQUAL "1" AND NOT nvcc)
  message(FATAL_ERROR "CWT_CUDA=1, but nvcc is not on the PATH or under CUDA_HOME.")
elseif(switch STREQUAL "0" OR NOT nvcc)
  message(STATUS "Building without the CUDA kernels")
  # One from an earlier build would be installed with the rest, and no longer match it.
  file(GLOB stale ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/_cuda.*.so)
  if(stale)
    file(REMOVE ${stale})
  endif()
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${nvcc})
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
  message(FATAL_ERROR "The CUDA kernels need nvcc 12 or newer, not ${CMAKE_CUDA_COMPILER_VERSION}.")
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE supported
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "sm_[0-9]+" supported "${supported}")
include(architectures.cmake)
cwt_cuda_architectures("$ENV{TORCH_CUDA_ARCH_LIST}" "${supported}" flags architectures)
list(JOIN architectures " " architectures)
message(STATUS "Building the CUDA kernels for ${architectures}")

pybind11_add_module(_cuda NO_EXTRAS backward.cu forward.cu plain_loop.cu mma_loop.cu plan.cu
                    ../python/cuda.cpp)
set_target_properties(_cuda PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON
                      CUDA_RUNTIME_LIBRARY Static)
target_compile_definitions(_cuda PRIVATE CWT_CUDA_ARCHITECTURES="${architectures}")
# Flushing denormals, as the CPU kernels do, shortens the exponentials in the time loop.
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-ftz=true;-Xptxas=-warn-spills;${flags}>")
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# Keeps our copy of the runtime apart from the one that torch loads.
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
