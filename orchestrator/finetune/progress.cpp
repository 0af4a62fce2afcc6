#include "orchestrator/finetune/progress.hpp"

#include <fmt/format.h>

#include "common/base/words.hpp"
#include "orchestrator/finetune/folders.hpp"
#include "orchestrator/group/group.hpp"
#include "orchestrator/record/fields.hpp"

namespace parorch {
namespace {

std::string loss_text(const Json& entry) {
  return fmt::format("{:.4f}", number_field(entry, "loss").value_or(std::nan("")));
}

/// Over a few steps, since one batch's says little.
std::string recent_loss(const std::vector<protocol::Step>& steps) {
  const std::size_t count = std::min<std::size_t>(steps.size(), 10);
  double sum = 0;
  for (std::size_t i = steps.size() - count; i < steps.size(); ++i)
    sum += steps[i].loss.value_or(0);
  return count == 0 ? "" : fmt::format(", loss {:.4f}", sum / static_cast<double>(count));
}

class FinetuneFollower final : public Follower {
 public:
  FinetuneFollower(Console& console, const FinetuneJob& job)
      : console_(console), recipe_(job.recipe), steps_an_epoch_(job.steps_an_epoch) {}

  std::string progress(const std::string& phase, int step, const RankReport& first) override {
    constexpr int kWidth = 12;
    if (step < 0) {
      pace_ = {};
      return phase.empty() ? "running" : phase;
    }
    announce(field(first.figures, kFinetuneKey));
    const std::string bar(std::int64_t{step} * kWidth / recipe_.steps, '#');
    std::string text = fmt::format("[{:.<{}}] {}/{}{}", bar, kWidth, step, recipe_.steps,
                                   recent_loss(first.steps));
    if (phase != "train") return text + ", " + phase;
    if (!first.steps.empty()) pace_.note(step);
    return text + pace_.time_left(step, recipe_.steps);
  }

  void complete(TrainingRecord& record) override {
    drop_partial_files(recipe_);  // Or there may be no room for the record.
    Json& figures = record.figures;
    const Json& by_rank = field(figures, kFinetuneKey);
    const Json said = by_rank.empty() ? Json() : by_rank.front();
    if (figures.is_object()) figures.erase(kFinetuneKey);
    if (figures.empty()) figures = nullptr;
    const bool saved = record.status == Status::ok;
    record.finetune =
        recorded::Finetune{.settings = recipe_.settings,
                           .epochs = epochs_at(recipe_.steps),
                           .resumed_from = Count::from(field(said, "resumed_from")),
                           .checkpoint = saved ? Count() : Count::from(field(said, "checkpoint")),
                           .held_out = OpenList::from(field(said, "held_out")),
                           .saved = saved ? recipe_.save : Text()};
  }

 private:
  [[nodiscard]] double epochs_at(double step) const { return step / steps_an_epoch_; }

  void announce(const Json& news) {
    for (const Json& held_out = field(news, "held_out"); shown_ < held_out.size(); ++shown_) {
      const double step = number_field(held_out[shown_], "step").value_or(0);
      console_.line(fmt::format("step {:.0f}, epoch {:.2f}: held-out loss {}", step,
                                epochs_at(step), loss_text(held_out[shown_])));
    }
  }

  Console& console_;
  Recipe recipe_;
  int steps_an_epoch_;
  std::size_t shown_ = 0;
  Pace pace_;
};

}  // namespace

std::shared_ptr<Follower> follow_finetune(Console& console, const FinetuneJob& job) {
  return std::make_shared<FinetuneFollower>(console, job);
}

std::string format_finetune(const TrainingRecord& record, const std::filesystem::path& out) {
  std::string text;
  if (const std::vector<Json>& held_out = *record.finetune->held_out; held_out.size() > 1) {
    text += fmt::format("    held-out loss {} to {}\n", loss_text(held_out.front()),
                        loss_text(held_out.back()));
  }
  if (record.status == Status::ok)
    return text + fmt::format("    model: {}\n", record.finetune->saved.text());
  const std::string step = record.finetune->checkpoint.text();
  if (step.empty()) return text;
  if (record.status == Status::diverged)
    return text + "    its checkpoint would diverge again; start anew with --fresh\n";
  return text +
         fmt::format(
             "    to resume from step {}, run the same command with --out {}, without --fresh\n",
             step, shell_word(out));
}

}  // namespace parorch
