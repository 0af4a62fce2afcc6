#include <doctest/doctest.h>

#include "tests/training/cases/cases.hpp"

namespace parorch::test {
namespace {

TEST_CASE("mixtures of experts train as in PyTorch under each kind of parallelism") {
  std::vector<Case> cases;
  for (const std::string& model : kExpertReferences) {
    cases.push_back(reference_case(model, "plain", "--ranks 1"));
    for (const char* layout :
         {"--ranks 2 --ep 2", "--ranks 4 --ep 2 --tp 2 --strategy zero1",
          "--ranks 4 --ep 2 --pp 2 --micro-batch 2 --recompute full",
          "--ranks 4 --ep 2 --strategy zero2 --offload optimizer --micro-batch 1"}) {
      cases.push_back(reference_case(model, "plain", layout));
    }
    for (const char* layout : {"--ranks 4 --ep 4 --strategy zero1", "--tp 4 --micro-batch 4",
                               "--ranks 4 --ep 2 --tp 2 --sequence-parallel --strategy zero3",
                               "--ranks 4 --ep 2 --strategy zero3 --micro-batch 1"}) {
      cases.push_back(reference_case(model, untied_variant(model), layout));
    }
  }
  run_cases(cases, "cpu", 2);
}

TEST_CASE("the experts' load-balancing loss and capacity follow PyTorch's microbatches") {
  std::vector<Case> cases;
  for (const std::string& model : kRoutingReferences) {
    for (const char* variant : {"router_loss", "capacity"}) {
      for (const char* layout :
           {"--ranks 1", "--ranks 4 --ep 4", "--ranks 4 --ep 2 --tp 2 --sequence-parallel",
            "--ranks 4 --ep 2 --pp 2 --strategy zero3 --recompute full"}) {
        cases.push_back(reference_case(model, variant, layout));
      }
    }
  }
  run_cases(cases, "cpu", 2);
}

TEST_CASE("LoRA beside frozen experts trains as in PEFT") {
  std::vector<Case> cases;
  for (const std::string& model : kExpertLoraReferences) {
    for (const char* layout :
         {"--ranks 1", "--ranks 4 --ep 2 --tp 2 --sequence-parallel", "--tp 4 --recompute full",
          "--ranks 4 --ep 2 --strategy zero3 --micro-batch 1",
          "--ranks 4 --ep 2 --pp 2 --strategy zero1 --micro-batch 2 --offload optimizer"}) {
      cases.push_back(reference_case(model, "lora", layout));
    }
  }
  run_cases(cases, "cpu", 2);
}

}  // namespace
}  // namespace parorch::test
