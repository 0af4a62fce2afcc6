// Measures this machine by training small models of many shapes, and timing each instruction where
// it stands in a real step: with its real kernel, data and neighbours, at the clock that the power
// limit then allows. None has the width of a preset.
#pragma once

#include "common/analysis/hardware.hpp"
#include "orchestrator/run/task.hpp"

namespace parorch {

/// They say where to run.
inline constexpr std::array kProbeKeys = {"backend", "dtype", "ranks", "nodes", "threads", "env"};

/// Those of the normalized keys that are set. Throws InputError for one that a probe does not take.
Json probe_keys(const Json& given);

/// `keys` are from probe_keys. No
/// further shape is started after `seconds`. Throws InputError and Interrupted, and another error
/// if a run fails.
Hardware probe_hardware(Session& session, Json keys, const std::filesystem::path& log_dir,
                        double seconds);

}  // namespace parorch
