#include "orchestrator/cli/models.hpp"

#include <fmt/format.h>
#include <sys/wait.h>

#include <algorithm>
#include <set>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/spelling.hpp"
#include "common/model/inventory.hpp"
#include "orchestrator/host/environment.hpp"
#include "orchestrator/process/events.hpp"
#include "orchestrator/process/spawn.hpp"
#include "orchestrator/record/fields.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

struct FetchFailure {
  std::string text;
  bool unreachable = false;  ///< Any other model would fail alike.
};

/// orchestrator/fetch/main.cpp describes the lines that it writes.
std::optional<FetchFailure> run_fetcher(Console& console, const std::string& id, HubFiles files) {
  const fs::path program = own_program().replace_filename("parorch-fetch");
  if (!fs::exists(program)) {
    return FetchFailure{
        fmt::format("{} is not there; build parorch again with libcurl and "
                    "OpenSSL, or run: hf download {}",
                    program.string(), id)};
  }
  const Descriptor nothing(
      checked(open("/dev/null", O_RDONLY | O_CLOEXEC), "cannot open /dev/null"));
  DescriptorPair out = make_pipe();
  const pid_t pid = spawn({program,
                           {id, kHubFilesNames.at(static_cast<std::size_t>(files))},
                           inherited_environment(),
                           nothing.get(),
                           out.child.get(),
                           STDERR_FILENO});
  out.child = Descriptor();

  FetchFailure failure{"parorch-fetch ended before it was done; the same command resumes"};
  std::string unread;
  const auto on_data = [&](std::string_view bytes) {
    unread += bytes;
    for (std::size_t end = 0; (end = unread.find('\n')) != std::string::npos;) {
      const Json said = parse_strict_json(unread.substr(0, end));
      unread.erase(0, end + 1);
      if (said.contains("progress")) console.progress(said["progress"]);
      if (said.contains("line")) console.line(said["line"]);
      if (said.contains("error")) failure = {said["error"], said["unreachable"]};
    }
  };
  const auto loop = make_event_loop();
  const auto stream = open_stream(*loop, std::move(out.parent), on_data, [] {});
  run_until_idle(*loop);
  console.clear_progress();
  int status = 0;
  while (waitpid(pid, &status, 0) < 0 && errno == EINTR) {
  }
  return status == 0 ? std::nullopt : std::optional(failure);
}

std::optional<FetchFailure> try_fetch(Console& console, const std::string& id, HubFiles files) {
  const CachedModel cached(id);
  if (cached.find(files)) return std::nullopt;
  if (!is_switched_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}))
    return run_fetcher(console, id, files);
  return FetchFailure{fmt::format(
      "the cache in {} lacks its {}, and {} forbids a download; unset that, or on a node with "
      "internet run: parorch fetch {}",
      cached.cache().string(), kHubFilesNames.at(static_cast<std::size_t>(files)),
      first_variable({"HF_HUB_OFFLINE"}) ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE", id)};
}

/// What was taken for an id may be a mistyped relative path.
std::string failure_text(const std::string& id, const FetchFailure& failure) {
  if (CachedModel(id).find(HubFiles::config))
    return fmt::format("cannot fetch {}: {}", id, failure.text);
  std::string text = fmt::format(
      "model \"{}\" is neither a preset nor an existing path, and cannot be fetched: {}", id,
      failure.text);
  std::vector<std::string> neighbours;
  std::error_code no_folder;
  for (const auto& entry : fs::directory_iterator(fs::path(id).parent_path(), no_folder))
    neighbours.push_back(entry.path());
  std::ranges::sort(neighbours);
  if (!neighbours.empty())
    text += "\nIf it is a path, the nearest is " + nearest_word(id, neighbours);
  return text;
}

/// Each id, and whether only commands train it.
void fetch_each(Session& session, const std::map<std::string, bool>& ids) {
  std::optional<FetchFailure> unreachable;
  for (const auto& [id, optional] : ids) {
    if (!is_hub_id(id) || CachedModel(id).find(HubFiles::config)) continue;
    const auto failure =
        unreachable && optional ? unreachable : try_fetch(session.console, id, HubFiles::config);
    if (!failure) continue;
    if (!optional) throw InputError(failure_text(id, *failure));
    session.console.warning(failure_text(id, *failure) +
                            "\nThe model's config cannot be read, so MFU is not reported");
    if (failure->unreachable) unreachable = failure;
  }
}

}  // namespace

fs::path fetch_files(Session& session, const std::string& id, HubFiles files) {
  const auto failure = try_fetch(session.console, id, files);
  const CachedModel cached(id);
  // A model may have no tokenizer, and training needs none.
  const auto folder =
      files == HubFiles::weights ? cached.find_weights() : cached.find(HubFiles::config);
  if (failure && (!folder || files != HubFiles::weights))
    throw InputError(failure_text(id, *failure));
  if (!folder) {
    throw InputError(
        fmt::format("another program changed {} in the cache meanwhile; try again", id));
  }
  if (failure)
    session.console.warning(fmt::format("cannot fetch the tokenizer of {}: {}", id, failure->text));
  return *folder;
}

void fetch_config(Session& session, const Json& keys) {
  fetch_each(session, {{text_field(keys, "model"), !field(keys, "command").is_null()}});
}

void fetch_configs(Session& session, const SweepFile& file, const Json& flags) {
  std::map<std::string, bool> ids;
  for (const auto* entries : {&file.matrix, &file.include}) {
    for (const Json& keys : *entries) {
      const auto value = [&](const char* key) -> const Json& {
        return field(flags.contains(key) ? flags : keys, key);
      };
      if (!value("model").is_string()) continue;
      bool& optional = ids.try_emplace(value("model"), true).first->second;
      optional = optional && !value("command").is_null();
    }
  }
  fetch_each(session, ids);
}

void announce_model(Session& session, const Resolved& run) {
  if (!run.knows_model()) return;
  session.console.line(describe(run.model));
  for (const std::string& note : run.model.notes)
    session.console.warning(fmt::format("{}: {}", run.model.name, note));
  if (is_hub_id(run.config.model) && run.model.weight_files.empty() && !run.config.tokens.empty() &&
      run.config.command.empty()) {
    session.console.notice(
        fmt::format("a Hub id starts from random weights here; for pretrained ones, pass the "
                    "folder that `parorch fetch {}` prints",
                    run.config.model));
  }
}

void announce_models(Session& session, const std::vector<RunTask>& tasks) {
  std::set<std::pair<std::string, int>> seen;
  for (const RunTask& task : tasks) {
    const Resolved& run = task.run;
    const int lora_rank = run.model.lora ? run.model.lora->rank : 0;
    if (run.knows_model() && seen.emplace(run.config.model, lora_rank).second)
      announce_model(session, run);
  }
}

}  // namespace parorch
