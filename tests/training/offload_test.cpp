#include <doctest/doctest.h>

#include <nlohmann/json.hpp>

#include "tests/training/cases/cases.hpp"
#include "worker/host/host_memory.hpp"

namespace parorch::test {
namespace {

TEST_CASE("offload: both kinds train as in PyTorch on one and two ranks") {
  run_cases(offload_cases(), "cpu", 2);
}

TEST_CASE("offload: ZenFlow keeps the same columns whatever the layout") {
  std::vector<Case> cases;
  const auto add = [&](const std::string& model, const Words& layouts) {
    for (const std::string& layout : layouts) {
      const std::array variants = {"zenflow", "zenflow_overlap", "zenflow_everything"};
      cases.push_back(reference_case(model, variants.at(cases.size() % variants.size()), layout));
    }
  };
  add("gpt2-tiny", {"--tp 4 --sequence-parallel --micro-batch 8", "--pp 3",
                    "--ranks 8 --tp 2 --pp 2 --strategy zero3", "--ranks 8 --strategy zero3",
                    "--ranks 2 --strategy zero0 --overlap=false"});
  add("llama-tiny", {"--ranks 6 --tp 2 --strategy zero2 --micro-batch 4",
                     "--ranks 6 --pp 2 --virtual-stages 2 --strategy zero1 --micro-batch 4"});
  add("gpt2-odd", {"--tp 3", "--ranks 3 --strategy zero3"});
  add("llama3-odd", {"--tp 2 --pp 3"});
  run_cases(cases, "cpu", 2);
}

TEST_CASE("offload: the optimizer's results are the same in any layout, and ZenFlow's extremes") {
  const std::string offload = " --offload optimizer";
  run_cases(
      {reference_case("gpt2-tiny", "plain", "--ranks 8 --tp 2 --pp 2 --strategy zero2" + offload),
       reference_case("gpt2-odd", "clipped", "--tp 3 --pp 2 --pin-memory=false" + offload),
       reference_case("llama-pad", "plain", "--ranks 2 --overlap=false --threads 3" + offload),
       reference_case("llama-tiny", "plain", "--offload zenflow --topk-ratio 1"),
       reference_case("gpt2-tiny", "clipped",
                      "--offload zenflow --topk-ratio 0 --update-interval 1"),
       reference_case("gpt2-tiny", "plain", "--offload zenflow --full-warm-up-rounds 9")},
      "cpu", 2);
}

Json run(const std::string& flags) {
  const TempDir out;
  return parorch_cli(Words{"run", "--json", "--backend", "cpu", "--out", out.path()} +
                     words_of(flags))
      .json();
}

TEST_CASE("offload: what is OOM without it trains with it, from the same random weights") {
  const std::string keys = "--model tiny --batch 1 --seq 4 --warmup 0 --steps 3";
  const Json roomy = run(keys);
  const std::string tight = keys + " --memory-limit " +
                            std::to_string(roomy["arena_bytes"][0].get<std::int64_t>() * 2 / 3);
  const Json refused = run(tight);
  CHECK(refused["status"] == "OOM");
  CHECK(says(refused["failure"]["hint"], "fits as: --offload optimizer"));

  const Json offloaded = run(tight + " --offload optimizer");
  REQUIRE(offloaded["status"] == "ok");
  for (int step = 0; step < 3; ++step)
    CHECK(offloaded["loss"][step].get<double>() ==
          doctest::Approx(roomy["loss"][step].get<double>()));
  CHECK(offloaded["mem_profile"]["optimizer_states_gb"] == 0);
  CHECK(offloaded["offload"][0]["host_gb"] >= 16e-9 * roomy["parameters"].get<double>());
  CHECK(offloaded["offload"][0]["adamw_gb_per_s"] > 0);
}

TEST_CASE("offload: state that the host cannot hold is OOM before anything is allocated") {
  // Weights take a quarter of what is free, and their state all of it.
  constexpr std::int64_t kWidth = 1024;
  const std::int64_t layers = host_memory().free_bytes / 16 / (12 * kWidth * kWidth) + 1;
  const TempDir dir;
  write_text(dir / "config.json", Json{{"model_type", "gpt2"},
                                       {"n_layer", layers},
                                       {"n_embd", kWidth},
                                       {"n_head", 16},
                                       {"n_positions", 8},
                                       {"vocab_size", 128}}
                                      .dump());
  const Json record = run("--batch 1 --offload optimizer --model " + dir / "config.json");
  INFO(record["error"]);
  CHECK(record["status"] == "OOM");
  CHECK(record["failure"]["phase"] == "plan");
  CHECK(says(record["error"], "with offload, the rank needs"));
}

TEST_CASE("offload: ZenFlow is timed over whole windows, with its kinds of step apart") {
  const std::string keys = "--model tiny --offload zenflow --warmup 2 --update-interval 3 ";
  const Json record = run(keys + "--steps 11 --full-warm-up-rounds 5");
  CHECK(record["loss"].size() == 13);
  CHECK(record["step_ms"]["samples"].size() == 2);
  CHECK(record["zenflow"]["window_steps"] == 3);
  for (const char* kind : {"accumulate_ms", "update_ms", "select_ms"})
    CHECK(record["zenflow"][kind] > 0);
  CHECK(record["zenflow"]["stall_ms"].is_number());

  CHECK(run(keys + "--steps 7 --select-interval 6")["zenflow"]["window_steps"] == 6);
  CHECK(says(run(keys + "--steps 2")["notes"].dump(), "no whole window"));
}

TEST_CASE("offload: a sweep ranks ZenFlow apart, and verify takes both kinds") {
  const TempDir dir;
  const Finished sweep = parorch_cli(
      words_of("sweep sweeps/offload.json --model tiny --seq 8 --backend cpu --steps 4 --warmup 0 "
               "--bind none --strict --out " +
               dir / "sweep"));
  INFO(sweep.out, sweep.err);
  CHECK(sweep.exit_code == 0);
  const std::size_t apart = sweep.out.find("ZenFlow (not exact AdamW)");
  REQUIRE(apart != std::string::npos);
  CHECK(sweep.out.find("offload=optimizer") < apart);
  CHECK(sweep.out.find("overlap_step") > apart);

  for (const std::string kind : {"optimizer", "zenflow --update-interval 2"}) {
    const Finished verify =
        parorch_cli(words_of("verify --backend cpu --ranks 2 --strategy zero2 --offload " + kind +
                             " --out " + dir / "verify"));
    CHECK_MESSAGE(verify.exit_code == 0, verify.out, verify.err);
  }
}

}  // namespace
}  // namespace parorch::test
