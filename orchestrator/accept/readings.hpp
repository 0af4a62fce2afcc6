// From what a command printed with --json to a node's record: its readings, all of which are
// speeds, its alarms, and the first failure.
#pragma once

#include <string>

#include "orchestrator/record/fields.hpp"

namespace parorch {

/// Only the first counts.
void fail_node(Json& node, const std::string& status, const std::string& error);

/// `gpu` is null for a node without GPUs.
void read_computation(Json& node, const Json& profile, const Json& gpu);
void read_fabric(Json& node, const Json& profile);
void read_verification(Json& node, const Json& verification);
void read_collectives(Json& node, const Json& records);
void read_training(Json& node, const Json& printed);

}  // namespace parorch
