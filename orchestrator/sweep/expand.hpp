// From a sweep file and the command line's keys to the tasks, each once, in the file's order.
#pragma once

#include <functional>

#include "orchestrator/run/task.hpp"
#include "orchestrator/sweep/sweep_file.hpp"

namespace parorch {

/// The place where a config of these keys is to run.
using SiteOf = std::function<Site(const Json& keys)>;

/// `flags` are normalized keys, which replace the file's. Throws InputError.
std::vector<RunTask> expand_sweep(SweepFile sweep, const Json& flags, const SiteOf& site_of);

/// The same layout for a few steps of the `tiny` model, on whatever back end is here. The model
/// grows where the layout needs more heads, layers or experts. Those of `flags` that bear on the
/// back end and the length of the run still hold.
RunTask dry_run_task(const Resolved& run, const Json& flags, const SiteOf& site_of);

/// Each distinct layout of the tasks as a dry run. Those that cannot exist stay as they are.
std::vector<RunTask> dry_run_tasks(const std::vector<RunTask>& tasks, const Json& flags,
                                   const SiteOf& site_of);

/// Every `count`-th task from the `index`-th on, given as "index/count". Throws InputError.
std::vector<RunTask> shard_of(std::vector<RunTask> tasks, const std::string& shard);

}  // namespace parorch
