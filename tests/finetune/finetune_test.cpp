// parorch finetune, as a user runs it.
#include <doctest/doctest.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "tests/support/sweeps.hpp"
#include "tests/training/cases/finetunes.hpp"

namespace parorch::test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kZenFlow = "--offload zenflow --topk-ratio 0.25 --update-interval 2";

void check_refused(const Finished& run, const std::string& words) {
  CHECK_MESSAGE(run.exit_code == 2, run.err);
  CHECK_MESSAGE(says(run.err, words), run.err);
}

/// Leaves the checkpoint of step 4.
void crash(const Tuning& tuning, const std::string& flags = "") {
  REQUIRE(tuning.run("out", "--checkpoint-every 2 --fault kill@0:5 " + flags).exit_code == 1);
}

TEST_CASE("every kind of layout fine-tunes as PyTorch does") {
  const Tuning gpt2("gpt2-odd");
  for (const char* layout : {"--ranks 1 --micro-batch 2", "--tp 3 --sequence-parallel",
                             "--ranks 4 --pp 2 --strategy zero1 --micro-batch 1",
                             "--ranks 2 --strategy zero2 --offload optimizer"}) {
    gpt2.check_against_pytorch(layout, 2e-5);
  }
  const Tuning llama3("llama3-odd");
  for (const char* layout : {"--ranks 4 --tp 2 --strategy zero3 --micro-batch 1 --recompute full",
                             "--pp 3", "--ranks 3 --strategy zero3 --offload optimizer"}) {
    llama3.check_against_pytorch(layout, 2e-5);
  }
  Tuning("llama-pad").check_against_pytorch("--tp 2 --pp 2 --overlap=false", 2e-5);
}

TEST_CASE("a killed fine-tune resumes to the same weights") {
  const Tuning gpt2("gpt2-odd");
  gpt2.check_resume("--clip 0.5", "--ranks 2", "--ranks 2", 0);
  // Adam magnifies the rounding of a gradient that is truly 0, as a key bias's is.
  gpt2.check_resume("", "--tp 3", "--ranks 2 --strategy zero3 --offload optimizer", 1e-3);
  const Tuning llama3("llama3-odd");
  llama3.check_resume("", "--ranks 3 --strategy zero2 --offload optimizer", "--tp 2 --pp 2", 1e-4);
}

TEST_CASE("large-job layouts fine-tune as PyTorch does, and resume as other layouts") {
  const Tuning gpt2("gpt2-odd");
  gpt2.check_against_pytorch("--cp 3 --strategy zero1 --recompute selective", 2e-5);
  gpt2.check_against_pytorch("--pp 2 --pipeline-schedule zero-bubble --micro-batch 2", 2e-5);
  const Tuning llama3("llama3-odd");
  llama3.check_against_pytorch("--ranks 4 --cp 2 --strategy zero3 --shard-ranks 2", 2e-5);
  llama3.check_resume("", "--ranks 4 --cp 2 --strategy zero2 --shard-ranks 2",
                      "--pp 3 --pipeline-schedule zero-bubble --recompute selective", 1e-4);
  llama3.check_resume("", "--tp 2", "--ranks 6 --cp 2 --strategy zero3 --shard-ranks 3", 1e-4);
}

TEST_CASE("a mixture of experts resumes under another ep, tp and ZeRO stage") {
  Tuning("deepseek-v3-idle")
      .check_resume("--global-batch 4", "--ranks 4 --ep 2 --tp 2 --strategy zero3",
                    "--ranks 4 --ep 4 --strategy zero1", 1e-3);
  Tuning("gpt-oss-tiny")
      .check_resume("--global-batch 4", "--ranks 4 --ep 2 --strategy zero2", "--tp 2 --pp 2", 1e-3);
}

TEST_CASE("a mixture of experts keeps its routing, which is learned even from random weights") {
  const Tuning tuning("mixtral-tiny");
  fs::create_directory(tuning / "bare");
  fs::copy_file("tests/data/reference/mixtral-tiny/config.json", tuning / "bare/config.json");
  const std::string bare = "--model " + tuning / "bare";
  crash(tuning, bare);
  check_refused(tuning.run("out", bare + " --routing balanced"), "routing learned (now balanced)");
  check_refused(tuning.run("out", bare + " --router-loss 0.01"), "router_loss 0");
  Json config = Json::parse(read_text(tuning / "bare/config.json"));
  config["num_experts_per_tok"] = 1;
  write_text(tuning / "bare/config.json", config.dump());
  check_refused(tuning.run("out", bare), "other contents of model");
  config["quantization_config"] = {{"quant_method", "fp8"}};
  write_text(tuning / "bare/config.json", config.dump());
  check_refused(tuning.run("out", bare), "quantization_config");
}

