// Judges a group: its status, the rank at fault, the proof and a remedy. docs/failures.md gives the
// rules in prose.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/protocol/status.hpp"

namespace parorch {

struct GroupEvidence;

/// The record's `failure`.
struct Failure {
  std::optional<int> rank;
  std::optional<std::string> host;
  std::optional<std::string> phase;
  std::optional<int> step;
  std::vector<std::string> evidence;
  std::string hint;
};

struct Verdict {
  Status status = Status::ok;
  std::string error;
  Failure failure;
};

Verdict judge(const GroupEvidence& group);

/// For a group that is ok since it had finished: a note, if a rank failed afterwards.
std::optional<std::string> failure_after_finishing(const GroupEvidence& group);

/// When to stop the ranks that still run; nothing while none has failed. Victims often exit before
/// their cause does, so the less is proved, the longer the others get to speak.
std::optional<double> settled_at_s(const GroupEvidence& group);

}  // namespace parorch
