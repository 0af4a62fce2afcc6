// What the exports hold. export_parsers_test.py gives them to the stacks themselves.
#include <doctest/doctest.h>

#include "common/base/json_file.hpp"
#include "common/base/words.hpp"
#include "common/config/resolve.hpp"
#include "orchestrator/plan/export_files.hpp"
#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

Resolved on_gpus(const std::string& keys) {
  Json json = {{"model", "llama3-8b"}, {"backend", "cuda"}, {"ranks", 16},       {"nodes", 2},
               {"seq", 4096},          {"micro_batch", 2},  {"global_batch", 64}};
  json.update(parse_json("{" + keys + "}", "keys"));
  return resolve_defaults(json);
}

std::string exported(const char* format, const std::string& keys, const std::string& name) {
  const Resolved run = on_gpus(keys);
  const Export all = export_layout(format, run.config, run.model, load_hardware("H100"), "/plan");
  const auto file = std::ranges::find(all.files, name, &ExportedFile::name);
  return file == all.files.end() ? "" : file->text;
}

TEST_CASE("the job script says if another stack will not clip gradients") {
  for (const char* format : {"deepspeed", "megatron"}) {
    CHECK(says(exported(format, "", "job.sbatch"), "\n# It does not clip gradients"));
    CHECK(!says(exported(format, R"("clip": 1)", "job.sbatch"), "does not clip"));
  }
}

void check_has(const std::string& text, std::initializer_list<const char*> parts) {
  for (const char* part : parts) CHECK_MESSAGE(says(text, part), part, " is not in\n", text);
}

TEST_CASE("the exported script is told how to read its tokens") {
  const TempDir folder;
  const auto launch = [&](const std::string& name) {
    return exported("deepspeed", "tokens: '" + folder / name + "', token_type: 'int64'",
                    "job.sbatch");
  };
  const std::array<std::int32_t, 258> llmc = {20240801, 7, 2};
  folder.put("llmc.bin", {reinterpret_cast<const char*>(llmc.data()), sizeof llmc});
  check_has(launch("llmc.bin"), {"llmc.bin --token-type uint32 --token-offset 1024"});
  check_has(launch("elsewhere.bin"), {"elsewhere.bin --token-type int64"});
  folder.put("text.bin", "Some text.\n");
  CHECK_THROWS_WITH(launch("text.bin"), doctest::Contains("is text"));
}

TEST_CASE("Megatron's arguments have the model and the layout") {
  const auto arguments = [](const std::string& keys, const char* format = "megatron") {
    return exported(format, keys, "megatron_args.txt");
  };
  check_has(arguments("tp: 2, pp: 2, cp: 2, virtual_stages: 4, sequence_parallel: true, strategy: "
                      "'zero1', recompute: 'full', recompute_layers: 8, dtype: 'fp8'"),
            {"--num-layers 32\n", "--num-query-groups 8\n", "--ffn-hidden-size 14336\n",
             "--rotary-base 500000\n", "--swiglu\n", "--tensor-model-parallel-size 2\n",
             "--context-parallel-size 2\n", "--num-layers-per-virtual-pipeline-stage 4\n",
             "--sequence-parallel\n", "--use-distributed-optimizer\n", "--fp8-format hybrid\n",
             "--recompute-method block\n--recompute-num-layers 2\n", "--global-batch-size 64\n"});
  check_has(arguments("model: 'qwen3-235b-a22b', pp: 4, ep: 4, capacity_factor: 1.5"),
            {"--num-experts 128\n", "--expert-model-parallel-size 4\n", "--qk-layernorm\n",
             "--moe-expert-capacity-factor 1.5\n", "--pipeline-model-parallel-layout Et*"});
  check_has(
      arguments("model: 'mixtral-8x7b', stack: 'megatron', tp: 4, ep: 8, sequence_parallel: true"),
      {"--expert-model-parallel-size 8\n--expert-tensor-parallel-size 1\n"});
  const std::string gpt = arguments("model: '1.3B'", "megatron-unfused");
  check_has(gpt, {"--transformer-impl local\n", "learned_absolute"});
  CHECK(!says(gpt, "--disable-bias-linear"));
  CHECK(!says(gpt, "--use-distributed-optimizer"));
}

