parorch_library(base base fmt::fmt nlohmann_json::nlohmann_json)

parorch_library(protocol protocol parorch_base)
