#include <doctest/doctest.h>

#include <nlohmann/json.hpp>

#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

Finished verify(const std::string& flags, const std::string& program = built("parorch"),
                const Environment& env = {}) {
  const TempDir out;
  return Child(Words{program, "verify", "--json", "--backend", "cpu", "--out", out.path()} +
                   words_of(flags),
               env)
      .wait();
}

/// The entry of a layout that has to fail. parorch takes the worker that lies beside it.
Json verify_with_bug(const std::string& bug, const std::string& flags) {
  const TempDir bin;
  std::filesystem::copy(built("parorch"), bin / "parorch");
  std::filesystem::create_symlink(built("parorch-keeper"), bin / "parorch-keeper");
  std::filesystem::create_symlink(built("test-faulty-worker"), bin / "parorch-worker-cpu");
  const Finished run = verify(flags, bin / "parorch", {{"BUG", bug}});
  INFO(run.err);
  CHECK(run.exit_code == 1);
  CHECK(run.json()["ok"] == false);
  CHECK(run.json()["layouts"][0]["ok"] == false);
  return run.json()["layouts"][0];
}

TEST_CASE("with only ranks, verify tries every kind of layout") {
  const Finished run = verify("--ranks 4 --batch 2 --model tests/data/reference/gpt2-tiny");
  INFO(run.err);
  CHECK(run.exit_code == 0);
  const Json result = run.json();
  CHECK(result["ok"] == true);
  Words strategies;
  for (const Json& layout : result["layouts"]) {
    strategies.push_back(layout["strategy"]);
    CHECK(layout["config"]["ranks"] == 4);
    CHECK(layout["max_loss_error"] < 2e-5);
    CHECK(layout["max_grad_error"] < 1e-4);
    CHECK(layout["max_grad_error"] > 0);
  }
  CHECK(strategies ==
        words_of("zero0 zero1 zero2 zero3 megatron_tp4_pp1 megatron_tp4_pp1 "
                 "megatron_tp1_pp4 megatron_tp1_pp2 megatron_tp2_pp2 zero3_tp2_pp1 "
                 "zero1_tp1_pp2 megatron_tp1_pp4 zero0_cp4 zero3 megatron_tp2_pp1_cp2 "
                 "zero2_tp1_pp2_cp2"));
}

TEST_CASE("buckets of many megabytes, which the CPU sends in pieces, arrive whole") {
  const TempDir model;
  write_text(model / "config.json", R"({"model_type": "gpt2", "n_layer": 1, "n_head": 2,
                                        "n_embd": 64, "n_positions": 8, "vocab_size": 40000})");
  for (const char* strategy : {"zero0", "zero3"}) {
    const Finished run =
        verify("--ranks 3 --steps 2 --model " + model.path().string() + " --strategy " + strategy);
    CHECK_MESSAGE(run.exit_code == 0, run.err);
  }
}

TEST_CASE("a layout in fp8 is judged by what fp8 does to one rank") {
  const Finished run = verify("--dtype fp8 --tp 2 --steps 2 --seq 32 --batch 2");
  CHECK_MESSAGE(run.exit_code == 0, run.err);
  CHECK(run.json()["layouts"][0]["max_grad_error"] > 0.01);
}

TEST_CASE("verify names the tensor when one reduction is dropped") {
  const Json data =
      verify_with_bug("data reduction", "--ranks 2 --strategy zero0 --bucket-mb 0.01");
  CHECK(says(data["tensor"], "h.2."));
  CHECK(says(data["error"], "in step 0, the gradient of h.2."));
  CHECK(data["max_grad_error"] > 0.1);

  // The sum that is lost is the gradient of the MLP's input, so the norm before it shows it first.
  const Json tensor = verify_with_bug("tensor reduction", "--tp 2");
  CHECK(says(tensor["tensor"], "h.2.ln_2."));
}

TEST_CASE("verify notices replicas that drift apart in their last bits") {
  const Json entry = verify_with_bug("drift", "--ranks 2 --strategy zero0");
  CHECK(says(entry["error"], "ranks 0 and 1 hold different bits for "));
  CHECK(entry["max_grad_error"] < 1e-4);
}

TEST_CASE("a fabric that hangs in the first collective is named long before a stall would be") {
  const Json entry =
      verify_with_bug("dead fabric", "--ranks 2 --strategy zero0 --stall-timeout 60");
  CHECK(says(entry["error"], "NCCL-crash: every rank started, but their first collective did not"));
  CHECK(says(entry["error"], "GLOO_SOCKET_IFNAME"));
}

TEST_CASE("a layout that crashes fails verification, and an impossible one is refused") {
  const Finished crashed = verify("--tp 2 --fault segv@1:1");
  CHECK(crashed.exit_code == 1);
  CHECK(says(crashed.json()["layouts"][0]["error"], "rank 1"));
  CHECK(crashed.json()["layouts"][0]["max_loss_error"].is_null());
  CHECK(verify("--tp 3").exit_code == 2);
  const Finished drops =
      verify("--cp 2 --capacity-factor 1 --model tests/data/reference/mixtral-tiny");
  CHECK(drops.exit_code == 2);
  CHECK(says(drops.err, "--capacity-factor 0"));
  CHECK(verify("--ranks 2 --seq 4096 --model tests/data/reference/gpt2-tiny").exit_code == 2);
}

}  // namespace
}  // namespace parorch::test
