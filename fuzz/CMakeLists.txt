add_executable(parorch-fuzz main.cpp targets.cpp)
target_link_options(parorch-fuzz PRIVATE -fsanitize=fuzzer)
target_link_libraries(parorch-fuzz PRIVATE parorch_compare)
