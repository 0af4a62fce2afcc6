// What to tell someone whose config does not fit.
#pragma once

#include <functional>

#include "common/plan/predict.hpp"

namespace parorch {

/// A worker's `memory` figure.
Json bytes_by_kind(const std::array<std::int64_t, kMemoryKinds>& kind_bytes);

/// "optimizer 79.9 GB, weights 13.3 GB, ...", the largest first.
std::string split_by_kind(const std::array<std::int64_t, kMemoryKinds>& kind_bytes,
                          std::int64_t library_bytes);

/// The largest arena that fits on a rank of a layout with so many groups.
using Room = std::function<std::int64_t(const Config& layout, int groups)>;

struct Fit {
  Config config;
  std::int64_t arena_bytes = 0;
  std::int64_t host_bytes = 0;
};

/// A layout that fits on the fewest of 2, 4, 8, ... times the ranks, with the keys in `fixed` held.
/// Its `batch` is the same, unless `global_batch` is held. Its gradients have their default type,
/// or `as_planned` the one that all of a plan's have.
std::optional<Fit> fit_on_more_ranks(const Config& config, const ModelSpec& model,
                                     const Json& fixed, const Room& room, bool as_planned = false);

/// "fits as: --strategy zero3 (29.8 GB), --recompute full (41.0 GB)": flags to add, the fewest
/// first, that keep the ranks and the global batch. If there are none, it names offload
/// and more ranks.
std::string fitting_advice(const Config& config, const ModelSpec& model, const Room& room);

}  // namespace parorch
