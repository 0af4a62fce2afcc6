# Decides whether the CUDA worker and the stand-in for NCCL can be built, and sets parorch_has_cuda.

set(PARORCH_CUDA AUTO CACHE STRING "Build the CUDA worker: AUTO (where it can be), ON or OFF")
set(parorch_has_cuda FALSE)
if(NOT PARORCH_CUDA)
  return()
endif()

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # sm_80's code runs on all of Ampere and Ada, and sm_90's PTX on whatever has no code here.
    set(architectures 80-real 90)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
    foreach(blackwell 100 120)
      if(known MATCHES "sm_${blackwell}")
        list(APPEND architectures ${blackwell}-real)
      endif()
    endforeach()
    set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "GPUs to compile for")
  endif()
  enable_language(CUDA)
  # CMake learnt of nvcc's C++20 only in 3.25.2.
  if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_EXTENSIONS OFF)
  find_package(CUDAToolkit 12 QUIET)
  # Environment modules and NVIDIA's own scripts name these in several ways.
  # scripts/conda.sh has the same list, for before there is a CMake.
  set(library_hints ${NCCL_ROOT} ${CUDNN_ROOT} $ENV{NCCL_ROOT} $ENV{NCCL_HOME} $ENV{CUDNN_ROOT}
    $ENV{CUDNN_HOME} $ENV{CUDNN_PATH} $ENV{EBROOTNCCL} $ENV{EBROOTCUDNN}
    ${CUDAToolkit_LIBRARY_ROOT} ${CUDAToolkit_BIN_DIR}/..)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${library_hints} PATH_SUFFIXES include)
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${library_hints} PATH_SUFFIXES lib lib64)
else()
  # Look again next time, when a module may have been loaded.
  unset(CMAKE_CUDA_COMPILER CACHE)
  unset(CMAKE_CUDA_COMPILER)
endif()

if(NOT CUDAToolkit_FOUND)
  set(cuda_problem "no CUDA Toolkit 12 or newer was found (put nvcc on PATH)")
elseif(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  set(cuda_problem "NCCL was not found (set NCCL_ROOT)")
else()
  set(parorch_has_cuda TRUE)
  return()
endif()

if(PARORCH_CUDA STREQUAL "AUTO")
  message(STATUS "Building without the CUDA worker and the stand-in for NCCL: ${cuda_problem}")
else()
  message(FATAL_ERROR "PARORCH_CUDA is ${PARORCH_CUDA}, but ${cuda_problem}")
endif()
