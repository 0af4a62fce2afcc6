// A config on its way to a worker group, and the checks that come before anything starts.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "common/config/resolve.hpp"
#include "orchestrator/host/host.hpp"
#include "orchestrator/run/console.hpp"

namespace parorch {

struct Hardware;
struct RankReport;
struct TrainingRecord;

/// What a command has to work with.
struct Session {
  Host host;
  Console console;
};

/// A command's own view of a task that runs as one group.
class Follower {
 public:
  virtual ~Follower() = default;
  /// The live line, from what the first rank has said so far.
  virtual std::string progress(const std::string& phase, int step, const RankReport& first) = 0;
  /// Has the last word on the record before it is saved.
  virtual void complete(TrainingRecord& record) = 0;
};

struct RunTask {
  Resolved run;
  std::string problem;                 ///< Why it cannot exist; it then gets an `invalid` record.
  std::vector<std::string> command;    ///< As it is started; empty for the built-in engine.
  Json job = Json::object();           ///< For the worker, beside "config" and "model".
  std::filesystem::path trace;         ///< Where the ranks' timelines go, if anywhere.
  std::filesystem::path model_folder;  ///< If the worker needs the files of a Hub id: their place.
  std::shared_ptr<const Hardware> hardware;  ///< For its prediction; may be null.
  bool projected = false;    ///< One rank of each stage runs, in turn, and stands for the others.
  bool is_finetune = false;  ///< It has checked its own tokens, and checkpoints at SIGTERM.
  bool is_tuned = false;     ///< Its step time is compared with others' of the same global batch.
  std::shared_ptr<Follower> follower;  ///< May be null.

  /// The config as far as it takes GPUs, cores and nodes.
  [[nodiscard]] Config seated() const;
  /// For an own launcher that has started another number than the default.
  void take_launchers_ranks(int ranks);
};

/// Finds the layout's problem, or else fills in the command. Throws InputError.
RunTask make_task(Resolved run);

/// A legal task whose command has no placeholders. Throws InputError.
RunTask literal_task(Resolved run);

/// A legal task for this machine from normalized keys. Throws InputError.
RunTask resolve_task(Session& session, const Json& keys);

/// For a person: "125M zero3", and the keys that tell it from other tasks of that name.
std::vector<std::string> task_names(const std::vector<RunTask>& tasks);

/// Throws InputError if a file of tokens or weights is bad.
void check_files(const std::vector<RunTask>& tasks);

/// What a command offers where there is no GPU.
struct OtherWays {
  std::string elsewhere = "Run it on a node with a GPU";
  std::string on_cpu = "--backend cpu runs it on the CPU";  ///< Left out without a CPU worker.
};

/// Throws InputError if the files are bad or this machine lacks the back end, and says when the CPU
/// is taken for want of a GPU.
void check_runnable(Session& session, const std::vector<RunTask>& tasks,
                    const OtherWays& ways = {});

}  // namespace parorch
