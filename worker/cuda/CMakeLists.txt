foreach(folder kernels hopper)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cu)
  add_library(parorch_cuda_${folder} STATIC ${sources})
  target_link_libraries(parorch_cuda_${folder} PUBLIC parorch_options CUDA::cudart_static)
  target_compile_options(parorch_cuda_${folder} PRIVATE
    --expt-relaxed-constexpr -Xcompiler=-Wall,-Wextra,-Wswitch-enum,-Wno-missing-field-initializers
    "$<$<BOOL:${PARORCH_WERROR}>:--Werror=all-warnings;-Xcompiler=-Werror>")
endforeach()
# Ada runs Ampere's code, but has fp8 only in its own.
set_source_files_properties(kernels/quantize.cu kernels/grouped_matmul.cu PROPERTIES
  COMPILE_OPTIONS -gencode=arch=compute_89,code=sm_89)
# These use instructions that only Hopper has, and are started only there.
set_target_properties(parorch_cuda_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(parorch_cuda_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)

find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${library_hints} PATH_SUFFIXES include)
find_library(CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${library_hints} PATH_SUFFIXES lib lib64)
find_path(CUDNN_FRONTEND_DIR cudnn_frontend.h
  HINTS ${PROJECT_SOURCE_DIR}/.deps/cudnn-frontend ${library_hints} PATH_SUFFIXES include)
if(CUDNN_INCLUDE_DIR AND CUDNN_LIBRARY AND CUDNN_FRONTEND_DIR)
  add_library(parorch_cudnn STATIC cudnn/frontend.cpp)
  target_include_directories(parorch_cudnn SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR} ${CUDNN_FRONTEND_DIR})
  target_link_libraries(parorch_cudnn PRIVATE ${CUDNN_LIBRARY})
  # It only describes graphs; optimising that would take minutes and gain nothing.
  target_compile_options(parorch_cudnn PRIVATE -O0)
else()
  message(WARNING "cuDNN 9 or its frontend headers were not found, so attention will be slow. "
    "Set CUDNN_ROOT; scripts/quickstart fetches the headers.")
  add_library(parorch_cudnn STATIC cudnn/absent.cpp)
endif()
target_link_libraries(parorch_cudnn PRIVATE parorch_cuda_runtime)

parorch_library(cuda_runtime runtime parorch_program CUDA::cudart_static)
parorch_library(cuda . parorch_cuda_runtime parorch_cuda_kernels parorch_cuda_hopper parorch_cudnn
  parorch_collective parorch_host_side CUDA::cublasLt ${NCCL_LIBRARY} ${CMAKE_DL_LIBS} Threads::Threads)
target_include_directories(parorch_cuda SYSTEM PUBLIC ${NCCL_INCLUDE_DIR})

add_executable(parorch-worker-cuda main.cpp)
target_link_libraries(parorch-worker-cuda PRIVATE parorch_cuda parorch_rank)

list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
set_source_files_properties(devices.cpp PROPERTIES
  COMPILE_DEFINITIONS "PARORCH_CUDA_ARCHITECTURES=\"${architectures}\"")
