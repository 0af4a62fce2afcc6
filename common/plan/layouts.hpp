// The ways of laying one piece of work over its ranks.
#pragma once

#include "common/analysis/hardware.hpp"
#include "common/config/config.hpp"
#include "common/model/spec.hpp"

namespace parorch {

/// Every legal layout with the ranks and the global batch of `base`, and with its value for each
/// key in the object `fixed`. Layouts that are the same program come once.
std::vector<Config> legal_layouts(const Config& base, const ModelSpec& model, const Json& fixed);

/// The keys that make a layout, but for those that go without saying.
Json layout_keys(const Config& config);

/// "--strategy zero3 --sequence-parallel", quoted for a shell.
std::string flags_of(const Json& keys);

}  // namespace parorch
