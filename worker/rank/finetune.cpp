#include "worker/rank/finetune.hpp"

#include <fmt/format.h>

#include <chrono>
#include <numeric>

#include "common/base/error.hpp"
#include "common/base/text.hpp"
#include "common/finetune/samples.hpp"
#include "common/finetune/saved_model.hpp"
#include "common/train/evaluation.hpp"
#include "common/train/mesh.hpp"
#include "worker/rank/binding.hpp"
#include "worker/rank/fault.hpp"
#include "worker/rank/state.hpp"
#include "worker/rank/steps.hpp"
#include "worker/rank/stop_request.hpp"
#include "worker/rank/weights.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

class Finetune {
 public:
  explicit Finetune(Rank& rank)
      : rank_(rank),
        config_(rank.config),
        stop_(rank.link),
        recipe_(rank.job.at(kFinetuneKey).get<Recipe>()),
        training_(config_.tokens, config_.seq, rank.model.vocab, recipe_, config_.token_type),
        held_out_(held_out_samples(training_, recipe_, config_, rank.model.vocab)),
        evaluation_(evaluation_of(rank.program)),
        history_{recipe_.settings} {}

  void run() {
    load();
    if (!history_.finished) {
      train();
      report_expert_counts(rank_);
      finish();
    }
    if (rank_.seat.rank != 0) return;
    if (const fs::path file = fs::path(recipe_.save) / kHistoryFile; fs::exists(file)) {
      if (read_history(file).settings == recipe_.settings) return;
      rank_.link.fail({Status::crash,
                       "another fine-tune has meanwhile been saved in " + recipe_.save,
                       "give another --save; the finished checkpoint is kept"});
    }
    rank_.heartbeat.enter("save", history_.step);
    save_model(Snapshot(snapshot_folder(recipe_.checkpoints, history_.step)), rank_.model,
               config_.model, recipe_, [this] { rank_.heartbeat.tick(); });
  }

 private:
  void load() {
    if (!fs::is_directory(recipe_.checkpoints)) {
      throw std::runtime_error(fmt::format(
          "this node cannot see {}; give an --out that all nodes share", recipe_.checkpoints));
    }
    // One rank looks for all, since the others' view of a network folder may be stale.
    if (rank_.seat.rank == 0) {
      tidy_snapshots(recipe_.checkpoints);
      rank_.peers.put("the checkpoint", latest_snapshot(recipe_.checkpoints).value_or(""));
    }
    const std::string latest = rank_.peers.get("the checkpoint");
    if (latest.empty()) return load_weights(rank_);
    const Snapshot snapshot(latest);
    snapshot.verify(rank_.seat.rank, rank_.seat.ranks, [this] { rank_.heartbeat.tick(); });
    rank_.peers.barrier("the checkpoint's checksums");
    history_ = snapshot.history();
    report({{"resumed_from", history_.step},
            {"checkpoint", history_.step},
            {"held_out", history_.held_out}});
    if (history_.finished) return;
    load_untrained(rank_);
    restore_state(rank_, snapshot);
  }

  /// The files are mapped, and a retry opens them anew. Returns whether they had been written to.
  bool require_same_tokens() {
    const std::string version = training_.version() + held_out_.version();
    if (version == recipe_.tokens_version) return false;
    const auto is_as_then = [&](const Samples& samples, const char* setting) {
      try {
        return !samples.resized() &&
               recipe_.settings.at(setting) == samples.fingerprint([&] { rank_.heartbeat.tick(); });
      } catch (const InputError&) {
        return false;
      }
    };
    if (!is_as_then(training_, "tokens") ||
        (!recipe_.held_out_file.empty() && !is_as_then(held_out_, "held_out"))) {
      rank_.link.fail({Status::crash, "the tokens have changed since the fine-tune began",
                       "put the earlier file back, or start again with --fresh"});
    }
    recipe_.tokens_version = version;
    return true;
  }

  std::vector<std::int32_t> batch_of(const Samples& samples, std::int64_t first,
                                     std::int64_t count) {
    require_same_tokens();
    while (true) {
      std::vector<std::int32_t> batch = samples.batch(first, count, rank_.program.samples);
      if (!require_same_tokens()) return batch;
    }
  }

  void train() {
    if (history_.step == 0) evaluate();
    const int first = history_.step;
    checkpoint_step_ = first;
    look_at_ = first + 1;
    saved_ = Clock::now();
    while (true) {
      train_until(next_stop());
      if (history_.step == recipe_.steps) return;
      if (stop_.is_due(history_.step)) stop();
      if (is_due(recipe_.eval_steps)) evaluate();
      if (is_due(recipe_.checkpoint_steps) || due_by_clock(history_.step - first)) checkpoint();
    }
  }

  [[noreturn]] void stop() {
    if (history_.step > checkpoint_step_) checkpoint();
    rank_.peers.barrier("the end");
    StopRequest::end_process();
  }

  void finish() {
    // What is saved is the masters, which ZenFlow's device weights may lag.
    rank_.backend->run(rank_.program.settle);
    rank_.backend->run(rank_.program.publish);
    evaluate();
    history_.finished = true;
    checkpoint();
  }

  [[nodiscard]] bool is_due(int every) const { return every > 0 && history_.step % every == 0; }

