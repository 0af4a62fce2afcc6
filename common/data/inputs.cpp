#include "common/data/inputs.hpp"

#include "common/data/checkpoint.hpp"
#include "common/train/step.hpp"

namespace parorch {

void check_weights(const ModelSpec& model) {
  for (const WeightSet set : {WeightSet::base, WeightSet::adapter}) {
    if (files_of(model, set).empty()) continue;
    // A rank on its own has a slice of every tensor.
    Checkpoint(model, set).check_whole(build_step({.seq = 1}, model, 0).slices);
  }
}

}  // namespace parorch
