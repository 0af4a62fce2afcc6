// Records as text for a terminal.
#pragma once

#include <string>

#include "orchestrator/record/fields.hpp"

namespace parorch {

/// Aligned columns, indented. Those whose letter in `alignment` is 'r' go right.
std::string format_columns(const std::vector<std::vector<std::string>>& rows,
                           std::string_view alignment);

/// For each config, "key=value" for the keys in which the configs differ, but for the model and the
/// layout, which are shown anyway.
std::vector<std::string> distinguishing_keys(const Records& configs);

/// The status, then the speed and memory or else the error.
std::string outcome_line(const Json& record);

/// The outcome of one config at length: with the hint and evidence of a failure.
std::string format_record(const Json& record);

/// A block for each model that names its fastest layout. Records that differ in kind of machine,
/// global batch, length or timing are never in one block.
std::string format_table(const Records& records);

}  // namespace parorch
