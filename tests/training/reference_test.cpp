#include <doctest/doctest.h>

#include "tests/training/cases/cases.hpp"

namespace parorch::test {
namespace {

/// The layouts take turns at plain and clipped, without and with recompute.
void check_layouts(const std::string& model, const Words& layouts) {
  std::vector<Case> cases;
  for (const std::string& layout : layouts) {
    const std::size_t turn = cases.size();
    cases.push_back(reference_case(model, turn % 2 == 0 ? "plain" : "clipped",
                                   layout + (turn % 4 < 2 ? "" : " --recompute full")));
  }
  run_cases(cases, "cpu", 2);
}

TEST_CASE("GPT-2 trains as in PyTorch on one rank and in the four main layouts") {
  std::vector<Case> cases;
  for (const std::string& layout : kMainLayouts) {
    for (const char* variant : {"plain", "clipped"}) {
      for (const char* recompute : {" --recompute none", " --recompute full"}) {
        cases.push_back(reference_case("gpt2-tiny", variant, layout + recompute));
      }
    }
  }
  run_cases(cases, "cpu", 2);
}

TEST_CASE("GPT-2 trains as in PyTorch in every other kind of layout") {
  check_layouts("gpt2-tiny", {
                                 "--ranks 1 --micro-batch 1",
                                 "--ranks 2 --strategy zero0 --micro-batch 2 --bucket-mb 0.1",
                                 "--ranks 4 --strategy zero1 --micro-batch 1",
                                 "--ranks 4 --strategy zero2 --micro-batch 1 --bucket-mb 0.1",
                                 "--ranks 8 --strategy zero3",
                                 "--ranks 2 --strategy zero3 --micro-batch 2 --overlap=false",
                                 "--tp 4 --sequence-parallel --micro-batch 8",
                                 "--pp 3",
                                 "--pp 4 --micro-batch 4",
                                 "--pp 2 --virtual-stages 2 --micro-batch 2",
                                 "--ranks 6 --pp 3 --strategy zero3",
                                 "--ranks 8 --tp 2 --pp 2 --strategy zero1",
                                 "--ranks 8 --tp 2 --pp 2 --strategy zero2 --virtual-stages 2",
                                 "--ranks 8 --tp 2 --pp 2 --strategy zero3 --sequence-parallel",
                             });
}

TEST_CASE("Llama trains as in PyTorch in every kind of layout") {
  check_layouts("llama-tiny",
                {
                    "--ranks 1 --micro-batch 24",
                    "--ranks 1 --micro-batch 6",
                    "--ranks 4 --strategy zero0",
                    "--ranks 3 --strategy zero1 --micro-batch 4",
                    "--ranks 6 --strategy zero2 --micro-batch 2",
                    "--ranks 8 --strategy zero3",
                    "--tp 4 --micro-batch 24",
                    "--tp 2 --pp 2",
                    "--ranks 6 --tp 2 --strategy zero3 --sequence-parallel --micro-batch 8",
                    "--pp 5 --micro-batch 12",
                    "--pp 8",
                    "--pp 4 --virtual-stages 2 --micro-batch 4",
                    "--pp 2 --virtual-stages 3 --micro-batch 8",
                    "--tp 4 --pp 2 --sequence-parallel --micro-batch 12",
                    "--ranks 8 --tp 2 --pp 2 --strategy zero2 --micro-batch 4",
                    "--ranks 6 --pp 3 --strategy zero3 --virtual-stages 2 --micro-batch 4",
                });
}

TEST_CASE("fp16 weights, odd sizes and a vocabulary shard that is all padding") {
  check_layouts("gpt2-odd", {"--ranks 1", "--tp 3", "--ranks 3 --strategy zero3",
                             "--tp 3 --pp 2 --sequence-parallel --micro-batch 3"});
}

TEST_CASE("sharded bf16 weights, Llama 3 rope scaling and a tied Llama head") {
  check_layouts("llama3-odd",
                {"--ranks 1", "--tp 2", "--tp 2 --pp 3", "--ranks 6 --pp 2 --strategy zero3"});
}

TEST_CASE("Llama's padding token gets no gradient from its lookups") {
  check_layouts("llama-pad", {"--ranks 1", "--tp 2", "--ranks 2 --strategy zero3 --micro-batch 1"});
}

}  // namespace
}  // namespace parorch::test