TEST_CASE("ZenFlow resumes in the middle of a window, under another layout too") {
  const Tuning llama("llama3-odd");
  const std::string late = std::string(kZenFlow) + " --overlap-step";
  llama.check_resume(late, "--strategy zero2", "--strategy zero2", 0);
  llama.check_resume(late, "--ranks 3 --strategy zero3", "--tp 2 --strategy zero1", 1e-4);
  Tuning("gpt2-odd")
      .check_resume(std::string(kZenFlow) + " --select-interval 4", "--tp 3 --strategy zero1",
                    "--ranks 2 --strategy zero2", 1e-3);
}

TEST_CASE("killing parorch itself, amid checkpoints by the clock, loses nothing") {
  const Tuning tuning("llama-pad");
  const std::string flags = "--ranks 2 --strategy zero3 --epochs 20 --checkpoint-every ";
  tuning.record("alone", flags + "0");
  Child child(tuning.command("out", flags + "0.001s --fault hang@1:70"));
  REQUIRE(eventually([&] {
    std::error_code error;
    for (const auto& entry : fs::directory_iterator(tuning / "out/checkpoints", error)) {
      if (entry.path().filename().string().starts_with("step-")) return true;
    }
    return false;
  }));
  check_refused(tuning.run("out", flags + "0 --fresh"), "another finetune is running");
  kill(child.pid(), SIGKILL);
  child.wait();
  CHECK(tuning.record("out", flags + "0")["finetune"]["resumed_from"] > 0);
  CHECK(tuning.weights("out") == tuning.weights("alone"));
}

TEST_CASE("the saved folder is a model with the last held-out loss") {
  for (const auto& [model, flags] : {std::pair<std::string, std::string>("gpt2-odd", "--tp 3"),
                                     {"llama-pad", "--ranks 2 --strategy zero3"},
                                     {"llama3-odd", kZenFlow + std::string(" --overlap-step")}}) {
    const Tuning tuning(model);
    INFO(tuning.model);
    const Json first = tuning.record("out", flags);
    CHECK(first["finetune"]["saved"] == fs::canonical(tuning / "out/model").string());
    CHECK(Json::parse(read_text(tuning / "out/model/config.json"))["dtype"] == "float32");
    const Json second = tuning.record("again", "--save-dtype bf16 --model " + tuning / "out/model");
    CHECK(second["finetune"]["held_out"].front()["loss"].get<double>() ==
          doctest::Approx(first["finetune"]["held_out"].back()["loss"].get<double>()));
    const Json third = tuning.record("rounded", "--model " + tuning / "again/model");
    CHECK(
        third["finetune"]["held_out"].front()["loss"].get<double>() ==
        doctest::Approx(second["finetune"]["held_out"].back()["loss"].get<double>()).epsilon(5e-3));
  }
}

TEST_CASE("the saved folder has every chat template of the model") {
  const Tuning tuning("gpt2-odd");
  fs::copy("tests/data/reference/gpt2-odd", tuning / "base");
  tuning.put("base/additional_chat_templates/tool_use.jinja", "{{ tools }}");
  tuning.record("out", "--model " + tuning / "base");
  CHECK(read_text(tuning / "out/model/additional_chat_templates/tool_use.jinja") == "{{ tools }}");
}

TEST_CASE("a checkpoint of format 1 resumes") {
  const Tuning tuning("llama-pad");
  fs::create_directories(tuning / "out");
  fs::copy("tests/data/finetune/checkpoints", tuning / "out/checkpoints",
           fs::copy_options::recursive);
  const Json record = tuning.record("out", "--no-shuffle");
  CHECK(record["finetune"]["resumed_from"] == 4);
  const Json expected = Json::parse(read_text("tests/data/finetune/expected.json"));
  CHECK(record["finetune"]["held_out"].back()["loss"].get<double>() ==
        doctest::Approx(expected["models"]["llama-pad"]["held_out"].back().get<double>()));
}

TEST_CASE("an earlier fine-tune is continued, shown or kept, and never overwritten") {
  const Tuning tuning("llama-pad");
  crash(tuning);
  check_refused(tuning.run("out", "--lr 0.002 --seed 1"), "lr 0.003 (now 0.002), seed 0 (now 1)");
  fs::create_directories(tuning / "out/checkpoints/.step-6.partial/left");
  fs::create_directories(tuning / "out/checkpoints/step-900/foreign");
  const Json done = tuning.record("out", "--checkpoint-every 2");
  const Finished again = tuning.run("out");
  CHECK(says(again.err, "already done"));
  CHECK(again.json()["started"] == done["started"]);
  check_refused(tuning.run("out", "--save-dtype bf16"), "saved as float32");
  check_refused(tuning.run("out", "--epochs 3"), "steps 8 (now 12)");
  const std::string weights = read_text(tuning / "out/model/model.safetensors");
  tuning.record("out", "--epochs 1 --fresh");
  CHECK(read_text(tuning / "out/model.old1/model.safetensors") == weights);
  CHECK(fs::exists(tuning / "out/checkpoints/step-900/foreign"));
  CHECK_FALSE(fs::exists(tuning / "out/checkpoints/.step-6.partial"));
  check_refused(tuning.run("new", "--fresh --save " + tuning.path().string()), "cannot save");
  const std::string own = tuning / "out/model";
  check_refused(tuning.run("new", "--fresh --model " + own + " --save " + own), "the original is");
  check_refused(tuning.run("new", "--save " + tuning / "out/runs"), "not empty");
}

