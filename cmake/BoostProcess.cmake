# parorch_boost: Asio and Process v2. Before 1.86 the latter has no library of its own, and
# orchestrator/process/spawn.cpp compiles it.

add_library(parorch_boost INTERFACE)
target_link_libraries(parorch_boost INTERFACE Boost::headers Threads::Threads)
if(Boost_VERSION VERSION_GREATER_EQUAL 1.86)
  find_package(Boost 1.86 CONFIG REQUIRED COMPONENTS process)
  target_link_libraries(parorch_boost INTERFACE Boost::process)
endif()
