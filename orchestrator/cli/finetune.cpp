// parorch finetune: real weights on real tokens, to a saved model.
#include <fmt/format.h>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/text.hpp"
#include "common/base/words.hpp"
#include "common/model/load.hpp"
#include "orchestrator/cli/models.hpp"
#include "orchestrator/cli/report.hpp"
#include "orchestrator/cli/running.hpp"
#include "orchestrator/finetune/data.hpp"
#include "orchestrator/finetune/folders.hpp"
#include "orchestrator/finetune/progress.hpp"
#include "orchestrator/record/fields.hpp"
#include "orchestrator/record/record_json.hpp"
#include "orchestrator/record/table.hpp"

namespace parorch {
namespace {

/// The default batch follows the ranks, and a resumed run must not.
void keep_batch(Session& session, FinetuneRequest& request, const History& earlier) {
  const Json& then = field(earlier.settings, "global_batch");
  const int now =
      resolve_defaults(request.keys, session.host.site(request.keys)).config.global_batch;
  if (then.is_null() || then == now) return;
  request.keys["global_batch"] = then;
  session.console.notice(fmt::format(
      "global_batch stays {}, as the fine-tune began, and is not {}; --micro-batch sets what one "
      "pass takes",
      json_text(then), now));
}

void show(const Arguments& arguments, const FinetuneJob& job, const Store& store,
          const TrainingRecord& record) {
  print_result(arguments, json_text(record_json(record), 1) + "\n",
               fmt::format("{}: {}{}    record and logs: {}\n", task_names({job.task}).front(),
                           format_record(record), format_finetune(record, store.folder()),
                           (store.folder() / record.logs.text()).string()));
}

int show_done(Session& session, const Arguments& arguments, const FinetuneJob& job,
              const Store& store) {
  const std::filesystem::path config = std::filesystem::path(job.recipe.save) / "config.json";
  const bool is_whole = std::filesystem::exists(config);
  if (job.recipe.merge && !is_whole) {
    throw InputError(fmt::format(
        "this fine-tune is already done and saved as an adapter, in {0}; to merge it, give another "
        "--out and --adapter {0} --merge --steps 1 --lr 0",
        job.recipe.save));
  }
  if (arguments.has("--save-dtype") && is_whole) {
    const Json saved = read_json_file(config);
    const std::string type = saved.value("dtype", saved.value("torch_dtype", ""));
    if ((type == "float32") != (job.recipe.save_dtype == DType::fp32)) {
      throw InputError(fmt::format(
          "this fine-tune is already done and saved as {}, in {}; --fresh runs it again", type,
          job.recipe.save));
    }
  }
  std::error_code absent;
  TrainingRecord latest;
  if (std::filesystem::exists(store.results_file(), absent)) {
    for (const TrainingRecord& record : training_records(store.write_results())) {
      if (record.finetune->saved == job.recipe.save &&
          record.started.text() > latest.started.text()) {
        latest = record;
      }
    }
  }
  const std::string text =
      fmt::format("this fine-tune is already done, in {}; --fresh runs it again", job.recipe.save);
  if (latest.finetune.is_null()) throw InputError(text);
  session.console.line(text);
  show(arguments, job, store, latest);
  if (const auto output = output_of(arguments)) output->add({record_json(latest)});
  return 0;
}

/// A Hub id is trained as its snapshot's folder is, but its record says nothing of the cache.
FinetuneJob plan_with_weights(Session& session, FinetuneRequest request) {
  const std::string id = text_field(request.keys, "model");
  if (!is_hub_id(id)) return plan_finetune(session, request);
  // A mistake in the other flags should not show only after gigabytes have come.
  if (!CachedModel(id).find_weights()) plan_finetune(session, request);
  const Resolved by_id = resolve_defaults(request.keys, session.host.site(request.keys));
  const std::filesystem::path folder = fetch_files(session, id, HubFiles::weights);
  request.keys["model"] = folder;
  FinetuneJob job = plan_finetune(session, request);
  job.task.model_folder = folder;
  Resolved& run = job.task.run;
  run.given["model"] = run.config.model = run.model.name = id;
  run.id = hash_text(by_id.id + job.recipe.settings.dump());
  return job;
}

void read_data(Session& session, FinetuneRequest& request) {
  if (!request.options.has("--data")) {
    for (const char* option : {"--template", "--chat-template"}) {
      if (request.options.has(option))
        throw InputError(
            fmt::format("{} is for --data; tokens have their template in them", option));
    }
    return;
  }
  if (request.keys.contains("tokens")) throw InputError("give --data or --tokens, not both");
  const Config config = resolve_defaults(request.keys, session.host.site(request.keys)).config;
  if (preset_named(config.model)) return;  // Which plan_finetune refuses.
  if (is_hub_id(config.model)) fetch_files(session, config.model, HubFiles::tokenizer);
  request.keys["tokens"] = tokens_of_data(session.console, request,
                                          config_file_of(config.model).parent_path(), config.seq);
}

int run_finetune(Session& session, const Arguments& arguments, FinetuneRequest request) {
  read_data(session, request);
  const bool fresh = arguments.has("--fresh");
  const std::optional<History> earlier = fresh ? std::nullopt : earlier_history(request);
  const bool resumes = earlier && latest_snapshot(checkpoints_folder(request));
  const bool batch_given =
      arguments.keys.contains("global_batch") || (!resumes && arguments.keys.contains("batch"));
  if (earlier && !batch_given) keep_batch(session, request, *earlier);
  FinetuneJob job = plan_with_weights(session, request);
  announce_model(session, job.task.run);
  if (earlier) require_same_settings(request, *earlier, job.recipe);
  const Store store(request.out, session.console.warnings());
  if (earlier && !resumes) return show_done(session, arguments, job, store);

  const RunPolicy policy = policy_of(arguments);
  check_runnable(session, {job.task});
  require_startable(session, job.task);
  const auto output = output_of(arguments);
  const Descriptor claim = claim_folders(session.console, job, fresh);
  store.create();
  if (const Resolved& run = job.task.run;
      run.model.has_experts() &&
      (run.config.capacity_factor > 0 || run.config.routing == Routing::balanced)) {
    session.console.notice(
        "the held-out loss routes and drops tokens as training does, so the saved model will give "
        "another");
  }
  if (job.task.run.model.weight_files.empty())
    session.console.warning("the model has no weights, so training starts from random ones");
  session.console.line(job.summary);
  session.console.line(
      resumes ? fmt::format("resuming from step {}", earlier->step)
              : fmt::format("if it stops, the same command with --out {}{} resumes it",
                            shell_word(request.out), fresh ? " and without --fresh" : ""));

  job.task.follower = follow_finetune(session.console, job);
  const RunResult result = run_tasks(session, {job.task}, store, policy);
  for (const TrainingRecord& record : result.records) show(arguments, job, store, record);
  if (output) output->add(records_json(result.records));
  if (result.records.empty()) {
    drop_partial_files(job.recipe);
    if (const auto latest = latest_snapshot(job.recipe.checkpoints))
      session.console.line("the same command resumes from " + latest->string());
  }
  if (result.error) std::rethrow_exception(result.error);
  if (std::string line = leave_report(session, store); !line.empty()) {
    line.pop_back();
    session.console.line(line);
  }
  if (result.records.at(0).status != Status::ok) return 1;
  drop_checkpoints(job.recipe);
  return 0;
}

int finetune(Session& session, const Arguments& arguments) {
  fetch_config(session, arguments.keys);
  const FinetuneRequest request{.keys = keys_with_deepspeed(session, arguments),
                                .options = static_cast<const Options&>(arguments),
                                .out = results_folder(arguments, "finetune"),
                                .named_model = text_field(arguments.keys, "model")};
  try {
    return run_finetune(session, arguments, request);
  } catch (const InputError&) {
    std::error_code not_empty;
    if (!arguments.has("--out")) std::filesystem::remove(request.out, not_empty);
    throw;
  }
}

}  // namespace

Command finetune_command() {
  return {
      "finetune",
      "Train a Hugging Face model on your data, under any layout, and save it",
      {{"LoRA on conversations, saved as a PEFT adapter",
        "parorch finetune --model HuggingFaceTB/SmolLM2-135M --data chats.jsonl --lora-rank 8 "
        "--out lora"},
       {"Every weight, on token ids",
        "parorch finetune --model ./SmolLM2-135M --tokens train.npy --epochs 3 --lr 2e-5 --out "
        "tuned"}},
      "finetune.md",
      {{"--data", "FILE",
        "Conversations, instructions or text, in place of --tokens; may be repeated"},
       {"--template", "TEXT|chat",
        "With --data: the prompt around {instruction}, or the model's chat template"},
       {"--chat-template", "FILE", "With --data: Jinja, in place of the model's own"},
       {"--out", "DIR",
        "For checkpoints and records; the same one resumes [a new one in results/]"},
       {"--save", "DIR", "The model's new folder [model, in --out]"},
       {"--save-dtype", "fp32|bf16", "The type of the saved weights [dtype]"},
       {"--merge", "", "With LoRA: save the whole model with the adapters merged in"},
       {"--fresh", "", "Start again; an earlier checkpoint or model is renamed to *.oldN"},
       {"--epochs", "X", "Passes over the tokens [1]"},
       {"--steps", "N", "Steps in all, in place of --epochs"},
       {"--warmup", "N|X%", "Steps in which the learning rate rises to --lr [3%]"},
       {"--schedule", "cosine|linear|constant", "How it then falls [cosine]"},
       {"--min-lr", "X", "Where it ends [0]"},
       {"--no-shuffle", "", "Take the samples in the file's order"},
       {"--isolate-records", "", "Records that share a sample do not attend to each other"},
       {"--held-out", "N|X%", "Samples at the file's end not to train on [5%, at most 1024]"},
       {"--held-out-tokens", "FILE", "Tokens for the held-out loss, in place of --held-out"},
       {"--eval-every", "N", "Steps between held-out losses; 0: first and last only [an epoch]"},
       {"--checkpoint-every", "N|TIME",
        "Steps, or a time such as 30s or 2h; 0: only at SIGTERM [10min]"},
       deepspeed_option(),
       output_option(),
       retries_option()},
      true,
      finetune,
      Rest::nothing,
      {.without_topics = {KeyTopic::script, KeyTopic::timing},
       .without = {"stack"},
       .defaults = {{"model", "a folder or id must be given"},
                    {"tokens", "this or --data must be given"},
                    {"timeout", "0"}}}};
}

}  // namespace parorch