TEST_CASE("--fresh keeps the earlier checkpoint") {
  const Tuning tuning("llama-pad");
  crash(tuning);
  CHECK(tuning.run("out", "--fresh --memory-limit 1kB").json()["status"] == "OOM");
  CHECK(fs::exists(tuning / "out/checkpoints.old1/step-4/checkpoint.json"));
}

TEST_CASE("a model whose held-out loss is no number is not saved") {
  const Tuning tuning("gpt2-odd");
  const Finished run = tuning.run("out", "--epochs 0.01 --warmup 0 --clip 0 --lr 1e30");
  CHECK(run.json()["status"] == "diverged");
  CHECK_FALSE(fs::exists(tuning / "out/model"));
}

TEST_CASE("a fine-tune does not go on with another model") {
  const Tuning tuning("llama3-odd");
  fs::copy("tests/data/reference/" + tuning.model, tuning / "copy");
  const std::string model = "--model " + tuning / "copy";
  crash(tuning, model);
  Json config = Json::parse(read_text(tuning / "copy/config.json"));
  config[config.contains("rope_scaling") ? "rope_scaling" : "rope_parameters"]["factor"] = 2;
  write_text(tuning / "copy/config.json", config.dump());
  check_refused(tuning.run("out", model), "other contents of model");
}

TEST_CASE("a resumed run keeps its batch on other ranks, and --retries resumes by itself") {
  Tuning tuning("llama-pad");
  const auto flag = std::ranges::find(tuning.usual, "--global-batch");
  tuning.usual.erase(flag, flag + 2);
  crash(tuning, "--batch 6");
  const Finished run =
      tuning.run("out", "--ranks 2 --batch 6 --checkpoint-every 2 --fault comm@1:7 --retries 1");
  CHECK(says(run.err, "global_batch stays 6"));
  CHECK(run.json()["config"]["global_batch"] == 6);
  CHECK(run.json()["finetune"]["resumed_from"] == 6);
}

TEST_CASE("a damaged or newer checkpoint is refused, and left as it is") {
  const Tuning tuning("llama-pad");
  crash(tuning);
  const std::string folder = tuning / "out/checkpoints/step-4";
  fs::resize_file(folder + "/rank0.safetensors", 50'000);
  check_refused(tuning.run("out"), "is cut short");
  fs::remove(folder + "/rank0.safetensors");
  check_refused(tuning.run("out"), "is missing");
  write_text(folder + "/checkpoint.json", R"({"checkpoint_schema": 2})");
  check_refused(tuning.run("out"), "use a later release");
  write_text(folder + "/checkpoint.json", "{");
  check_refused(tuning.run("out"), "--fresh");
  CHECK(fs::exists(folder));
}

TEST_CASE("bad input is refused with nothing started") {
  const Tuning tuning("llama-pad");
  for (const auto& [flags, words] :
       {std::pair("--model tiny", "a preset has no weights"),
        {"--tokens none", "needs --tokens"},
        {"--steps 3", "--epochs or --steps"},
        {"--epochs 0", "--epochs must give"},
        {"--warmup 9", "the fine-tune has 8"},
        {"--warmup x%", "a share such as"},
        {"--held-out 100%", "leave some to train on"},
        {"--min-lr 1", "above the peak"},
        {"--schedule cosin", "cosine"},
        {"--checkpoint-every 2d", "a time such as"},
        {"--repeat 2", "leave it out"},
        {"--tp 3", "nearest valid"},
        {"--tokens tests/data/reference/llama-tiny/tokens.bin", "the model's vocabulary"}}) {
    check_refused(tuning.run("out", flags), words);
  }
  write_npy(tuning / "tokens.mask.npy", "\1\1");
  check_refused(tuning.run("out"), "has 2 entries for the 961 ids");
  write_npy(tuning / "tokens.mask.npy", std::string(961, 0));
  check_refused(tuning.run("out"), "leaves out all");
  write_npy(tuning / "tokens.mask.npy", std::string(961, 7));
  check_refused(tuning.run("out"), "neither 0 nor 1");
  CHECK_FALSE(fs::exists(tuning / "out"));
}

}  // namespace
}  // namespace parorch::test