  /// The next step before which the queue must be empty.
  [[nodiscard]] int next_stop() const {
    std::int64_t stop = recipe_.checkpoint_s > 0 ? look_at_ : recipe_.steps;
    for (const int every : {recipe_.eval_steps, recipe_.checkpoint_steps}) {
      if (every > 0) stop = std::min(stop, round_up(history_.step + 1, every));
    }
    return static_cast<int>(std::min<std::int64_t>(stop, recipe_.steps));
  }

  /// Ranks must agree, so the first reads the clock for all, and says when it will look again.
  bool due_by_clock(int steps_here) {
    if (recipe_.checkpoint_s <= 0 || history_.step < look_at_) return false;
    const std::string key = fmt::format("the clock at step {}", history_.step);
    if (rank_.seat.rank == 0) {
      const std::chrono::duration<double> spent = Clock::now() - saved_;
      const double left = (recipe_.checkpoint_s - spent.count()) / (trained_ms_ / 1e3) * steps_here;
      rank_.peers.put(key, std::to_string(std::lround(
                               std::clamp(std::ceil(left), 0.0, std::min(4.0 * steps_here, 1e6)))));
    }
    const int steps_left = std::stoi(rank_.peers.get(key));
    look_at_ = history_.step + std::max(steps_left, 1);
    return steps_left == 0;
  }

  StepInput input(int step) {
    const std::int64_t steps_an_epoch = ceil_div(training_.size(), config_.global_batch);
    if (const std::int64_t epoch = step / steps_an_epoch; recipe_.shuffle && epoch != epoch_) {
      training_.shuffle(random_bits(random_bits(stable_hash("order"), config_.seed), epoch));
      epoch_ = epoch;
    }
    return step_input(
        config_, step, recipe_.learning_rate(config_.lr, step),
        batch_of(training_, step % steps_an_epoch * config_.global_batch, config_.global_batch));
  }

  void train_until(int stop) {
    const LaunchingThread narrowed;
    const auto faulty = [&](int step) { return config_.fault && config_.fault->step == step; };
    for (int next = history_.step; history_.step < stop; ++history_.step) {
      const int step = history_.step;
      rank_.heartbeat.enter("train", step);
      stop = std::min(stop, stop_.ask());
      if (step >= stop) return;
      while (next < std::min(step + 2, stop) && !faulty(next)) rank_.backend->launch(input(next++));
      const StepResult result =
          faulty(step) ? run_faulty_step(rank_, input(next++)) : rank_.backend->collect();
      report_step(rank_, step, result);
      history_.loss.push_back(result.loss);
      trained_ms_ += result.ms;
    }
  }

  void evaluate() {
    if (held_out_.size() == 0) return;
    rank_.heartbeat.enter("evaluate", history_.step);
    const Program& program = rank_.program;
    rank_.backend->run(program.settle);
    const bool counts = evaluation_.losses && Mesh(config_, program.rank).tensor().index == 0;
    std::vector<float> losses(evaluation_.losses.count);
    double sum = 0;
    for (std::int64_t first = 0; first < held_out_.size(); first += config_.global_batch) {
      std::vector<std::int32_t> tokens = batch_of(held_out_, first, 0);
      tokens.back() = 1;  // The losses as they are, not as shares of a batch's.
      rank_.backend->write(program.tokens, tokens.data());
      rank_.backend->run(evaluation_.instructions);
      if (counts) rank_.backend->read(evaluation_.losses, losses.data());
      sum = std::accumulate(losses.begin(), losses.end(), sum);
      rank_.heartbeat.tick();
    }
    double total = 0;
    for (const Json& part :
         rank_.peers.gather(fmt::format("the held-out loss at step {}", history_.step), sum)) {
      total += part.is_number() ? part.get<double>() : std::nan("");
    }
    if (rank_.seat.rank == 0 && !std::isfinite(total)) {
      rank_.link.fail(
          {.status = Status::diverged,
           .message = fmt::format("the held-out loss is {} after step {}", total, history_.step),
           .hint = "lower --lr, or set --clip",
           .shared = true});
    }
    require_same_tokens();
    const auto targets = static_cast<double>(held_out_.targets(0, held_out_.size()));
    history_.held_out.push_back({{"step", history_.step}, {"loss", total / targets}});
    report({{"held_out", history_.held_out}});
  }

  void checkpoint() {
    rank_.heartbeat.enter("checkpoint", history_.step);
    save_state(rank_, recipe_.checkpoints, history_);
    saved_ = Clock::now();
    checkpoint_step_ = history_.step;
    report({{"checkpoint", history_.step}});
  }

  void report(const Json& news) {
    if (rank_.seat.rank == 0) rank_.link.send(protocol::Report{{{kFinetuneKey, news}}});
  }

  Rank& rank_;
  const Config& config_;
  StopRequest stop_;
  Recipe recipe_;
  Samples training_;
  Samples held_out_;
  Evaluation evaluation_;
  History history_;  ///< Its held-out losses are right only on the first rank.
  std::int64_t epoch_ = -1;
  int look_at_ = 0;
  int checkpoint_step_ = 0;
  double trained_ms_ = 1e-3;
  Clock::time_point saved_;
};

}  // namespace

void run_finetune(Rank& rank) {
  try {
    Finetune(rank).run();
  } catch (const std::system_error& error) {
    rank.link.fail({Status::crash, error.what(),
                    "make room or fix the folder; the latest whole checkpoint is intact"});
  }
}

}  // namespace parorch
