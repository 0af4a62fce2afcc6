#include "tests/training/cases/cases.hpp"

#include <doctest/doctest.h>
#include <fmt/format.h>

#include <atomic>
#include <cmath>
#include <iostream>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

namespace parorch::test {
namespace {

Words flags_of(const Json& keys) {
  Words flags;
  for (const auto& key : keys.items()) {
    const Json& value = key.value();
    flags.push_back("--" + key.key() + "=" +
                    (value.is_string() ? value.get<std::string>() : value.dump()));
  }
  return flags;
}

/// The largest difference, as a share of the expected value if `relative`.
double largest_error(const Json& found, const Json& expected, bool relative) {
  double largest = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const double wanted = expected[i];
    const double error = std::abs(found.at(i).get<double>() - wanted);
    largest = std::max(largest, relative ? error / wanted : error);
  }
  return largest;
}

Case fault_case(const std::string& flags, const std::string& status, const Json& culprit) {
  return {flags, words_of("--model tiny --warmup 1 --steps 2 " + flags), [=](const Json& record) {
            CHECK(record["status"] == status);
            CHECK(record["failure"].at("rank") == culprit);
            CHECK(record["failure"].at("step") == 1);
            CHECK(record["failure"].at("hint") != "");
            CHECK(record["arena_bytes"].size() == 4);
            return record["error"].get<std::string>().substr(0, 120);
          }};
}

}  // namespace

Case reference_case(const std::string& model, const std::string& variant, const std::string& flags,
                    const std::string& dtype) {
  const std::string folder = "tests/data/reference/" + model;
  const Json reference = Json::parse(read_text(folder + "/expected.json"));
  Json expected = reference["cases"][variant];
  if (expected["flags"].contains("adapter"))
    expected["flags"]["adapter"] = folder + "/" + expected["flags"]["adapter"].get<std::string>();
  return {fmt::format("{} {} {} {}", model, variant, dtype, flags),
          Words{"--model", folder, "--tokens", folder + "/tokens.bin", "--dtype", dtype} +
              flags_of(reference["flags"]) + flags_of(expected["flags"]) + words_of(flags),
          [=](const Json& record) {
            CHECK(record["status"] == "ok");
            CHECK(record["parameters"] == reference["parameters"]);
            const double loss = largest_error(record["loss"], expected["loss"], false);
            const double norm = largest_error(record["grad_norm"], expected["grad_norm"], true);
            if (dtype == "fp8") {
              // Close, but not so close that nothing was rounded.
              CHECK(loss < 0.03);
              CHECK(loss > 1e-4);
              CHECK(norm < 0.1);
            } else {
              CHECK(loss < (dtype == "fp32" ? 2e-5 : 1e-2));
              // Random adapters make these small models ill-conditioned: PyTorch in bf16 is off by
              // up to 11%, and merely rounding the adapters moves one norm by 25%.
              CHECK(norm < (dtype == "fp32" ? 1e-4 : variant == "lora" ? 0.3 : 2e-2));
            }
            return fmt::format("loss {:.1e}, norm {:.1e}", loss, norm);
          }};
}

std::vector<Case> fp8_cases() {
  std::vector<Case> cases;
  for (const auto& [model, flags] : std::initializer_list<std::pair<const char*, const char*>>{
           {"gpt2-tiny", "--ranks 1"},
           {"llama-tiny", "--ranks 1 --micro-batch 8 --recompute full"},
           {"llama-tiny", "--ranks 2 --strategy zero3 --recompute selective"},
           {"qwen2-tiny", "--tp 2 --sequence-parallel"},
           {"gpt-neox-tiny", "--pp 2 --pipeline-schedule zero-bubble --micro-batch 4"},
           {"gemma3-tiny", "--ranks 1"},
           {"qwen2-moe-dense", "--ranks 2 --ep 2"},
           {"deepseek-v3-tiny", "--ranks 1 --recompute selective"},
           {"gpt-oss-tiny", "--ranks 1"}})
    cases.push_back(reference_case(model, "clipped", flags, "fp8"));
  return cases;
}

