// parorch tune: the fastest layout of a job, in few real runs.
#include <fmt/format.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>

#include "common/base/terminal.hpp"
#include "common/base/text.hpp"
#include "common/base/words.hpp"
#include "common/plan/tuner.hpp"
#include "orchestrator/cli/report.hpp"
#include "orchestrator/cli/running.hpp"
#include "orchestrator/cli/tune_job.hpp"
#include "orchestrator/plan/export_files.hpp"
#include "orchestrator/plan/measured.hpp"
#include "orchestrator/record/record_json.hpp"
#include "orchestrator/record/secrets.hpp"
#include "orchestrator/report/ranking.hpp"
#include "orchestrator/report/trials.hpp"
#include "orchestrator/run/forecast.hpp"

namespace parorch {
namespace {

Tuner tuner_of(const TuneJob& tuned, std::span<const Measurement> runs) {
  const PlannedJob& job = tuned.job;
  return {tuned.layouts, job.run.model, job.hardware, runs,
          !job.has_command && !job.run.config.stack_profile};
}

std::string layout_flags(const TuneJob& tuned, std::size_t layout) {
  return flags_of(layout_keys(tuned.layouts[layout].config));
}

/// Adds what to say of it to `text`. A refusal must not cost the user the trials' result, so it is
/// false then.
bool export_winner(const TuneJob& tuned, std::size_t layout, const Arguments& arguments,
                   std::string& text) {
  if (!arguments.has("--export")) return true;
  try {
    text += export_for_stack(arguments.text("--export"), tuned.layouts[layout].config, tuned.job);
  } catch (const InputError& error) {
    text += fmt::format("Nothing is exported: {}\n", error.what());
    return false;
  }
  return true;
}

const char* exhausted_text(const Tuner& tuner) {
  return tuner.best() ? "No untried layout is likely to be faster."
                      : "No untried layout is likely to fit.";
}

int name_next(const TuneJob& tuned, const std::vector<Measurement>& runs,
              const Arguments& arguments, const SiteOf& site_of) {
  const Tuner tuner = tuner_of(tuned, runs);
  const auto config_of = [&](std::optional<std::size_t> layout) {
    return layout ? Json(tuned.task(*layout, site_of).run.config) : Json();
  };
  const std::optional<std::size_t> best = tuner.best();
  const std::optional<std::size_t> next = tuner.next();
  std::string text;
  bool exported = true;
  if (best) {
    text += fmt::format("Best so far: {}, at {:.1f} ms a step\n", layout_flags(tuned, *best),
                        tuner.corrected(*best).prediction.time.step_ms);
    exported = export_winner(tuned, *best, arguments, text);
  }
  if (next) {
    const Prediction expected = tuner.corrected(*next).prediction;
    text += fmt::format("Try next: {}, predicted at {:.1f} ms{}\n", layout_flags(tuned, *next),
                        expected.time.step_ms,
                        expected.fits ? "" : ", but likely to run out of memory");
  } else {
    text += fmt::format("{}\n", exhausted_text(tuner));
  }
  print_result(arguments,
               json_text({{"next", config_of(next)}, {"best", config_of(best)}}, 1) + "\n", text);
  return exported ? 0 : 1;
}

/// As the report judges it.
bool is_tie(const TrainingRecord& winner, const TrainingRecord& runner_up) {
  const TrainingRecords both = {winner, runner_up};
  return report::rank(both).front().blocks.front().entries.front().tie;
}

struct FinishedTrial {
  std::size_t layout = 0;
  double predicted_ms = 0;
  std::vector<std::string> command;
  TrainingRecord record;
  std::optional<double> step_ms;
};

/// The trials of one command. Each choice follows from the records before it, so the same command
/// finds its earlier trials again in the same order, and runs none of them twice.
class Trials {
 public:
  Trials(Session& session, const Arguments& arguments, const TuneJob& tuned,
         std::vector<Measurement> earlier)
      : session_(session),
        arguments_(arguments),
        tuned_(tuned),
        store_(sweep_folder(arguments, tuned.name), session.console.warnings()),
        runs_(std::move(earlier)) {}

