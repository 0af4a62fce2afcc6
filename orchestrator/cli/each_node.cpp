// parorch submit --each-node: one job for each node, which runs `parorch accept` there.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "common/base/error.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "orchestrator/accept/check.hpp"
#include "orchestrator/cli/models.hpp"
#include "orchestrator/cli/submission.hpp"
#include "orchestrator/host/capture.hpp"
#include "orchestrator/host/environment.hpp"
#include "orchestrator/plan/probe.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/slurm/ledger.hpp"
#include "orchestrator/slurm/nodes.hpp"
#include "orchestrator/slurm/spelling.hpp"
#include "orchestrator/verify/layouts.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

constexpr const char* kExample = "parorch submit --each-node 'gpu[01-16]' probe --ranks 4";

bool names_check(const std::string& word) {
  return std::ranges::count(check_commands(), word) > 0 ||
         (!word.starts_with('-') && word.ends_with(".json"));
}

/// Moves the options of `command` out of `words`, with a FILE of its own at `place`.
Words take_file_and_options(Command command, Words& words, Words::iterator place) {
  Words taken;
  if (command.options.front().name == "FILE" && place != words.end() && !place->starts_with('-')) {
    // A bare name may be a shipped sweep's.
    taken.push_back(command.name == "sweep" ? *place : fs::absolute(*place).string());
    words.erase(place);
  }
  std::erase_if(command.options, [](const Option& option) { return option.name == "--list"; });
  for (const TakenOption& option : take_options(command.options, words))
    taken.insert(taken.end(), option.words.begin(), option.words.end());
  return taken;
}

/// The command with its own options, or else a sweep file, which leave `words` to sbatch.
NodeCheck take_check(Words& words, const Json& keys) {
  auto place = std::ranges::find_if(words, names_check);
  if (place == words.end()) {
    if (keys.contains("model") || keys.contains("command")) return {"run"};
    throw InputError(fmt::format(
        "name what each node is to run: probe, verify, comm, a config with --model, or a sweep "
        "file, as in: {}",
        kExample));
  }
  NodeCheck check = {*place};
  place = words.erase(place);
  if (check.front().ends_with(".json")) return {"sweep", check.front()};
  for (const Command& command : {probe_command(), comm_command(), sweep_command()}) {
    if (command.name == check.front())
      std::ranges::move(take_file_and_options(command, words, place), std::back_inserter(check));
  }
  if (check.front() == "sweep" && check.size() != 2)
    throw InputError("sweep takes only its file here, as in: --each-node n1,n2 sweep my.json");
  return check;
}

/// Not as people type them: a stored check's id is the hash of these words.
Words key_flags(const Json& keys) {
  Words flags;
  for (const auto& item : keys.items()) {
    if (item.value().is_object()) {
      for (const auto& member : item.value().items())
        flags.push_back(
            fmt::format("--{}={}={}", item.key(), member.key(), plain_text(member.value())));
    } else if (!item.value().is_null()) {
      flags.push_back(fmt::format("--{}={}", item.key(), plain_text(item.value())));
    }
  }
  return flags;
}

/// What each node is to run, and what that takes.
struct NodeJob {
  NodeCheck check;
  SlurmArray need;

  [[nodiscard]] bool trains() const { return check.front() == "sweep"; }
};

/// A config and a sweep file alike run from a snapshot, which is left to name.
NodeJob training_job(Session& session, const Arguments& arguments, const NodeCheck& check,
                     const Submission& submission) {
  const SweepFile file = check.front() == "run"
                             ? SweepFile{.path = "the command line", .matrix = {Json::object()}}
                             : read_sweep_file(check[1]);
  NodeJob job{{"sweep", ""}, {.tasks = 1}};
  job.check.insert(job.check.end(), submission.sweep_flags.begin(), submission.sweep_flags.end());
  for (const RunTask& task : tasks_for_cluster(session, file, arguments)) {
    if (!task.problem.empty()) throw InputError(task_names({task}).front() + ": " + task.problem);
    const SlurmRequest own = request_for(task, policy_of(arguments).retries);
    SlurmRequest& all = job.need.request;
    all = {std::max(all.nodes, own.nodes), std::max(all.gpus, own.gpus),
           std::max(all.cores, own.cores), std::max(all.memory_bytes, own.memory_bytes),
           std::max(all.seconds, own.seconds)};
    job.need.configs.push_back(task);
  }
  return job;
}

/// What the command would refuse on every node is refused here.
NodeJob built_in_job(Session& session, const Arguments& arguments, NodeCheck check,
                     const Submission& submission) {
  constexpr double kLongestS = 1800;
  constexpr std::int64_t kLeastBytesPerRank = 4'000'000'000;
  Json keys = arguments.keys;
  if (field(keys, "ranks").is_null()) {
    throw InputError(fmt::format(
        "the nodes' GPUs cannot be counted from here; give their number, as in: {}", kExample));
  }
  if (field(keys, "backend").is_null()) keys["backend"] = "cuda";
  const std::string name = check.front();
  std::ranges::move(key_flags(keys), std::back_inserter(check));
  const Words& flags = submission.sweep_flags;
  if (!flags.empty() && !(name == "comm" && flags.front() == "--hardware"))
    throw InputError(fmt::format("{} does not go with {}; leave it out", flags.front(), name));
  check.insert(check.end(), flags.begin(), flags.end());
  if (name == "probe") probe_keys(keys);
  fetch_config(session, keys);
  if (name == "verify") announce_model(session, checks_for(keys, kComputeNode).front().layout);
  if (name == "comm") {
    Words listing = {own_program(), "--list"};
    listing.insert(listing.begin() + 1, check.begin(), check.end());
    const std::string problem = capture(listing, kLongestS).problem;
    if (!problem.empty()) throw InputError(last_error(problem));
  }
  keys.emplace("model", "tiny");
  const RunTask like = make_task(resolve_config(keys, kComputeNode));
  SlurmRequest request = request_for(like, 0);
  request.seconds = kLongestS;
  request.memory_bytes = std::max(request.memory_bytes, like.run.config.ranks * kLeastBytesPerRank);
  return {check, {request, {like}, 1}};
}