TEST_CASE("DeepSpeed's and Accelerate's files have the layout, and their script has the rest") {
  const Json deepspeed =
      Json::parse(exported("deepspeed", "strategy: 'zero2', tp: 2", "ds_config.json"));
  CHECK(deepspeed["zero_optimization"]["stage"] == 2);
  CHECK(deepspeed["gradient_accumulation_steps"] == 4);
  CHECK(deepspeed["tensor_parallel"]["autotp_size"] == 2);
  const std::string hybrid = "strategy: 'zero3', shard_ranks: 8, recompute: 'full', lora_rank: 4";
  check_has(exported("fsdp", hybrid, "accelerate.yaml"),
            {"num_machines: 2\nnum_processes: 16\n", "  fsdp_version: 2\n",
             "fsdp_reshard_after_forward: true", "fsdp_activation_checkpointing: true",
             "dp_replicate_size: 2\n", "dp_shard_size: 8\n"});
  check_has(exported("fsdp", hybrid, "job.sbatch"),
            {"#SBATCH --nodes=2\n", "#SBATCH --gres=gpu:8\n", "--micro-batch 2 --accumulate 2",
             "--recompute full", "--lora-rank 4", "\n# train.py starts from random weights"});
  check_has(exported("fsdp", "", "accelerate.yaml"), {"MULTI_GPU"});
  CHECK(exported("fsdp", "strategy: 'zero3', cp: 2", "train.py").empty());
  check_has(exported("fsdp", "strategy: 'zero3', cp: 2", "job.sbatch"), {"${TRAIN_SCRIPT:?"});
}

TEST_CASE("torchtitan's and nanotron's configs have the layout") {
  check_has(exported("torchtitan", "strategy: 'zero3', shard_ranks: 4, pp: 2, virtual_stages: 2",
                     "titan_recipe.py"),
            {"\"8B\"", "replicate_degree=2,", "shard_degree=4,", "\"Interleaved1F1B\"",
             "stage_modules([8,8,8,8])", "num_pp_microbatches=4,", "per_train_step=64 * 4096"});
  check_has(
      exported("nanotron", "strategy: 'zero1', tp: 4, sequence_parallel: true", "nanotron.yaml"),
      {"  dp: 4\n  tp: 4\n", "REDUCE_SCATTER", "zero_stage: 1", "adam_eps: 1.0e-08",
       "batch_accumulation_per_replica: 8", "is_llama_config: true", "- name: \"train\"\n"});
}

TEST_CASE("parorch's own export resolves to the planned config") {
  for (const char* keys : {"", "strategy: 'zero3', shard_ranks: 4, cp: 2, recompute: 'selective'",
                           "model: 'mixtral-8x7b', ep: 8, pp: 2, routing: 'learned', lr: 0.5"}) {
    const Json sweep = Json::parse(exported("parorch", keys, "sweep.json"));
    Json all = sweep["defaults"];
    all.update(sweep["matrix"]["layout"][0]);
    Json again = resolve_config(all).config;
    Json planned = on_gpus(keys).config;
    CHECK(again == planned);
  }
}

TEST_CASE("what a format cannot express is refused by name") {
  for (const auto& [format, keys, said] : std::vector<std::array<const char*, 3>>{
           {"deepspeed", "pp: 2", "pp 2; plan with --pp=1"},
           {"deepspeed", "strategy: 'zero3', shard_ranks: 8", "hybrid sharding"},
           {"deepspeed", "dtype: 'fp8'", "dtype fp8"},
           {"fsdp", "strategy: 'zero1'", "zero1"},
           {"fsdp", "model: 'mixtral-8x7b', ep: 2", "ep 2"},
           {"torchtitan", "model: 'llama2-7b'", "llama2-7b"},
           {"torchtitan", "recompute: 'full', recompute_layers: 3", "without --recompute-layers"},
           {"torchtitan", "model: 'llama3.2-1b', pp: 2", "tied embeddings"},
           {"nanotron", "model: '1.3B'", "LayerNorm, learned positions"},
           {"nanotron", "pp: 2, virtual_stages: 2", "virtual_stages 2"},
           {"nanotron", "strategy: 'zero3'", "above stage 1"},
           {"megatron", "model: 'gemma2-2b'", "soft caps"},
           {"megatron", "lora_rank: 8", "lora_rank 8"},
           {"megatron", "pp: 2, pipeline_schedule: 'zero-bubble'", "zero-bubble"},
           {"megatron-unfused", "cp: 2", "cp 2"},
           {"jax", "", "the formats are parorch, fsdp"}}) {
    CHECK_THROWS_WITH(exported(format, keys, ""), doctest::Contains(said));
  }
}

