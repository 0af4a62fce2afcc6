#include "orchestrator/finetune/folders.hpp"

#include <fmt/format.h>
#include <sys/file.h>

#include "common/base/error.hpp"
#include "common/base/text.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/finetune/new_folder.hpp"
#include "common/finetune/saved_model.hpp"
#include "common/model/inventory.hpp"
#include "orchestrator/record/files.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

bool holds(const fs::path& folder, const fs::path& path) {
  const fs::path relative = fs::weakly_canonical(path).lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

void check_save_folder(const FinetuneJob& job, bool fresh) {
  const fs::path save = job.recipe.save;
  const auto refusal = [&](const char* why) {
    return InputError(fmt::format("cannot save the model as {}: {}; give another --save or --out",
                                  save.string(), why));
  };
  if (holds(save, job.task.run.config.model)) throw refusal("the original is in there");
  if (const std::string& adapter = job.task.run.config.adapter;
      !adapter.empty() && holds(save, adapter))
    throw refusal("the adapter that it starts from is in there");
  if (job.recipe.merge && job.task.run.model.weight_files.empty())
    throw InputError("--merge needs a model with weights; leave it out to save only the adapter");
  if (holds(save, job.recipe.checkpoints) ||
      holds(fs::weakly_canonical(job.recipe.checkpoints), save)) {
    throw refusal("the checkpoints are kept there");
  }
  if (is_free_for_saving(save, kHistoryFile)) return;
  if (!fs::exists(save / kHistoryFile)) throw refusal("that is there already, and not empty");
  if (!fresh && read_history(save / kHistoryFile).settings != job.recipe.settings)
    throw refusal("it holds another fine-tune");
}

/// Where the file system has no locks, there is none.
Descriptor lock(const fs::path& out) {
  Descriptor file(open((out / ".lock").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (file && flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw InputError(fmt::format(
        "another finetune is running in {}; wait for it, or give another --out", out.string()));
  }
  return file;
}

void keep_earlier(Console& console, const fs::path& folder, const char* what) {
  console.notice(fmt::format("the earlier {} is now {}", what, move_aside(folder).string()));
}

void warn_of_space(Console& console, const FinetuneJob& job) {
  // Three floats a trained parameter, and two checkpoints while the later one is written.
  const std::int64_t one = 12 * trainable_count(job.task.run.model);
  const std::int64_t bytes = latest_snapshot(job.recipe.checkpoints) ? one : 2 * one;
  std::error_code unknown;
  const std::uintmax_t free = fs::space(job.recipe.checkpoints, unknown).available;
  if (unknown || free >= static_cast<std::uintmax_t>(bytes)) return;
  console.warning(fmt::format("checkpoints may take {} more, and {} has {} free",
                              format_bytes(bytes), job.recipe.checkpoints,
                              format_bytes(static_cast<std::int64_t>(free))));
}

}  // namespace

std::optional<History> earlier_history(const FinetuneRequest& request) {
  if (const auto latest = latest_snapshot(checkpoints_folder(request)))
    return Snapshot(*latest).history();
  const fs::path file = saved_folder(request) / kHistoryFile;
  if (std::error_code absent; fs::exists(file, absent)) return read_history(file);
  return std::nullopt;
}

void require_same_settings(const FinetuneRequest& request, const History& earlier,
                           const Recipe& recipe) {
  std::vector<std::string> differences;
  if (earlier.settings.contains("isolate_records") != recipe.isolate_records)
    differences.emplace_back(recipe.isolate_records ? "no --isolate-records" : "--isolate-records");
  for (const auto& item : recipe.settings.items()) {
    const Json then = earlier.settings.value(item.key(), item.value());
    if (then == item.value()) continue;
    const bool is_word = item.key() == "schedule" || item.key() == "routing";
    const bool hashed = !is_word && (then.is_string() || item.value().is_string());
    differences.push_back(hashed ? "other contents of " + item.key()
                                 : fmt::format("{} {} (now {})", item.key(), plain_text(then),
                                               plain_text(item.value())));
  }
  if (differences.empty()) return;
  const bool saved = !latest_snapshot(recipe.checkpoints);
  throw InputError(fmt::format(
      "{} holds a fine-tune of {} steps with {}. Give the same settings to go on with it, another "
      "{} to keep it, or --fresh to start again",
      saved ? recipe.save : request.out.string(), earlier.step, joined(differences),
      saved && request.options.has("--save") ? "--save" : "--out"));
}

Descriptor claim_folders(Console& console, const FinetuneJob& job, bool fresh) {
  const Recipe& recipe = job.recipe;
  try {
    check_save_folder(job, fresh);
    require_writable(draft_for_saving(recipe.save).parent_path());
    require_writable(recipe.checkpoints);
    Descriptor held = lock(fs::path(recipe.checkpoints).parent_path());
    if (fresh) {
      if (latest_snapshot(recipe.checkpoints))
        keep_earlier(console, recipe.checkpoints, "checkpoint");
      fs::create_directory(recipe.checkpoints);
      if (fs::exists(fs::path(recipe.save) / kHistoryFile))
        keep_earlier(console, recipe.save, "model");
    }
    warn_of_space(console, job);
    return held;
  } catch (const fs::filesystem_error& error) {
    throw InputError(fmt::format("cannot use {}: {}; give another --out or --save",
                                 error.path1().string(), error.code().message()));
  }
}

void drop_partial_files(const Recipe& recipe) {
  try {
    tidy_snapshots(recipe.checkpoints);
    discard_saving(recipe.save, kHistoryFile);
  } catch (const fs::filesystem_error&) {
    return;  // The next attempt removes them, and this one's own failure is what matters.
  }
}

void drop_checkpoints(const Recipe& recipe) {
  tidy_snapshots(recipe.checkpoints);
  if (const auto latest = latest_snapshot(recipe.checkpoints)) remove_whole(*latest);
  std::error_code has_other_files;
  fs::remove(recipe.checkpoints, has_other_files);
}

}  // namespace parorch