void refuse_misplaced(const Arguments& arguments, const Submission& submission,
                      const NodeJob& job) {
  if (!option_value(submission.options, "--nodelist", "-w").empty() ||
      !option_value(submission.options, "--nodefile", "-F").empty())
    throw InputError(fmt::format("--each-node takes the nodes itself, as in: {}", kExample));
  if (arguments.has("--configs-per-task") || arguments.has("--retry"))
    throw InputError("each node runs everything anew, so leave out --configs-per-task and --retry");
  if (job.need.request.nodes > 1)
    throw InputError("--each-node checks the nodes one by one, so nodes must be 1");
}

Json send_nodes(Session& session, const Store& store, const Submission& submission,
                const NodeJob& job, std::map<std::string, std::string> nodes) {
  const auto claimed = live_claims(store);
  std::erase_if(nodes, [&](const auto& node) {
    const bool queued = claimed.contains(check_name(job.check, node.first));
    if (queued) session.console.line(node.first + " has this check queued or running already");
    return queued;
  });
  std::map<std::string, NodeRecord> blanks;
  for (const auto& [node, obstacle] : nodes) {
    NodeRecord& blank = blanks[check_name(job.check, node)] = blank_node_record(job.check, node);
    blank.error = fmt::format("its job has not ended, or ended early; see {}/{}.log",
                              submission.folder.string(), safe_file_name(node));
  }
  plan_node_checks(store, blanks);

  Json jobs = Json::array();
  Words ids;
  const auto lanes = static_cast<std::size_t>(submission.throttle);
  for (auto& [node, obstacle] : nodes) {
    const std::string run = check_name(job.check, node);
    const fs::path script = submission.folder / (safe_file_name(node) + ".node.sbatch");
    try {
      if (!obstacle.empty()) throw InputError(obstacle);
      const std::string after = lanes > 0 && ids.size() >= lanes ? ids[ids.size() - lanes] : "";
      replace_file(script, node_script(submission, job.need, node, job.check, after));
      const SlurmJob sent = submit_script(script);
      claim_for_job(store, sent, run);
      ids.push_back(sent.id);
      jobs.push_back({{"node", node}, {"job_id", sent.id}, {"script", script.string()}});
    } catch (const InputError& error) {
      // A node that lacks a GPU is refused by sbatch, and is just what is looked for.
      session.console.warning(fmt::format("{} gets no job: {}", node, error.what()));
      NodeRecord record = blanks[run];
      record.status = Status::invalid;
      record.error = std::string(error.what());
      store.save(store.begin_attempt(run), record);
    }
  }
  store.write_results();
  if (ids.empty() && !nodes.empty()) throw InputError("no node could be given a job");
  return {{"out", submission.results.string()},
          {"nodes", jobs},
          {"merge_job_id", ids.empty() ? Json() : send_merge(session, submission, ids)}};
}

}  // namespace

std::vector<Option> node_check_options(const Words& words) {
  const auto check = std::ranges::find_if(words, names_check);
  const bool each_node = std::ranges::any_of(
      words, [](const std::string& word) { return word.starts_with("--each-node"); });
  return each_node && check != words.end() && *check == "comm" ? comm_command().options
                                                               : std::vector<Option>();
}

int submit_each_node(Session& session, const Arguments& arguments) {
  const std::string list = arguments.text("--each-node");
  if (names_check(list) || list.starts_with('-'))
    throw InputError(fmt::format("--each-node takes the nodes first, as in: {}", kExample));
  Words words = arguments.rest;
  const NodeCheck check = take_check(words, arguments.keys);
  check_sbatch_spelling(words, own_flags());
  std::erase(words, "--");
  const Store store(sweep_folder(arguments, "nodes"), session.console.warnings());
  Submission submission = submission_of(arguments, "accept-" + check.front(), store, words);
  NodeJob job = check.front() == "run" || check.front() == "sweep"
                    ? training_job(session, arguments, check, submission)
                    : built_in_job(session, arguments, check, submission);
  refuse_misplaced(arguments, submission, job);
  const std::map<std::string, std::string> nodes = chosen_nodes(list, submission.options);

  submission.folder = next_submission_folder(submission);
  if (job.trains()) job.check[1] = submission.folder / "configs.sweep";
  Words scripts;
  for (const auto& node : nodes)
    scripts.push_back(node_script(submission, job.need, node.first, job.check, ""));
  if (arguments.has("--print")) {
    print_scripts(arguments, scripts);
    return 0;
  }
  require_slurm();
  for (const RunTask& task : job.need.configs) {
    if (task.command.empty()) Host::require_built(task.run.config.backend);
  }
  output_of(arguments);
  store.create();
  submission.folder = claim_numbered(submission.results / kSubmissionsFolder);
  if (job.trains()) {
    job.check[1] = submission.folder / "configs.sweep";
    replace_file(job.check[1], snapshot_text(job.need));
  }
  const Json sent = send_nodes(session, store, submission, job, nodes);
  print_result(arguments, json_text(sent, 1) + "\n",
               fmt::format("{0} of {1} nodes got a job.\nFollow them with: parorch status {2}\n"
                           "Then see which stand out: parorch report {2}\n",
                           sent["nodes"].size(), nodes.size(), shell_word(store.folder())));
  return 0;
}

}  // namespace parorch
