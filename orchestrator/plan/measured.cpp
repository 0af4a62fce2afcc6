#include "orchestrator/plan/measured.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/text_file.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/model/inventory.hpp"
#include "orchestrator/record/fields.hpp"
#include "orchestrator/record/record_json.hpp"
#include "orchestrator/record/table.hpp"
#include "orchestrator/run/forecast.hpp"

namespace parorch {
namespace {

/// Fitting takes time with the cube of this.
constexpr std::size_t kMostUsed = 500;
constexpr std::size_t kMostRead = 100'000;

std::optional<double> positive_field(const Json& line, const char* name) {
  if (field(line, name).is_null()) return std::nullopt;
  return at_place(name, [&] { return read_number(line[name], 1e-9); });
}

void require_possible(double step_ms, const Measurement& run, const Hardware& hardware) {
  const Config& config = run.config;
  // Causal attention does half of the FLOPs that are counted, and fp8 the rest at twice the rate.
  constexpr double kMostMfu = 2.5;
  const double mfu = flops_per_token(*run.model, config.seq) * config.global_batch * config.seq /
                     (step_ms * 1e9 * hardware.peak_tflops * config.ranks);
  if (!hardware.gpu || mfu <= kMostMfu) return;
  throw InputError(
      fmt::format("step_ms {} would be {:.1f} times the peak rate of {} × {} for {}; is it in "
                  "seconds, or of another model?",
                  step_ms, mfu, config.ranks, hardware.name, run.model->name));
}

class MeasurementReader {
 public:
  MeasurementReader(const PlannedJob& job, const Warn& warn)
      : job_(job), warn_(warn), common_(job.keys) {}

  void read(const std::filesystem::path& path) {
    if (std::filesystem::is_directory(path)) {
      for (Json& record : merge_records(read_all_records(json_files({path}), warn_)))
        add(std::move(record));
      return;
    }
    constexpr std::int64_t kMostBytes = 1'000'000'000;
    const std::string text = read_text_file(path, kMostBytes);
    std::istringstream lines(text);
    bool first = true;
    int number = 0;
    for (std::string line; std::getline(lines, line);) {
      ++number;
      if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
      if (std::exchange(first, false) &&
          (!Json::accept(line) || !parse_strict_json(line).is_object())) {
        for (Json& entry : elements(parse_json(text, path)))
          at_place(path.string() + ":", [&] { add(std::move(entry)); });
        return;
      }
      const std::string place = fmt::format("{}, line {}:", path.string(), number);
      at_place(place, [&] { add(parse_json(line, "it")); });
    }
  }

  std::vector<Measurement> finish() && {
    for (const auto& [reason, count] : left_out_)
      warn_(fmt::format("--measured: {} left out: {}", counted(count, "run"), reason));
    // This job's first, and each job's together.
    std::ranges::stable_sort(found_, {}, [&](const Measurement& run) {
      const Config& c = run.config;
      return std::tuple(!run.is_of_job(job_.run.config), c.model != job_.run.config.model,
                        std::abs(std::log(1.0 * c.ranks / job_.run.config.ranks)), c.model, c.ranks,
                        c.seq, c.global_batch);
    });
    if (found_.size() > kMostUsed) {
      warn_(fmt::format("--measured: of {} runs, the {} nearest to this job are used",
                        found_.size(), kMostUsed));
      found_.resize(kMostUsed);
    }
    return std::move(found_);
  }

 private:
  void add(Json entry) {
    if (++read_ > kMostRead)
      throw InputError(fmt::format("there are more than {} runs", kMostRead));
    if (field(entry, "keys").is_object()) {
      add_line(entry);
    } else if (is_record(entry)) {
      add_record(training_record(std::move(entry)));
    } else {
      throw InputError(
          R"(a run is a record, or such as {"keys": {"tp": 2}, "step_ms": 812.5, "oom": false})");
    }
  }

