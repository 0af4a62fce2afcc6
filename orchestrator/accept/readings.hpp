// From what a command printed with --json to a node's record: its readings, all of which are
// speeds, its alarms, and the first failure.
#pragma once

#include <string>

#include "orchestrator/record/fields.hpp"
#include "orchestrator/record/node_record.hpp"

namespace parorch {

/// Only the first counts.
void fail_node(NodeRecord& node, const Field<Status>& status, const std::string& error);

/// `gpu` is null for a node without GPUs.
void read_computation(NodeRecord& node, const Json& profile, const Json& gpu);
void read_fabric(NodeRecord& node, const Json& profile);
void read_verification(NodeRecord& node, const Json& verification);
void read_collectives(NodeRecord& node, const Json& printed);
void read_training(NodeRecord& node, const Json& printed);

}  // namespace parorch
