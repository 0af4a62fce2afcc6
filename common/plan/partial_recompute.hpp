// `recompute_layers` in a search: a layout that fits only with full recompute is faster if it
// recomputes just enough layers.
#pragma once

#include "common/plan/rough_model.hpp"
#include "common/plan/search.hpp"

namespace parorch {

class PartialRecompute {
 public:
  /// It varies only keys that `layouts` do: the others were given.
  PartialRecompute(const std::vector<Config>& layouts, const ModelSpec& model,
                   const RoughModel& rough, const Hardware& hardware);

  /// By the rough model, if `full` leaves `spare_bytes` free. Nothing if it does not recompute
  /// every layer, has no room, or needs no recompute.
  [[nodiscard]] std::optional<Config> guess(const Config& full, double spare_bytes) const;

  /// By the memory plan. `full` fits. Nothing if it needs no layer recomputed, or every one.
  [[nodiscard]] std::optional<PlannedLayout> just_enough(const PlannedLayout& full) const;

 private:
  [[nodiscard]] Config with_layers(Config full, int layers) const;

  const ModelSpec& model_;
  const RoughModel& rough_;
  const Hardware& hardware_;
  bool varies_recompute_ = false;
  bool has_zero_bubble_ = false;
};

}  // namespace parorch
