// The ways of laying one piece of work over its ranks, and rough figures by which to put them in
// order before any program is built. No rough figure is ever shown.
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

/// The weights, their state and the saved activations of an average stage: a little under the
/// largest arena.
std::int64_t rough_arena_bytes(const Config& config, const ModelSpec& model);

double rough_step_ms(const Config& config, const ModelSpec& model, const Hardware& hardware);

/// Of one rank of each stage together, which is what predicting the layout costs.
std::int64_t rough_instructions(const Config& config, const ModelSpec& model);

}  // namespace parorch
