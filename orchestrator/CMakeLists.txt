include(BoostProcess)

parorch_library(process process parorch_base parorch_boost)
parorch_library(classify classify parorch_protocol)
find_path(HWLOC_INCLUDE_DIR hwloc.h REQUIRED)
find_library(HWLOC_LIBRARY hwloc REQUIRED)
parorch_library(binding binding parorch_host ${HWLOC_LIBRARY})
target_include_directories(parorch_binding SYSTEM PUBLIC ${HWLOC_INCLUDE_DIR})
parorch_library(group group parorch_binding parorch_classify parorch_host)

parorch_library(keeper keeper parorch_binding parorch_process)
add_executable(parorch-keeper keeper/main.cpp)
target_link_libraries(parorch-keeper PRIVATE parorch_keeper)
# Whatever runs groups starts the keeper from its own folder.
add_dependencies(parorch_group parorch-keeper)

parorch_library(host host parorch_config parorch_process)
target_compile_definitions(parorch_host PUBLIC PARORCH_VERSION="${PROJECT_VERSION}")
parorch_library(record record parorch_group parorch_train)
parorch_library(run run
  parorch_data parorch_host parorch_plan parorch_record spdlog::spdlog)
parorch_library(sweep sweep parorch_run)
parorch_library(verify verify parorch_analysis parorch_run)
parorch_library(slurm slurm parorch_run)
parorch_library(planning plan parorch_run)
parorch_library(finetuning finetune parorch_finetune parorch_run)
find_package(yaml-cpp REQUIRED)
# Its target got a namespace in version 0.8.
parorch_library(comm comm parorch_collective parorch_run
  $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp>)
parorch_library(accept accept parorch_comm)
parorch_library(report report parorch_comm)
parorch_embed_text(parorch_report report/page/page.css report/page/page.js)
find_package(ZLIB REQUIRED)
parorch_library(compare compare parorch_report ZLIB::ZLIB)

find_package(CLI11 2.1 REQUIRED)
parorch_library(cli cli parorch_accept parorch_compare parorch_finetuning parorch_planning
  parorch_slurm parorch_sweep parorch_verify CLI11::CLI11)
add_executable(parorch cli/main.cpp)
target_link_libraries(parorch PRIVATE parorch_cli)
add_dependencies(parorch parorch-python-path)
if(TARGET parorch-standin)
  add_dependencies(parorch parorch-standin)
endif()
set(built_with "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
foreach(library Boost CLI11 fmt nlohmann_json spdlog yaml-cpp)
  string(APPEND built_with ", ${library} ${${library}_VERSION}")
endforeach()
set_source_files_properties(cli/help.cpp PROPERTIES
  COMPILE_DEFINITIONS "PARORCH_BUILT_WITH=\"${built_with}\"")
