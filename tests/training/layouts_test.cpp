// cp, shard_ranks, selective and partial recompute, and zero-bubble. A reference's 32 tokens make
// chunks of 8 under cp 2, of 4 under cp 4 and of 2 under cp 8.
#include <doctest/doctest.h>

#include "tests/training/cases/cases.hpp"

namespace parorch::test {
namespace {

TEST_CASE("large-job layouts: each key trains as in PyTorch, alone and combined") {
  std::vector<Case> cases;
  std::size_t turn = 0;
  for (const std::string& model : kLayoutKeyReferences) {
    for (const std::string& layout : kLayoutKeysAlone + kLayoutKeysCombined)
      cases.push_back(reference_case(model, turn++ % 2 == 0 ? "plain" : "clipped", layout));
  }
  run_cases(cases, "cpu", 2);
}

TEST_CASE("large-job layouts: kinds of attention, experts, LoRA and offload") {
  run_cases(layout_key_cases(), "cpu", 2);
}

TEST_CASE("large-job layouts: long rings, deep pipelines and odd degrees") {
  std::vector<Case> cases;
  for (const auto& [model, layout] : std::initializer_list<std::pair<const char*, const char*>>{
           {"gpt2-tiny", "--cp 8 --micro-batch 2"},
           {"gpt2-tiny", "--cp 2 --strategy zero2 --overlap=false"},
           {"gpt2-tiny", "--ranks 2 --strategy zero3 --shard-ranks 1"},
           {"gpt2-tiny", "--recompute full --recompute-layers 0"},
           {"mistral-tiny", "--cp 8 --micro-batch 2"},
           {"qwen2-sliding", "--cp 4 --recompute full"},
           {"phi3-longrope", "--cp 2"},
           {"gpt-neox-tiny", "--cp 2 --recompute selective"},
           {"olmo2-tiny", "--cp 2 --tp 2 --recompute selective"},
           {"qwen3-tiny", "--cp 2 --tp 4"},
           {"llama3-odd", "--ranks 6 --strategy zero1 --shard-ranks 3"},
           {"llama3-odd", "--ranks 6 --cp 2 --strategy zero3 --shard-ranks 3"},
           {"llama3-odd", "--pp 3 --pipeline-schedule zero-bubble --micro-batch 3"},
           {"llama-tiny", "--pp 4 --pipeline-schedule zero-bubble --micro-batch 3"},
           {"llama-tiny",
            "--pp 4 --virtual-stages 2 --pipeline-schedule zero-bubble "
            "--micro-batch 4 --recompute full --recompute-layers 1"}}) {
    cases.push_back(reference_case(model, "clipped", layout));
  }
  run_cases(cases, "cpu", 2);
}

TEST_CASE("fp8 follows the references") { run_cases(fp8_cases(), "cpu", 2); }

}  // namespace
}  // namespace parorch::test
