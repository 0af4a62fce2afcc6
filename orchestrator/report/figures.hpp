// The figures of training records.
#pragma once

#include <span>

#include "orchestrator/report/ranking.hpp"

namespace parorch::report {

struct Figure {
  std::string name;  ///< For its file: "throughput".
  std::string svg;
};

/// As many of a ranking group's blocks as one figure has room for.
struct View {
  const RankingGroup* group = nullptr;
  std::span<const Block> blocks;

  /// The model, and its work unless all blocks did the same.
  [[nodiscard]] std::string name_of(const Block& block) const;
};

std::vector<View> views_of(const std::vector<RankingGroup>& groups);

/// Those for which the view has data.
std::vector<Figure> figures_of(const View& view);

}  // namespace parorch::report
