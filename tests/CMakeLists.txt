find_package(doctest REQUIRED)

# Optimising the tests themselves would take minutes longer than it saves.
add_compile_options(-O0)

parorch_library(test_support support doctest::doctest parorch_base)

parorch_tests(program parorch_train parorch_analysis)

parorch_tests(config parorch_config)

parorch_tests(model parorch_train)
# It compiles the manual's example of a family.
set(manual ${PROJECT_SOURCE_DIR}/docs/extending.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${manual})
file(READ ${manual} text)
string(REGEX MATCH "```cpp\n([^`]*)" _ "${text}")
file(CONFIGURE OUTPUT manuals_family.inc CONTENT "@CMAKE_MATCH_1@" @ONLY)
target_include_directories(test-model PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

parorch_tests(group parorch_group parorch_keeper)
add_dependencies(test-group parorch)

add_test(NAME diagnose
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/diagnose/diagnose_test.py $<TARGET_FILE:parorch>)

parorch_tests(slurm)

if(parorch_has_cuda)
  parorch_tests(cuda parorch_cuda parorch_cpu_kernels parorch_train)
  target_compile_options(test-cuda PRIVATE -O2)  # It fills and compares large tensors.
endif()
parorch_tests(cpu parorch_cpu)
parorch_tests(inputs parorch_data)
parorch_library(training_cases training/cases parorch_test_support Threads::Threads)
parorch_tests(training parorch_training_cases parorch_config parorch_host_side parorch_train)
parorch_tests(training-gpu parorch_training_cases)
parorch_tests(pretrained)
parorch_tests(verify parorch_verify)
add_executable(test-faulty-worker verify/faulty_worker/main.cpp)
target_link_libraries(test-faulty-worker PRIVATE parorch_cpu parorch_rank)
add_dependencies(test-verify test-faulty-worker)

parorch_tests(plan parorch_planning)
add_executable(test-exporter plan/exporter/main.cpp)
target_link_libraries(test-exporter PRIVATE parorch_planning)
add_test(NAME export-parsers
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/plan/export_parsers_test.py $<TARGET_FILE:test-exporter>)
set_tests_properties(export-parsers PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900)
parorch_tests(hardware parorch_analysis)
add_executable(bench-links EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/links.cpp)
target_link_libraries(bench-links PRIVATE parorch_analysis)
parorch_tests(finetune parorch_training_cases parorch_finetune parorch_planning)
parorch_tests(binding parorch_binding)
add_test(NAME make-tokens COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/make-tokens/make_tokens_test.py
  --parorch $<TARGET_FILE:parorch>)
set_tests_properties(make-tokens PROPERTIES
  SKIP_RETURN_CODE 77 ENVIRONMENT PYTHONPATH=${PROJECT_SOURCE_DIR}/.deps/python)
add_test(NAME hub COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/hub/hub_test.py $<TARGET_FILE:parorch>)
set_tests_properties(hub PROPERTIES
  SKIP_RETURN_CODE 77 ENVIRONMENT PYTHONPATH=${PROJECT_SOURCE_DIR}/.deps/python)
parorch_tests(standin parorch_standin_answer parorch_analysis)
foreach(name measure projection saved)
  add_test(NAME ${name}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/outside/${name}_test.py $<TARGET_FILE:parorch>)
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900)
endforeach()
parorch_tests(comm parorch_comm)
parorch_tests(report parorch_accept parorch_report)
add_test(NAME report-page
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/report/page_test.py $<TARGET_FILE:parorch>)
set_tests_properties(report-page PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
parorch_tests(compare parorch_compare)
parorch_tests(fuzz parorch_compare)
target_sources(test-fuzz PRIVATE ${PROJECT_SOURCE_DIR}/fuzz/targets.cpp)
parorch_tests(sweep parorch_run)
add_test(NAME soak COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/soak/soak.py
  --parorch $<TARGET_FILE:parorch> --configs 20 --kills 5 --seed 1)
add_test(NAME stored COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/stored/stored_test.py $<TARGET_FILE:parorch>)
parorch_tests(install parorch_config)
add_library(old-driver MODULE install/old_driver/driver.cpp)
set_target_properties(old-driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/old-driver)
add_dependencies(test-install old-driver)
target_compile_definitions(test-install PRIVATE PARORCH_CPACK="${CMAKE_CPACK_COMMAND}")
add_test(NAME docs COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/docs/docs_test.py $<TARGET_FILE:parorch>)

# These judge by deadlines or by speed, which a busy neighbour would upset.
set_tests_properties(comm compare group measure plan projection slurm soak sweep training-gpu
  PROPERTIES RUN_SERIAL ON)

# A name such as a/b is a Hub id, and must reach neither the network nor the user's own cache.
get_directory_property(offline TESTS)
list(REMOVE_ITEM offline hub pretrained)
set_property(TEST ${offline} APPEND PROPERTY
  ENVIRONMENT HF_HUB_OFFLINE=1 HF_HUB_CACHE=${PROJECT_BINARY_DIR}/no-models)

if(PARORCH_SANITIZE)
  # Many cases expect a process to fail, so reports go to a folder, which must stay empty.
  set(reports ${PROJECT_BINARY_DIR}/sanitizer-reports)
  get_directory_property(tests TESTS)
  set(options log_path=${reports}/report:malloc_context_size=8:print_stacktrace=1)
  set_tests_properties(${tests} PROPERTIES TIMEOUT 3600 FIXTURES_REQUIRED reports
    ENVIRONMENT_MODIFICATION "ASAN_OPTIONS=set:${options};UBSAN_OPTIONS=set:${options}")
  add_test(NAME clear-reports COMMAND sh -c [[rm -rf "$0" && mkdir "$0"]] ${reports})
  add_test(NAME no-reports COMMAND sh -c [[test -d "$0" && ! grep -r . "$0"]] ${reports})
  set_tests_properties(clear-reports PROPERTIES FIXTURES_SETUP reports)
  set_tests_properties(no-reports PROPERTIES FIXTURES_CLEANUP reports)
endif()
