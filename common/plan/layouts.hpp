// The ways of laying one piece of work over its ranks.
#pragma once

#include <array>

#include "common/analysis/hardware.hpp"
#include "common/config/config.hpp"
#include "common/model/spec.hpp"

namespace parorch {

/// The keys in which one plan's layouts differ.
inline constexpr std::array kPlannedKeys = {"strategy",
                                            "tp",
                                            "cp",
                                            "pp",
                                            "ep",
                                            "shard_ranks",
                                            "micro_batch",
                                            "recompute",
                                            "recompute_layers",
                                            "sequence_parallel",
                                            "virtual_stages",
                                            "pipeline_schedule",
                                            "offload"};

/// Every layout that its stack can run, with the ranks and the global batch of `base`, and with its
/// value for each key in the object `fixed`. Layouts that are the same program come once. Of `cp`
/// and `shard_ranks` it has only the values that could pay, and that of `base`.
std::vector<Config> legal_layouts(const Config& base, const ModelSpec& model, const Json& fixed);

/// Gives them all gradients of one type, so that none wins by summing less exactly. Unless their
/// microbatches are already settled, it is the type that any layout of the job could use, so that
/// holding a key does not change it.
void sum_gradients_alike(std::vector<Config>& layouts, const Json& fixed);

/// In how many of the planned keys two layouts differ.
int keys_apart(const Config& from, const Config& to);

/// The keys to add to a command that gave `from`. Defaults follow other keys, so a new split of the
/// ranks states them again where they would move.
Json changed_keys(const Config& from, const Config& to);

/// The keys that make a layout, but for those that go without saying.
Json layout_keys(const Config& config);

/// "--strategy zero3 --sequence-parallel", quoted for a shell.
std::string flags_of(const Json& keys);

}  // namespace parorch
