// What `parorch verify` runs.
#pragma once

#include <string>
#include <vector>

#include "common/config/resolve.hpp"

namespace parorch {

struct Check {
  std::string name;  ///< For a person: "zero3 fp32 recompute=full".
  Resolved layout;
  Resolved alone;    ///< The same training on one rank, as plainly as it can be run.
  Resolved rounded;  ///< Likewise, but in the layout's dtype and not in fp32.
};

/// The layout that the normalized keys give or, if they give none, one of every kind that fits the
/// ranks and the model. On CUDA each is there in fp32 and in bf16, unless the keys choose. Throws
/// InputError.
std::vector<Check> checks_for(const Json& keys, const Site& site);

}  // namespace parorch
