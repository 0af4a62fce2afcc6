// The nodes that --each-node names.
#pragma once

#include <map>

#include "orchestrator/slurm/script.hpp"

namespace parorch {

/// Those of a list such as "n[1-4]", or "all" of the partition in `options`, each with why it
/// cannot take a job; empty if it can. Throws InputError.
std::map<std::string, std::string> chosen_nodes(const std::string& list,
                                                const std::vector<SbatchOption>& options);

}  // namespace parorch
