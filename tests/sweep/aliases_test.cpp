// The field's words for keys and values: gpus, ddp, fsdp and 4k.
#include <doctest/doctest.h>

#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

constexpr const char* kAliasedSweep = R"({"defaults": {"gpus": 2, "global_batch": "2k",
    "micro_batch": "1K"}, "matrix": {"strategy": ["ddp", "fsdp"], "seq": ["4k", "32k"]},
    "exclude": {"strategy": "ddp", "seq": "32k"}})";

TEST_CASE("aliases give the configs that the keys' own words give") {
  const SweepDir plain(R"({"defaults": {"ranks": 2, "global_batch": 2048, "micro_batch": 1024},
      "matrix": {"strategy": ["zero0", "zero3"], "seq": [4096, 32768]},
      "exclude": {"strategy": "zero0", "seq": 32768}})");
  const Json configs = SweepDir(kAliasedSweep).run({"--list"}).json();
  CHECK(configs.size() == 3);
  CHECK(configs == plain.run({"--list"}).json());
  CHECK(plain.run(words_of("--list --gpus=4 --strategy FSDP --seq 1k --batch 1k")).json() ==
        plain.run(words_of("--list --ranks 4 --strategy zero3 --seq 1024 --batch 1024")).json());
}

TEST_CASE("a bad alias is refused with its key") {
  for (const auto& [keys, message] : {std::pair{R"("seq": "k")", "seq must be a whole number"},
                                      {R"("seq": "-4k")", "seq must be a whole number"},
                                      {R"("seq": "99999k")", "seq must be a whole number"},
                                      {R"("steps": "4k")", "steps must be a whole number"},
                                      {R"("gpus": 2, "ranks": 2)", "ranks is given twice"}}) {
    const Finished run = SweepDir(std::string(R"({"defaults": {)") + keys + "}}").run({"--list"});
    CHECK(run.exit_code == 2);
    CHECK_MESSAGE(says(run.err, message), run.err);
  }
}

TEST_CASE("{gpus} is the ranks, unless params has it") {
  const SweepDir sweep(R"({"defaults": {"command": ["printf", "%s", "{gpus}"]},
      "include": [{"gpus": 2}, {"params": {"gpus": "0,1"}, "ranks": 1}]})");
  Words printed;
  for (const Json& record : sweep.run().json())
    printed.push_back(
        read_text(sweep.out + "/" + record["logs"].get<std::string>() + "/rank0.log"));
  CHECK(printed == Words{"2", "0,1"});
}

TEST_CASE("submit leaves --gpus to sbatch, and the shells complete the aliases elsewhere") {
  const SweepDir sweep(R"({"defaults": {"model": "tiny", "gpus": 2}})");
  const Finished printed =
      parorch_cli({"submit", sweep.file, "--out", sweep.out, "--print", "--gpus=3"});
  CHECK_MESSAGE(says(printed.out, "#SBATCH --gpus=3"), printed.out, printed.err);
  CHECK(parorch_cli({"--complete", "submit", "--gp"}).out.empty());
  CHECK(parorch_cli({"--complete", "plan", "--gp"}).out == "--gpus\n");
  CHECK(parorch_cli({"--complete", "run", "--strategy", "f"}).out == "fsdp\n");
}

TEST_CASE("the sweep schema takes the aliases") {
  if (Child({"/bin/sh", "-c", "command -v jsonschema"}).wait().exit_code != 0)
    return skip("the program jsonschema is not installed");
  const SweepDir sweep(kAliasedSweep);
  const Finished checked =
      Child({"/usr/bin/env", "jsonschema", "-i", sweep.file, "schemas/sweep.schema.json"}).wait();
  CHECK_MESSAGE(checked.exit_code == 0, checked.err);
}

}  // namespace
}  // namespace parorch::test
