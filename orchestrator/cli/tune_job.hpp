// From what was typed after `parorch tune` to the layouts that it chooses among.
#pragma once

#include "orchestrator/cli/planning.hpp"
#include "orchestrator/sweep/expand.hpp"

namespace parorch {

struct TuneJob {
  PlannedJob job;
  std::string name;                    ///< For its results folder; the same for the same job.
  std::vector<PlannedLayout> layouts;  ///< Without a command.
  std::vector<Json> keys;              ///< For each of them, all that runs it.

  /// Throws InputError.
  [[nodiscard]] RunTask task(std::size_t layout, const SiteOf& site_of) const;
  /// How many trials it makes unless it is told.
  [[nodiscard]] int usual_trials() const;
};

/// Unless --hardware says: this GPU's profile, or a rough one of a CPU, which the trials correct.
Hardware hardware_to_tune_on(Session& session, const Arguments& arguments);

/// Throws InputError.
TuneJob tune_job(Session& session, const Arguments& arguments, const Hardware& hardware,
                 const SiteOf& site_of);

}  // namespace parorch
