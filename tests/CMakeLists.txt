find_package(doctest REQUIRED)

parorch_library(test_support support doctest::doctest parorch_base)

parorch_tests(program parorch_train parorch_analysis)

parorch_tests(config parorch_config)

parorch_tests(group parorch_group parorch_keeper)

parorch_tests(slurm)

if(parorch_has_cuda)
  parorch_tests(cuda parorch_cuda parorch_cpu_kernels parorch_train)
endif()