  int run(const SiteOf& site_of) {
    constexpr int kMostFailures = 3;
    const int most = arguments_.count("--trials", tuned_.usual_trials(), 1);
    session_.console.line(fmt::format("{} to choose from, in at most {}",
                                      counted(tuned_.layouts.size(), "layout"),
                                      counted(most, "trial")));
    std::string ending = "Reached --trials; run it again with a larger one to go on.";
    int failures = 0;
    while (std::ssize(trials_) < most) {
      const Tuner tuner = tuner_of(tuned_, runs_);
      const std::optional<std::size_t> next = tuner.next();
      if (!next) {
        ending = exhausted_text(tuner);
        break;
      }
      try_layout(*next, tuned_.task(*next, site_of), tuner.corrected(*next).prediction);
      failures = runs_.back().step_ms || runs_.back().oom ? 0 : failures + 1;
      if (failures == kMostFailures && !tuner.best()) {
        ending = fmt::format("No trial gave a step time. Once the cause is fixed, add --retry {}.",
                             trials_.back().record.status.text());
        break;
      }
    }
    return conclude(ending);
  }

 private:
  void try_layout(std::size_t layout, const RunTask& task, const Prediction& expected) {
    std::vector<RunTask> tasks = {task};
    if (trials_.empty() && !task.problem.empty()) throw InputError(task.problem);
    check_runnable(session_, tasks,
                   {"Run it on a node with a GPU, or queue it with parorch submit tune"});
    attach_hardware(session_, tasks, arguments_.text("--hardware"), arguments_.has("--project"));
    if (trials_.empty()) {
      require_startable(session_, tasks.front());
      store_.create();
    }
    session_.console.line(
        fmt::format("trial {}: {}", trials_.size() + 1, layout_flags(tuned_, layout)));
    RunPolicy policy = policy_of(arguments_);
    policy.sweep = true;
    policy.quiet = true;
    RunResult result = run_tasks(session_, tasks, store_, policy);
    if (result.error) std::rethrow_exception(result.error);
    const TrainingRecord& record = result.records.at(0);
    const std::optional<double> ms = runs_
                                         .emplace_back(measurement_of(tuned_.layouts[layout].config,
                                                                      tuned_.job.run.model, record))
                                         .step_ms;
    trials_.push_back({layout, expected.time.step_ms, tasks.front().command, record, ms});
    report::Tune predictions;
    for (const FinishedTrial& trial : trials_)
      predictions.push_back({trial.record.id.text(), trial.predicted_ms});
    report::write_trials(store_.folder(), predictions);
    const std::optional<double> gb = record.device_gb.number();
    const std::string outcome =
        ms ? fmt::format("took {:.1f} ms{}{}", *ms, label_of(record),
                         gb ? " in " + format_bytes(std::llround(*gb * 1e9)) : "")
        : record.status == Status::ok
            ? "it ended without a step time"
            : fmt::format("{}: {}", record.status.text(), record.error.text());
    session_.console.line(fmt::format("  predicted {:.1f} ms in {}; {}", expected.time.step_ms,
                                      format_bytes(expected.device_bytes), outcome));
    constexpr double kFarOff = 5;
    const double factor = ms.value_or(expected.time.step_ms) / expected.time.step_ms;
    if (trials_.size() == 1 && !task.command.empty() && std::max(factor, 1 / factor) > kFarOff) {
      session_.console.notice(
          "that is far from the prediction; unless --model, --seq, --global-batch and --hardware "
          "describe the script, the trials are badly chosen and the throughput and MFU are wrong");
    }
    if (const std::string hint = record.failure->hint.text();
        !hint.empty() && record.status != Status::oom)
      session_.console.line("  " + hint);
  }

  static std::string label_of(const TrainingRecord& record) {
    return record.timing == "measured" ? "" : fmt::format(" ({})", record.timing.text());
  }

  /// The trials that gave a time, the fastest first.
  [[nodiscard]] std::vector<const FinishedTrial*> standings() const {
    std::vector<const FinishedTrial*> timed;
    for (const FinishedTrial& trial : trials_) {
      if (trial.step_ms) timed.push_back(&trial);
    }
    std::ranges::stable_sort(timed, {}, &FinishedTrial::step_ms);
    return timed;
  }

  [[nodiscard]] std::string launch_command(const FinishedTrial& trial) const {
    if (trial.command.empty())
      return "parorch run " + flags_of(without_secrets(tuned_.keys[trial.layout]));
    std::vector<std::string> words = trial.command;
    for (std::string& word : words) {
      for (const std::string name : kLaunchPlaceholders)
        boost::replace_all(word, launch_placeholder(name), "{" + name + "}");
      word = shell_word(word);
    }
    return joined(words, " ");
  }

