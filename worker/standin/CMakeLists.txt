add_library(parorch_standin_answer STATIC answer.cpp)
target_link_libraries(parorch_standin_answer PUBLIC parorch_options)
if(NOT parorch_has_cuda)
  return()
endif()

add_library(parorch-standin MODULE answer.cpp device.cu nccl.cpp link.cpp)
parorch_preloaded(parorch-standin)
target_include_directories(parorch-standin SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
target_compile_options(parorch-standin PRIVATE
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${PARORCH_WERROR}>>:--Werror=all-warnings>")
# It has a CUDA runtime of its own and shows only NCCL's names, so the program keeps its own.
target_link_libraries(parorch-standin PRIVATE CUDA::cudart_static)
target_link_options(parorch-standin PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-Bsymbolic)
