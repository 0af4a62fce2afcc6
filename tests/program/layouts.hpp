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

/// The 1.3B preset in bf16 at 4 samples of 512 tokens a rank.
Layout large_layout(Strategy strategy, int dp, int tp = 1, int pp = 1);

/// Any family, stage, degree and switch.
Layout random_layout(std::mt19937& random);

}  // namespace parorch::test
