parorch_library(base base Boost::headers fmt::fmt nlohmann_json::nlohmann_json)

parorch_library(protocol protocol parorch_base)

parorch_library(program program parorch_base)
parorch_library(train train parorch_config parorch_program)
file(GLOB layers CONFIGURE_DEPENDS train/layers/*.cpp)
target_sources(parorch_train PRIVATE ${layers})
parorch_library(analysis analysis parorch_program)
parorch_embed_profiles(parorch_analysis hardware)

parorch_library(collective collective parorch_base)

parorch_library(hub hub parorch_base)
parorch_library(model model parorch_hub)
parorch_add_families(parorch_model model/families)
parorch_library(config config parorch_model)
parorch_embed_profiles(parorch_config stacks)
parorch_library(data data parorch_train)
find_package(ZLIB REQUIRED)
parorch_library(finetune finetune parorch_data ZLIB::ZLIB)
parorch_library(plan plan parorch_analysis parorch_config parorch_train Threads::Threads)
