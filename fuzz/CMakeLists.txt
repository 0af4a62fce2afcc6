# The parsers are compiled again here, with coverage and sanitizers.
set(parsers
  common/analysis/claims
  common/base/cpus common/base/json_file common/base/loose_json common/base/spelling
  common/base/terminal common/base/text common/base/text_file common/base/words
  common/config/config common/config/keys common/config/model common/config/values
  common/data/mapped_file common/data/safetensors
  common/protocol/messages common/protocol/status
  orchestrator/classify/output_reader orchestrator/classify/signatures
  orchestrator/classify/pattern_index orchestrator/classify/finding orchestrator/classify/loss_watch
  orchestrator/classify/lines orchestrator/comm/sizes orchestrator/group/rank_messages
  orchestrator/compare/comparison orchestrator/input/input_file orchestrator/compare/names
  orchestrator/compare/phrases orchestrator/compare/table_profile orchestrator/compare/table_text
  orchestrator/compare/trace_file orchestrator/compare/trace_profile orchestrator/compare/verdict
  common/config/hugging_face orchestrator/process/frames)
list(TRANSFORM parsers REPLACE ".+" "${PROJECT_SOURCE_DIR}/\\0.cpp")
find_package(ZLIB REQUIRED)
add_executable(parorch-fuzz main.cpp targets.cpp ${parsers})
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(parorch-fuzz PRIVATE ${sanitizers} -gline-tables-only)
target_compile_definitions(parorch-fuzz PRIVATE _GLIBCXX_ASSERTIONS)
target_link_options(parorch-fuzz PRIVATE ${sanitizers})
target_link_libraries(parorch-fuzz PRIVATE
  parorch_options Boost::headers fmt::fmt nlohmann_json::nlohmann_json ZLIB::ZLIB)
