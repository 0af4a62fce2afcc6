include(BoostProcess)

parorch_library(process process parorch_base parorch_boost)
parorch_library(classify classify parorch_protocol)
parorch_library(group group parorch_classify parorch_process)

parorch_library(keeper keeper parorch_process)
add_executable(parorch-keeper keeper/main.cpp)
target_link_libraries(parorch-keeper PRIVATE parorch_keeper)
install(TARGETS parorch-keeper)
# Whatever runs groups starts the keeper from its own folder.
add_dependencies(parorch_group parorch-keeper)
