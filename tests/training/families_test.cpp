#include <doctest/doctest.h>

#include "tests/training/cases/cases.hpp"

namespace parorch::test {
namespace {

TEST_CASE("every family trains as in PyTorch under each kind of parallelism") {
  std::vector<Case> cases;
  for (const std::string& model : kFamilyReferences) {
    cases.push_back(reference_case(model, "plain", "--ranks 1"));
    cases.push_back(reference_case(model, "clipped", "--tp 2 --sequence-parallel"));
    cases.push_back(reference_case(model, "plain", "--pp 2 --micro-batch 2 --recompute full"));
    cases.push_back(reference_case(model, "clipped", "--ranks 2 --strategy zero3 --micro-batch 2"));
    // Most have two key-value heads.
    cases.push_back(reference_case(model, "plain", "--tp 4 --micro-batch 4"));
  }
  run_cases(cases, "cpu", 2);
}

TEST_CASE("LoRA trains as in PEFT under every kind of layout") {
  std::vector<Case> cases;
  for (const std::string& model : kLoraReferences) {
    for (const char* layout :
         {"--ranks 1", "--tp 2 --sequence-parallel", "--tp 4 --recompute full",
          "--pp 2 --micro-batch 2", "--ranks 2 --strategy zero3 --micro-batch 2",
          "--ranks 2 --strategy zero1 --offload optimizer",
          "--ranks 8 --tp 2 --pp 2 --strategy zero2 --micro-batch 1 --sequence-parallel"}) {
      cases.push_back(reference_case(model, "lora", layout));
    }
  }
  run_cases(cases, "cpu", 2);
}

}  // namespace
}  // namespace parorch::test
