// Looks into JSON whose keys are open or that may be damaged: a config, a machine, what ranks
// report, and records of any kind as files hold them. record_json.hpp gives them types.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/json.hpp"
#include "common/protocol/status.hpp"

namespace parorch {

using Records = std::vector<Json>;

/// `path` is like "step_ms.median". Null if there is no such field.
const Json& field(const Json& record, std::string_view path);

/// Empty if the field is null.
std::string text_field(const Json& record, std::string_view path);

std::optional<double> number_field(const Json& record, std::string_view path);

bool has_status(const Json& record, Status status);

/// Whether it is from `parorch comm`, and so of no training step.
bool is_comm_record(const Json& record);

/// Whether it is from `parorch accept`, and so of a node.
bool is_node_record(const Json& record);

/// Equal for records from machines with equal hardware and software.
std::string machine_kind(const Json& record);
std::string machine_kind(const std::string& gpu, const Json& machine);

/// For a person: the GPU's name, or the processor's.

std::string machine_name(const std::string& gpu, const Json& machine);

/// Invalid UTF-8, which logs and paths may hold, is replaced.
std::string json_text(const Json& json, int indent = -1);

/// A JSON array with a record on each line.
std::string array_text(const Records& records);

}  // namespace parorch
