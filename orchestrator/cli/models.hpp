// A command's models: fetched from the Hub before a config is resolved, and named to the user
// after.
#pragma once

#include "common/hub/cache.hpp"
#include "orchestrator/run/task.hpp"
#include "orchestrator/sweep/sweep_file.hpp"

namespace parorch {

/// The snapshot's folder in the cache, after downloading what it lacks. Throws InputError.
std::filesystem::path fetch_files(Session& session, const std::string& id, HubFiles files);

/// Puts the config into the cache if the keys' model is a Hub id. Throws InputError, or only warns
/// if they have a command.
void fetch_config(Session& session, const Json& keys);

/// Likewise, once for each model of the sweep.
void fetch_configs(Session& session, const SweepFile& file, const Json& flags);

/// One line on what the model was understood to be, and its warnings.
void announce_model(Session& session, const Resolved& run);

/// Likewise, once for each model.
void announce_models(Session& session, const std::vector<RunTask>& tasks);

}  // namespace parorch