TEST_CASE("an export replaces its own files, and moves aside any that a user wrote or edited") {
  const TempDir dir;
  const auto write = [&](const std::string& keys) {
    const Resolved run = on_gpus(keys);
    return write_export(dir.path(), "deepspeed", run.config, run.model, load_hardware("H100"));
  };
  dir.put("train.py", "mine");
  CHECK(says(write(""), "train.py.old1"));
  CHECK(read_text(dir / "train.py.old1") == "mine");
  CHECK(!says(write("strategy: 'zero3'"), ".old"));
  const std::string edited = read_text(dir / "job.sbatch") + "# edited\n";
  dir.put("job.sbatch", edited);
  CHECK_THROWS(write("pp: 2"));
  CHECK(read_text(dir / "job.sbatch") == edited);
  CHECK(says(write(""), "job.sbatch.old1"));
  CHECK(read_text(dir / "job.sbatch.old1") == edited);
}

TEST_CASE("the job's script finds its folder from sbatch's copy, and keeps a user's text as text") {
  const TempDir dir;
  const std::string odd = "it's $(echo x) `a` \"b\" *";
  const Resolved run = on_gpus("env: {NOTE: " + Json(odd).dump() + "}");
  write_export(dir / odd, "deepspeed", run.config, run.model, load_hardware("H100"));
  dir.put("spool/script", read_text(dir / odd + "/job.sbatch"));
  dir.put("bin/scontrol", "#!/bin/sh\necho first; echo second\n");
  dir.put("bin/srun", "#!/bin/sh\nprintf '<%s>' \"$NOTE\" \"$@\"\n");
  for (const char* name : {"bin/scontrol", "bin/srun"})
    std::filesystem::permissions(dir / name, std::filesystem::perms::owner_all);
  const Finished job =
      Child({"/bin/bash", dir / "spool/script", "a b"}, {{"PATH", dir / "bin:/usr/bin:/bin"},
                                                         {"SLURM_JOB_ID", "7"},
                                                         {"SLURM_JOB_NODELIST", "nodes"}})
          .wait();
  CHECK(job.out.starts_with("<" + odd + ">"));
  CHECK(job.out.ends_with("<--deepspeed><" + dir / odd + "/ds_config.json><a b>"));
  check_has(job.out, {"<torchrun><--nnodes><2><--nproc-per-node><8>", "<first:20007>"});
}

TEST_CASE("plan --export writes the winner, or nothing") {
  const TempDir dir;
  const Words plan = words_of("plan --json --model 125M --ranks 2 --hardware A40 --export");
  const Finished done =
      parorch_cli(plan + Words{dir / "out", "--stack", "deepspeed", "--tp=1", "--pp=1"});
  const Json best = done.json().at(0).at("config");
  CHECK(Json::parse(read_text(dir / "out/ds_config.json")) == deepspeed_config(best.get<Config>()));
  const Finished file = parorch_cli(plan + Words{dir / "out/train.py"});
  CHECK((file.exit_code == 2 && says(file.err, "takes a folder")));
  const Finished full = parorch_cli(plan + Words{dir / "none", "--memory-limit", "1MB"});
  CHECK((full.exit_code == 1 && says(full.err, "no layout fits")));
  CHECK(!std::filesystem::exists(dir / "none/job.sbatch"));
}

}  // namespace
}  // namespace parorch::test