  void add_line(const Json& line) {
    const Json given = at_place("keys:", [&] { return normalize_keys(line["keys"]); });
    Json keys = common_;
    if (given.contains("ranks") && given["ranks"] != keys["ranks"]) keys.erase("nodes");
    if (given.contains("batch")) keys.erase("global_batch");
    overlay_keys(keys, given);
    const bool oom =
        !field(line, "oom").is_null() && at_place("oom", [&] { return read_boolean(line["oom"]); });
    if (!oom && !line.contains("step_ms"))
      throw InputError("a run needs step_ms, which is null if it failed, or \"oom\": true");
    const std::optional<double> step_ms = oom ? std::nullopt : positive_field(line, "step_ms");
    const std::optional<double> peak_gb = positive_field(line, "peak_gb");
    if (auto run = resolved(keys)) {
      if (step_ms) require_possible(*step_ms, *run, job_.hardware);
      found_.push_back({run->config, run->model, step_ms,
                        peak_gb ? std::optional(*peak_gb * 1e9) : std::nullopt, oom});
    }
  }

  void add_record(const TrainingRecord& record) {
    const Config& own = job_.run.config;
    const bool has_command = !field(record.config, "command").is_null();
    const std::string stack = text_field(record.config, "stack");
    const bool names_stack = !stack.empty() && stack != kOwnStack;
    if (!record.config.is_object() || record.status == Status::invalid) {
      ++left_out_["no config that ran"];
    } else if (record.failure->phase == kPredictedPhase) {
      ++left_out_["only predicted to be OOM"];
    } else if (record.status == Status::oom &&
               field(record.config, "memory_limit") != Json(own)["memory_limit"]) {
      ++left_out_["OOM under another memory_limit"];
    } else if (names_stack ? stack != own.stack
                           : has_command != (own.stack_profile || job_.has_command)) {
      ++left_out_["another stack"];
    } else if (text_field(record.config, "backend") != plain_text(job_.keys["backend"])) {
      ++left_out_["another backend"];
    } else if (!chose_key(record, "model")) {
      ++left_out_["a command that was run without --model"];
    } else {
      Json keys = common_;
      for (const char* key : {"model", "ranks", "nodes", "global_batch", "seq", "dtype",
                              "grad_dtype", "lora_rank", "clip", "memory_limit"})
        keys[key] = field(record.config, key);
      for (const char* key : kPlannedKeys) keys[key] = field(record.config, key);
      if (record.timing != "measured" && !std::exchange(warned_of_timing_, true))
        warn_(fmt::format("--measured: some runs' timing is {}, and is taken as real",
                          record.timing.text()));
      try {
        if (const auto run = resolved(normalize_keys(keys)))
          found_.push_back(measurement_of(run->config, *run->model, record));
      } catch (const InputError& error) {
        ++left_out_[error.what()];
      }
    }
  }

  /// Only its config and model. Nothing if the stack has no such layout.
  std::optional<Measurement> resolved(const Json& keys) {
    const Resolved run = job_on(job_.hardware, without_command(keys)).run;
    if (run.config.stack != job_.run.config.stack) {
      ++left_out_["another stack"];
      return std::nullopt;
    }
    if (const auto problem = layout_problem(run.config, run.model)) {
      ++left_out_[*problem];
      return std::nullopt;
    }
    return Measurement{run.config, std::make_shared<ModelSpec>(run.model)};
  }

  const PlannedJob& job_;
  const Warn& warn_;
  Json common_;
  std::vector<Measurement> found_;
  std::map<std::string, std::size_t> left_out_;
  std::size_t read_ = 0;
  bool warned_of_timing_ = false;
};

}  // namespace

Measurement measurement_of(const Config& layout, const ModelSpec& model,
                           const TrainingRecord& record) {
  Measurement run{layout, std::make_shared<ModelSpec>(model)};
  run.oom = record.status == Status::oom;
  if (record.status != Status::ok) return run;
  if (const auto ms = record.step_ms->median.number(); ms > 0) run.step_ms = ms;
  // On the CPU a command's peak is mostly its interpreter.
  if (layout.backend == BackendKind::cpu) return run;
  double peak_bytes = peak_memory_gb(record).value_or(0) * 1e9;
  for (const Json& reserved : field(record.figures, "peak_reserved_bytes")) {
    if (reserved.is_number()) peak_bytes = std::max(peak_bytes, reserved.get<double>());
  }
  if (peak_bytes > 0) run.peak_bytes = peak_bytes;
  return run;
}

std::vector<Measurement> read_measurements(const std::vector<std::string>& paths,
                                           const PlannedJob& job, const Warn& warn) {
  MeasurementReader reader(job, warn);
  for (const std::string& path : paths) reader.read(path);
  return std::move(reader).finish();
}

}  // namespace parorch
