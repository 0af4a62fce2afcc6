// Models and layouts for the tests of step programs.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "common/train/step.hpp"

namespace parorch::test {

struct Layout {
  Config config;
  ModelSpec model;

  [[nodiscard]] std::vector<Program> programs() const;
  [[nodiscard]] std::string name() const;
};

/// The smallest GPT-2 that the degrees allow, with one sample a microbatch.
Layout small_layout(Strategy strategy, int dp, int tp, int pp, int microbatches,
                    int virtual_stages = 1);

/// On `cp` times the ranks, with sequences that are as much longer.
Layout with_context(Layout layout, int cp);

/// The 1.3B preset in bf16 at 4 samples of 512 tokens a rank.
Layout large_layout(Strategy strategy, int dp, int tp = 1, int pp = 1);

/// Up to 64 ranks, with cp, hybrid sharding, every kind of recompute and zero-bubble.
std::vector<Layout> large_job_layouts();

/// Any family, stage, degree and switch.
Layout random_layout(std::mt19937& random);

}  // namespace parorch::test