  int conclude(const std::string& ending) {
    const Tuner tuner = tuner_of(tuned_, runs_);
    const auto timed = standings();
    std::string text = ending + "\n";
    bool exported = true;
    if (!timed.empty()) {
      const FinishedTrial& trial = *timed.front();
      const double best_ms = trial.step_ms.value_or(0);
      text += paragraph("Corrections to the prediction: " + tuner.factors_text(), "", 2);
      text += fmt::format("Winner: {}, at {:.1f} ms a step{}", layout_flags(tuned_, trial.layout),
                          best_ms, label_of(trial.record));
      if (timed.size() > 1)
        text += fmt::format("; the runner-up takes {:.1f}% longer",
                            100 * (timed[1]->step_ms.value_or(0) / best_ms - 1));
      if (timed.size() > 1 && is_tie(trial.record, timed[1]->record))
        text += "\nThat lead is within the noise; for more certainty, add --repeat 5.";
      text += fmt::format("\nTo launch it: {}\n", launch_command(trial));
    }
    if (const auto best = tuner.best()) {
      if (timed.empty() || *best != timed.front()->layout)
        text += fmt::format("Fastest of all, from --measured: {}\n", layout_flags(tuned_, *best));
      exported = export_winner(tuned_, *best, arguments_, text);
    }
    if (!trials_.empty())
      text += fmt::format("Records: {}\n{}", store_.results_file().string(),
                          leave_report(session_, store_));
    const Json best = timed.empty() ? Json() : record_json(timed.front()->record);
    Records records;
    for (const FinishedTrial& trial : trials_) records.push_back(record_json(trial.record));
    print_result(arguments_, json_text({{"best", best}, {"trials", records}}, 1) + "\n", text);
    return tuner.best() && exported ? 0 : 1;
  }

  Session& session_;
  const Arguments& arguments_;
  const TuneJob& tuned_;
  Store store_;
  std::vector<Measurement> runs_;  ///< Those of --measured, and then one for each trial.
  std::vector<FinishedTrial> trials_;
};

int tune(Session& session, const Arguments& arguments) {
  if (arguments.has("--export")) require_export_folder(arguments.text("--export"));
  const Hardware hardware = hardware_to_tune_on(session, arguments);
  const SiteOf site_of = [&](const Json& keys) { return session.host.site(keys); };
  const TuneJob tuned = tune_job(session, arguments, hardware, site_of);
  std::vector<Measurement> earlier =
      read_measurements(arguments.all("--measured"), tuned.job, session.console.warnings());
  if (arguments.has("--next")) return name_next(tuned, earlier, arguments, site_of);
  return Trials(session, arguments, tuned, std::move(earlier)).run(site_of);
}

}  // namespace

Command tune_command() {
  return {
      "tune",
      "Find the fastest layout of your script in a few real runs, guided by the planner",
      {{"Only the options in braces are varied, and the global batch stays the same",
        "parorch tune --model 6.7B --gpus 8 --stack megatron --hardware A100 -- python "
        "train.py --tp {tp} --pp {pp} --mbs {micro_batch} --accumulate {microbatches}"},
       {"Without a script, it tunes the built-in engine",
        "parorch tune --model 1.3B --ranks 4 --trials 6"}},
      "tune.md",
      {{"SWEEP", "?", "A sweep file whose configs are the only candidates"},
       {"--trials", "N", "The most runs [a third of the layouts, from 2 to 8]"},
       {"--measured", "PATH", "Earlier runs to learn from: results, or JSON lines"},
       {"--next", "", "Run nothing, and name the config to try next"},
       {"--export", "DIR", "Write the winner as files that its stack launches"},
       hardware_option(),
       host_memory_option(),
       project_option(),
       {"--out", "DIR", "The results folder [one under results/, named after the job]"},
       retry_option(),
       retries_option()},
      true,
      tune,
      Rest::after_dashes,
      {.without = {"fault", "copies"},
       .defaults = {{"model", "must be given"},
                    {"ranks", "must be given"},
                    {"measure", "true, unless step_pattern is given"}},
       .note = "A layout option that you give is held fixed. Of the others, tune varies those "
               "that your command has as placeholders, such as {micro_batch}, or all of them "
               "without a command. {microbatches} is the number of gradient accumulation steps, "
               "and {recompute?--flag} passes that flag only with recompute."}};
}

}  // namespace parorch
