parorch_library(cpu_kernels kernels parorch_program)
target_include_directories(parorch_cpu_kernels SYSTEM PRIVATE ${OPENBLAS_INCLUDE_DIR})
target_link_libraries(parorch_cpu_kernels PRIVATE ${OPENBLAS_LIBRARY} OpenMP::OpenMP_CXX)
# These let square roots and selections vectorise. Unlike -ffast-math, they keep NaNs and order.
target_compile_options(parorch_cpu_kernels PRIVATE
  -fno-math-errno -fno-trapping-math -ffp-contract=fast)

parorch_library(cpu . parorch_collective parorch_cpu_kernels parorch_host_side ${GLOO_LIBRARY}
  Threads::Threads)
target_include_directories(parorch_cpu SYSTEM PRIVATE ${GLOO_INCLUDE_DIR})

add_executable(parorch-worker-cpu main.cpp)
target_link_libraries(parorch-worker-cpu PRIVATE parorch_cpu parorch_rank)