std::vector<Case> layout_key_cases() {
  return {
      reference_case("qwen2-sliding", "plain", "--cp 2"),
      reference_case("llama-pad", "clipped", "--cp 4 --micro-batch 6"),
      reference_case("deepseek-v3-tiny", "plain", "--cp 2 --ep 2 --recompute selective"),
      reference_case("gpt-oss-tiny", "clipped", "--cp 2 --recompute selective"),
      reference_case("gemma2-tiny", "plain", "--cp 2 --recompute selective"),
      reference_case("mixtral-tiny", "clipped",
                     "--ranks 4 --cp 2 --ep 2 --strategy zero3 --shard-ranks 2"),
      reference_case("qwen2-moe-dense", "router_loss",
                     "--ranks 4 --cp 2 --ep 2 --pp 2 --pipeline-schedule zero-bubble"),
      reference_case("qwen3-tiny", "lora",
                     "--cp 2 --pp 2 --pipeline-schedule zero-bubble --recompute selective"),
      reference_case("gpt2-lora", "lora", "--ranks 4 --strategy zero3 --shard-ranks 2"),
      reference_case("gpt2-tiny", "clipped",
                     "--ranks 4 --cp 2 --strategy zero2 --shard-ranks 2 --offload optimizer"),
      reference_case("gpt2-tiny", "zenflow", "--ranks 4 --cp 2 --strategy zero1 --shard-ranks 2")};
}

std::vector<Case> offload_cases() {
  const Words stages = {"--ranks 2 --strategy zero1", "--ranks 2 --strategy zero2 --micro-batch 2",
                        "--ranks 2 --strategy zero3"};
  std::vector<Case> cases;
  std::size_t turn = 0;
  for (const char* model : {"gpt2-tiny", "llama-tiny"}) {
    for (const std::string variant :
         {"plain", "clipped", "zenflow", "zenflow_overlap", "zenflow_everything"}) {
      const std::string kind = variant.starts_with("zenflow") ? "" : " --offload optimizer";
      cases.push_back(reference_case(model, variant, "--ranks 1" + kind));
      cases.push_back(reference_case(model, variant, stages[turn++ % stages.size()] + kind));
    }
  }
  return cases;
}

std::vector<Case> fault_cases(int stall_timeout_s) {
  // Hangs come first, so that the others run while those wait.
  const std::vector<std::pair<std::string, std::string>> statuses = {
      {"hang", "timeout"}, {"oom", "OOM"},         {"segv", "crash"},
      {"kill", "crash"},   {"comm", "NCCL-crash"}, {"nan", "diverged"}};
  std::vector<Case> cases;
  for (const auto& [kind, status] : statuses) {
    for (const char* layout : {"--ranks 4 --strategy zero3", "--tp 2 --pp 2"}) {
      for (const int rank : {0, 3}) {
        std::string flags = fmt::format("{} --fault {}@{}:1", layout, kind, rank);
        if (kind == "hang") flags += fmt::format(" --stall-timeout {}", stall_timeout_s);
        // A NaN reaches every rank alike, so nothing shows where it began.
        cases.push_back(fault_case(flags, status, kind == "nan" ? Json() : Json(rank)));
      }
    }
  }
  return cases;
}

void run_cases(const std::vector<Case>& cases, const std::string& backend, std::size_t at_once) {
  std::atomic<std::size_t> next = 0;
  std::mutex judging;
  const auto work = [&] {
    for (std::size_t i = next++; i < cases.size(); i = next++) {
      const Case& one = cases[i];
      const TempDir out;
      const Finished run = parorch_cli(
          Words{"run", "--json", "--share-gpus", "--backend", backend, "--out", out.path()} +
          one.arguments);
      const std::lock_guard lock(judging);
      INFO(one.name, "\n", run.err);
      try {
        const Json record = run.json();
        INFO(record["error"].dump());
        CHECK(run.exit_code == (record["status"] == "ok" ? 0 : 1));
        std::cout << fmt::format("{:5.1f} s  {}: {}", record["wall_s"].get<double>(), one.name,
                                 one.check(record))
                  << std::endl;
      } catch (const std::exception& error) {
        FAIL_CHECK(std::string(error.what()));
      }
    }
  };
  std::vector<std::jthread> threads(at_once);
  for (std::jthread& thread : threads) thread = std::jthread(work);
}

}  // namespace parorch::test
