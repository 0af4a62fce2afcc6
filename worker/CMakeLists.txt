add_subdirectory(host)

parorch_library(rank rank parorch_host_side parorch_collective parorch_finetune parorch_plan
  parorch_analysis parorch_config parorch_data parorch_protocol parorch_train Threads::Threads)

add_subdirectory(standin)
add_library(parorch-python-path MODULE preload/python_path.cpp)
parorch_preloaded(parorch-python-path)

if(parorch_has_cpu)
  add_subdirectory(cpu)
endif()
if(parorch_has_cuda)
  add_subdirectory(cuda)
endif()
