# Decides whether the CPU worker is built, and sets parorch_has_cpu.

set(parorch_has_cpu FALSE)
if(NOT PARORCH_WORKERS)
  return()
endif()

find_package(OpenMP QUIET COMPONENTS CXX)
# By their files, since distributions disagree on these two libraries' CMake packages.
find_path(OPENBLAS_INCLUDE_DIR openblas_config.h PATH_SUFFIXES openblas)
find_library(OPENBLAS_LIBRARY openblas)
find_path(GLOO_INCLUDE_DIR gloo/context.h)
find_library(GLOO_LIBRARY gloo)

if(NOT OpenMP_CXX_FOUND)
  set(cpu_problem "the compiler has no OpenMP")
elseif(NOT OPENBLAS_INCLUDE_DIR OR NOT OPENBLAS_LIBRARY)
  set(cpu_problem "OpenBLAS was not found (add its folder to CMAKE_PREFIX_PATH)")
elseif(NOT GLOO_INCLUDE_DIR OR NOT GLOO_LIBRARY)
  set(cpu_problem "Gloo was not found (add its folder to CMAKE_PREFIX_PATH)")
else()
  set(parorch_has_cpu TRUE)
  return()
endif()
message(WARNING "Building without the CPU worker: ${cpu_problem}")
