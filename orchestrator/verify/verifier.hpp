// Runs layouts beside one rank and says whether they train the same model.
#pragma once

#include <filesystem>
#include <map>

#include "orchestrator/run/runner.hpp"
#include "orchestrator/verify/comparison.hpp"
#include "orchestrator/verify/layouts.hpp"

namespace parorch {

/// The task that makes a config's ranks report digests of their tensors.
RunTask inspected_task(const Resolved& run);

class Verifier {
 public:
  /// Each group's logs go to a folder under `folder`.
  Verifier(Session& session, std::filesystem::path folder)
      : session_(session), folder_(std::move(folder)) {}

  /// An entry of `layouts` in docs/verify.md. Throws Interrupted.
  Json verify(const Check& check);

 private:
  struct Run {
    GroupOutcome outcome;
    std::string logs;
  };

  Run run(const Resolved& config);
  const Run& run_once(const Resolved& config);
  Comparison compare(const Check& check, const GroupOutcome& group);

  Session& session_;
  std::filesystem::path folder_;
  std::map<std::string, Run> alone_;  ///< By id: most layouts share one.
};

}  // namespace parorch
