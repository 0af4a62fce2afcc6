#include "orchestrator/slurm/ledger.hpp"

#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <fstream>
#include <set>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "orchestrator/host/environment.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/record/record_json.hpp"
#include "orchestrator/record/secrets.hpp"
#include "orchestrator/slurm/client.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

fs::path ledger_file(const Store& store, const std::string& name) {
  return store.folder() / "progress" / name;
}

void write_entry(const fs::path& path, const Json& json) {
  std::error_code shows_when_writing;
  fs::create_directories(path.parent_path(), shows_when_writing);
  replace_file(path, json_text(json) + "\n");
}

Json run_names(const std::vector<RunTask>& tasks) {
  Json names = Json::array();
  for (const RunTask& task : tasks) names.push_back(run_name(task.run));
  return names;
}

/// Empty for a process that has ended, also while it is a zombie.
std::string command_line(const std::string& pid) {
  std::string line;
  std::getline(std::ifstream("/proc/" + pid + "/cmdline"), line);
  return line;
}

Records read_claims(const Store& store) {
  Records claims;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(ledger_file(store, ""), absent)) {
    if (!entry.path().filename().string().starts_with("claim-")) continue;
    try {
      claims.push_back(read_json_file(entry));
    } catch (const InputError&) {
      continue;  // Its process has just ended and removed it.
    }
  }
  return claims;
}

bool is_local(const Json& claim) { return text_field(claim, "host") == node_name(); }

/// Slurm's word for the state of whoever has the claim's config number `index`; empty if it ended.
std::string claimant_state(const Json& claim, std::size_t index,
                           const std::map<std::string, std::string>& jobs) {
  if (is_local(claim))
    return command_line(text_field(claim, "pid")).find("sweep") != std::string::npos ? "RUNNING"
                                                                                     : "";
  std::string job = text_field(claim, "job");
  if (job.empty()) return "RUNNING";  // On another host, where nothing can check.
  if (const auto tasks = static_cast<std::size_t>(number_field(claim, "tasks").value_or(0));
      tasks > 0) {
    job += fmt::format("_{}", index % tasks);
  }
  const auto found = jobs.find(job);
  return found == jobs.end() ? "" : found->second;
}

/// The file is made if need be. Where the file system has no locks, there is none.
Descriptor hold_lock(const fs::path& path) {
  Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  flock(file.get(), LOCK_EX);
  return file;
}

/// The open file of a living process's claim to one of the runs, and that claim.
std::optional<std::pair<Descriptor, Json>> rival_claim(const Store& store, const Json& runs) {
  const std::set<std::string> wanted = runs;
  const auto is_wanted = [&](const Json& run) { return wanted.contains(plain_text(run)); };
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(ledger_file(store, ""), absent)) {
    if (!entry.path().filename().string().starts_with("claim-")) continue;
    Descriptor file(open(entry.path().c_str(), O_RDONLY | O_CLOEXEC));
    if (flock(file.get(), LOCK_SH | LOCK_NB) == 0 || errno != EWOULDBLOCK) continue;
    try {
      Json claim = read_json_file(entry);
      const Json& theirs = field(claim, "runs");
      if (std::any_of(theirs.begin(), theirs.end(), is_wanted))
        return std::pair(std::move(file), std::move(claim));
    } catch (const InputError&) {
      continue;  // Its process has just ended and removed it.
    }
  }
  return std::nullopt;
}

Json read_plan(const Store& store) {
  try {
    Json plan = read_json_file(ledger_file(store, "planned"));
    if (plan.is_array()) return plan;
    throw InputError(ledger_file(store, "planned").string() + " is not a list of configs");
  } catch (const InputError& error) {
    throw InputError(fmt::format(
        "{}. The records are unharmed, and the same sweep or submit command writes it again",
        error.what()));
  }
}

Records planned_nodes(const Store& store) {
  Records entries;
  if (!fs::exists(ledger_file(store, "planned"))) return entries;
  try {
    for (const Json& entry : read_plan(store)) {
      if (is_node_record(field(entry, "blank"))) entries.push_back(entry);
    }
  } catch (const InputError& error) {
    store.warn(error.what());
  }
  return entries;
}

/// A node is checked again whatever its earlier records say.
Records records_since_planned(const Store& store, const Json& entry) {
  Records records = store.attempts(text_field(entry, "run"));
  if (static_cast<double>(records.size()) <= number_field(entry, "earlier").value_or(0)) return {};
  return records;
}

}  // namespace

void write_plan(const Store& store, const std::vector<RunTask>& tasks) {
  const std::vector<std::string> names = task_names(tasks);
  Json plan = Json::array();
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    plan.push_back({{"id", tasks[i].run.id}, {"name", names[i]}, {"run", run_name(tasks[i].run)}});
  }
  write_entry(ledger_file(store, "planned"), plan);
}

