// Planned layouts as files for other commands and other programs.
#pragma once

#include <filesystem>
#include <span>

#include "common/plan/search.hpp"

namespace parorch {

/// A sweep file of the layouts. `keys` is what they have in common.
Json sweep_of(const std::string& name, const Json& keys, std::span<const PlannedLayout> layouts);

/// DeepSpeed's config for a layout that does not split the model. Recomputation is not in it, since
/// DeepSpeed leaves that to the model.
Json deepspeed_config(const Config& config);

/// Whether the file looks as if parorch had written it for the same purpose as `exported`.
bool is_earlier_export(const std::filesystem::path& file, const Json& exported);

}  // namespace parorch
