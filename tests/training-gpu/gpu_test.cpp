// The training cases on CUDA. Ranks share a GPU where there are too few, and every collective then
// waits for time slices, so the layouts here use few microbatches.
#include <doctest/doctest.h>

#include <iostream>
#include <list>
#include <nlohmann/json.hpp>

#include "tests/training/cases/cases.hpp"
#include "tests/training/cases/finetunes.hpp"

namespace parorch::test {
namespace {

constexpr std::size_t kAtOnce = 5;

bool has_gpu() {
  const std::string worker = built("parorch-worker-cuda");
  if (!std::filesystem::exists(worker)) {
    skip("the CUDA worker was not built");
    return false;
  }
  const Json about = Json::parse(Child({worker, "--describe"}).wait().out, nullptr, false);
  const bool found = about.is_object() && !about.value("devices", Json()).empty();
  if (!found) skip("there is no usable GPU");
  return found;
}

/// Each layout runs in fp32 and in bf16: plain in one, and clipped with recompute in the other.
void add_layouts(std::vector<Case>& cases, const std::string& model, const Words& layouts) {
  for (const std::string& layout : layouts) {
    const bool swapped = cases.size() % 4 != 0;

    cases.push_back(reference_case(model, "plain", layout, swapped ? "bf16" : "fp32"));
    cases.push_back(
        reference_case(model, "clipped", layout + " --recompute full", swapped ? "fp32" : "bf16"));
  }
}

TEST_CASE("references: the main layouts") {
  if (!has_gpu()) return;
  std::vector<Case> cases;
  add_layouts(cases, "gpt2-tiny", kMainLayouts);
  run_cases(cases, "cuda", kAtOnce);
}

TEST_CASE("references: Llama and the other kinds of layout") {
  if (!has_gpu()) return;
  std::vector<Case> cases;
  add_layouts(cases, "llama-tiny",
              {"--ranks 1 --micro-batch 12", "--ranks 3 --strategy zero2 --micro-batch 4",
               "--ranks 4 --pp 2 --virtual-stages 2 --strategy zero1 --micro-batch 6",
               "--tp 2 --sequence-parallel --micro-batch 24"});
  add_layouts(cases, "llama3-odd", {"--ranks 4 --tp 2 --strategy zero3", "--pp 3 --micro-batch 3"});
  add_layouts(cases, "gpt2-odd", {"--tp 3 --micro-batch 6 --graph=false --overlap=false"});
  run_cases(cases, "cuda", kAtOnce);
}

TEST_CASE("families: each on one rank, and in one of the layouts") {
  if (!has_gpu()) return;
  const Words layouts = {"--tp 2 --sequence-parallel --micro-batch 8", "--pp 2 --micro-batch 4",
                         "--ranks 2 --strategy zero3", "--tp 4 --micro-batch 8"};
  std::vector<Case> cases;
  std::size_t turn = 0;
  const auto add = [&](const std::string& model, const char* variant) {
    cases.push_back(reference_case(model, variant, "--ranks 1", "fp32"));
    cases.push_back(reference_case(model, variant, "--ranks 1 --recompute full", "bf16"));
    cases.push_back(reference_case(model, variant, layouts[turn++ % layouts.size()], "bf16"));
  };
  for (const std::string& model : kFamilyReferences) add(model, "clipped");
  for (const std::string& model : kLoraReferences) add(model, "lora");
  run_cases(cases, "cuda", 2 * kAtOnce);
}

TEST_CASE("experts: each reference on one rank and with expert parallelism") {
  if (!has_gpu()) return;
  const Words layouts = {"--ranks 4 --ep 2 --tp 2 --sequence-parallel", "--ranks 4 --ep 2 --pp 2",
                         "--ranks 4 --ep 2 --strategy zero3"};
  std::vector<Case> cases;
  std::size_t turn = 0;
  for (const std::string& model : kExpertReferences) {
    cases.push_back(reference_case(model, "plain", "--ranks 1"));
    cases.push_back(reference_case(model, "clipped", "--ranks 1 --recompute full", "bf16"));
    for (const std::string& layout :
         Words{"--ranks 2 --ep 2", "--ranks 4 --ep 4", layouts[turn++ % layouts.size()]})
      cases.push_back(reference_case(model, untied_variant(model), layout));
  }
  for (const char* variant : {"router_loss", "capacity"})
    cases.push_back(reference_case(kRoutingReferences.front(), variant, "--ranks 2 --ep 2"));
  cases.push_back(reference_case(kExpertLoraReferences.front(), "lora", "--ranks 2 --ep 2"));
  cases.push_back(reference_case(kExpertReferences.front(), "plain", "--ranks 2 --ep 2", "bf16"));
  run_cases(cases, "cuda", kAtOnce);
}

/// The models take turns at fp32 and bf16. Rounding in bf16 would choose other experts.
std::vector<Case> layout_key_references(const Words& layouts) {
  std::vector<Case> cases;
  for (std::size_t m = 0; m < kLayoutKeyReferences.size(); ++m) {
    const std::string& model = kLayoutKeyReferences[m];
    for (std::size_t l = 0; l < layouts.size(); ++l) {
      const bool exact = (m + l) % 2 == 0 || model == "mixtral-tiny";
      cases.push_back(
          reference_case(model, exact ? "clipped" : "plain", layouts[l], exact ? "fp32" : "bf16"));
    }
  }
  return cases;
}

TEST_CASE("large-job layouts: each key alone") {
  if (has_gpu()) run_cases(layout_key_references(kLayoutKeysAlone), "cuda", kAtOnce);
}

TEST_CASE("large-job layouts: the keys combined") {
  if (!has_gpu()) return;
  const Words layouts = {
      "--cp 2 --tp 2 --sequence-parallel --strategy zero1 --recompute selective --micro-batch 8",
      "--cp 2 --pp 2 --strategy zero3 --shard-ranks 1 --pipeline-schedule zero-bubble "
      "--recompute full --recompute-layers 1"};
  run_cases(layout_key_references(layouts), "cuda", kAtOnce);
}

TEST_CASE("large-job layouts: kinds of attention, experts, LoRA and offload") {
  if (!has_gpu()) return;
  std::vector<Case> cases = layout_key_cases();
  for (const char* model : {"qwen2-sliding", "gemma2-tiny", "gpt-oss-tiny", "deepseek-v3-tiny"})
    cases.push_back(reference_case(model, "plain", "--cp 2 --micro-batch 8", "bf16"));
  run_cases(cases, "cuda", kAtOnce);
}

TEST_CASE("fp8") {
  if (!has_gpu()) return;
  const Json about = Json::parse(Child({built("parorch-worker-cuda"), "--describe"}).wait().out);
  if (std::stod(about["devices"][0]["capability"].get<std::string>()) < 8.9)
    return skip("the GPU has no fp8");
  run_cases(fp8_cases(), "cuda", 2 * kAtOnce);
}

TEST_CASE("offload") {
  if (!has_gpu()) return;
  std::vector<Case> cases = offload_cases();
  for (const auto& [variant, flags] : std::initializer_list<std::pair<const char*, const char*>>{
           {"plain", "--ranks 1 --offload optimizer"},
           {"plain", "--ranks 1 --offload optimizer --pin-memory=false"},
           {"clipped", "--ranks 1 --offload optimizer --grad-dtype fp32 --graph=false"},
           {"zenflow", "--ranks 1 --overlap=false"},
           {"zenflow_overlap", "--ranks 1 --grad-dtype fp32"},
           {"zenflow_everything", "--ranks 1 --pin-memory=false"},
           {"zenflow_everything", "--ranks 4 --tp 2 --strategy zero3"}}) {
    cases.push_back(reference_case("gpt2-tiny", variant, flags, "bf16"));
  }
  run_cases(cases, "cuda", kAtOnce);
}

TEST_CASE("verify") {
  if (!has_gpu()) return;
  const TempDir out;
  std::list<Child> children;
  for (const char* flags : {"--ranks 2 --strategy zero1", "--tp 2 --pp 2 --batch 1 --micro-batch 2",
                            "--ranks 2 --strategy zero3 --model tests/data/reference/llama-tiny"}) {
    children.emplace_back(Words{built("parorch"), "verify", "--backend", "cuda", "--share-gpus",
                                "--out", out.path()} +
                          words_of(flags));
  }
  for (Child& child : children) {
    const Finished run = child.wait();
    std::cout << run.out;
    CHECK_MESSAGE(run.exit_code == 0, run.err);
  }
}

TEST_CASE("finetune") {
  if (!has_gpu()) return;
  const Tuning gpt2("gpt2-odd", "cuda");
  gpt2.check_against_pytorch("--ranks 1 --dtype fp32 --micro-batch 3 --bind auto", 5e-5);
  const Tuning llama("llama3-odd", "cuda");
  llama.check_against_pytorch("--ranks 1 --dtype bf16", 1e-2);
  llama.check_against_pytorch("--ranks 2 --strategy zero3 --offload optimizer --dtype fp32", 5e-5);
  llama.check_resume("--dtype fp32", "--tp 2", "--ranks 1 --strategy zero2 --offload optimizer",
                     1e-3);
  // Attention's gradient in bf16 differs from run to run.
  llama.check_resume(
      "--ranks 1 --strategy zero2 --offload zenflow --update-interval 2 --overlap-step",
      "--dtype bf16", "--dtype bf16", 0.05);
}

TEST_CASE("faults") {
  if (!has_gpu()) return;
  constexpr int kStallTimeoutS = 15;  // Longer than a rank takes to start on a crowded GPU.
  run_cases(fault_cases(kStallTimeoutS), "cuda", kAtOnce + 1);
}

TEST_CASE("a projection runs over the stand-in, whose kernels take the profile's time") {
  if (!has_gpu()) return;
  const TempDir dir;
  const auto project = [&](const std::string& keys) {
    const Finished run =
        parorch_cli(words_of("run --model 125M --project --json --steps 5 " + keys) +
                    Words{"--out", dir / "out"});
    REQUIRE_MESSAGE(run.exit_code == 0, run.out, run.err);
    CHECK(run.json()["timing"] == "projected");
    return run.json();
  };
  // 250 MB of gradients over the A40 profile's PCIe cannot hide, and in order none of it does.
  const Json serial = project("--hardware A40 --ranks 4 --overlap=false");
  CHECK(serial["projection"]["exposed_communication_ms"].get<double>() >=
        0.95 * serial["prediction"]["exposed_communication_ms"].get<double>());
  CHECK(serial["projection"]["bubble_ms"] == 0);
  const Json staged = project(
      "--hardware H100 --ranks 16 --tp 2 --pp 2 --strategy zero3 --sequence-parallel "
      "--virtual-stages 2 --micro-batch 4");
  CHECK(staged["projection"]["bubble_ms"] > 0);
  CHECK(staged["loss"].is_null());
}

// With --no-skip.
TEST_CASE("exhaustive: the main layouts in every combination" * doctest::skip()) {
  if (!has_gpu()) return;
  std::vector<Case> cases;
  for (const std::string& layout : kMainLayouts) {
    for (const char* variant : {"plain", "clipped"}) {
      for (const char* recompute : {" --recompute none", " --recompute full"}) {
        for (const char* dtype : {"fp32", "bf16"}) {
          cases.push_back(reference_case("gpt2-tiny", variant, layout + recompute, dtype));
        }
      }
    }
  }
  run_cases(cases, "cuda", kAtOnce);
}

}  // namespace
}  // namespace parorch::test