void plan_node_checks(const Store& store, const std::map<std::string, NodeRecord>& blanks) {
  Records plan = planned_nodes(store);
  std::erase_if(plan, [&](const Json& entry) { return blanks.contains(text_field(entry, "run")); });
  for (const auto& [run, blank] : blanks) {
    plan.push_back({{"id", blank.id.json()},
                    {"name", blank.check.text() + " on " + blank.node.text()},
                    {"run", run},
                    {"earlier", store.attempts(run).size()},
                    {"blank", record_json(blank)}});
  }
  write_entry(ledger_file(store, "planned"), plan);
}

Records unanswered_nodes(const Store& store) {
  Records blanks;
  for (const Json& entry : planned_nodes(store)) {
    if (records_since_planned(store, entry).empty()) blanks.push_back(entry["blank"]);
  }
  return blanks;
}

ProcessClaim::ProcessClaim(const Store& store, const std::vector<RunTask>& tasks, Console& console)
    : path_(ledger_file(store, fmt::format("claim-{}-{}", safe_file_name(node_name()), getpid()))) {
  const Json runs = run_names(tasks);
  std::error_code shows_when_writing;
  fs::create_directories(path_.parent_path(), shows_when_writing);
  while (true) {
    Descriptor turn = hold_lock(ledger_file(store, ".lock"));
    if (const auto rival = rival_claim(store, runs)) {
      turn = Descriptor();
      console.line(
          fmt::format("waiting for process {} on {}, which runs some of these configs in {}",
                      text_field(rival->second, "pid"), text_field(rival->second, "host"),
                      store.folder().string()));
      flock(rival->first.get(), LOCK_SH);
      continue;
    }
    write_entry(path_, {{"host", node_name()},
                        {"pid", getpid()},
                        {"job", variable("SLURM_JOB_ID").value_or("")},
                        {"runs", runs}});
    lock_ = hold_lock(path_);
    return;
  }
}

ProcessClaim::~ProcessClaim() { unlink(path_.c_str()); }

void claim_for_array(const Store& store, const SlurmJob& job, int tasks,
                     const std::vector<RunTask>& configs) {
  write_entry(
      ledger_file(store, safe_file_name("claim-array-" + job.id + job.cluster)),
      {{"job", job.id}, {"cluster", job.cluster}, {"tasks", tasks}, {"runs", run_names(configs)}});
}

void claim_for_job(const Store& store, const SlurmJob& job, const std::string& run) {
  write_entry(ledger_file(store, safe_file_name("claim-job-" + job.id + job.cluster)),
              {{"job", job.id}, {"cluster", job.cluster}, {"runs", Json::array({run})}});
}

std::map<std::string, bool> live_claims(const Store& store) {
  const Records claims = read_claims(store);
  std::map<std::string, std::vector<std::string>> ids_by_cluster;
  for (const Json& claim : claims) {
    if (!is_local(claim) && !text_field(claim, "job").empty())
      ids_by_cluster[text_field(claim, "cluster")].push_back(text_field(claim, "job"));
  }
  std::map<std::string, std::map<std::string, std::string>> jobs;
  for (const auto& [cluster, ids] : ids_by_cluster) {
    // A folder that was copied off the cluster has no jobs left.
    if (has_slurm()) jobs[cluster] = unfinished_jobs(joined(ids, ","), cluster);
  }

  std::map<std::string, bool> live;
  for (const Json& claim : claims) {
    std::size_t index = 0;
    for (const Json& run : field(claim, "runs")) {
      const std::string state = claimant_state(claim, index++, jobs[text_field(claim, "cluster")]);
      if (!state.empty()) live[plain_text(run)] |= state == "RUNNING";
    }
  }
  return live;
}

Records config_states(const Store& store) {
  if (!fs::exists(ledger_file(store, "planned"))) {
    if (fs::exists(store.results_file())) {
      throw InputError(
          fmt::format("no sweep was planned in {0}; to see its records: parorch report {0}",
                      shell_word(store.folder())));
    }
    throw InputError(
        fmt::format("{} is not the results folder of a sweep; name the --out of parorch sweep or "
                    "parorch submit, which by default is results/ and the sweep's name",
                    store.folder().string()));
  }
  // In this order, a config that ends meanwhile is never taken for lost.
  const std::map<std::string, bool> live = live_claims(store);
  Records states;
  for (const Json& planned : read_plan(store)) {
    const std::string run = text_field(planned, "run");
    const auto claim = live.find(run);
    const bool running = claim != live.end() && claim->second && store.has_open_attempt(run);
    const Records attempts = records_since_planned(store, planned);
    const bool ended = !running && !attempts.empty();
    const TrainingRecord record = ended ? training_record(attempts.back()) : TrainingRecord();
    const char* state = running                       ? "running"
                        : record.status == Status::ok ? "done"
                        : ended                       ? "failed"
                        : claim != live.end()         ? "waiting"
                                                      : "lost";
    states.push_back({{"id", field(planned, "id")},
                      {"name", shown_name(text_field(planned, "name"))},
                      {"state", state},
                      {"status", record.status.json()},
                      {"error", record.error.json()}});
  }
  return states;
}

}  // namespace parorch
