// One check of one node, and its record. docs/acceptance.md has the fields.
#pragma once

#include <string>
#include <vector>

#include "orchestrator/record/store.hpp"
#include "orchestrator/run/task.hpp"

namespace parorch {

/// A command of parorch's with its arguments: {"comm", "--ranks", "4"}.
using NodeCheck = std::vector<std::string>;

/// The commands that can be one.
const std::vector<std::string>& check_commands();

/// The name of its folder under runs/. Checks that name files with equal contents are the same.
std::string check_name(const NodeCheck& check, const std::string& node);

/// With no status, and nothing that only the node can tell.
NodeRecord blank_node_record(const NodeCheck& check, const std::string& node);

/// Of all that a parorch wrote to standard error, the message that it ended with.
std::string last_error(const std::string& text);

/// Runs it here, in a process of its own so that any end of it leaves a record, and saves that.
/// Throws WriteError.
NodeRecord run_check(Session& session, const NodeCheck& check, const Store& store);

}  // namespace parorch
