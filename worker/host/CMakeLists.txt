parorch_library(host_side . parorch_program Threads::Threads)
# In every kind of build, since these loops are what an offloaded step waits for. Without
# contraction, every width of vector gives the same bits, so replicas on unlike hosts stay equal.
set_source_files_properties(adamw.cpp PROPERTIES COMPILE_OPTIONS
  "-O3;-fopenmp-simd;-fno-math-errno;-fno-trapping-math;-ffp-contract=off")
