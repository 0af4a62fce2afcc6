// All ranks' timelines of one step, in the Chrome trace format that Perfetto opens.
#pragma once

#include "common/config/resolve.hpp"
#include "orchestrator/group/group.hpp"
#include "orchestrator/record/training_record.hpp"

namespace parorch {

/// From the ranks' protocol::kTimelineKey figures. A process is a rank and a thread a stream. The
/// ranks' clocks are lined up at the step's end, where they all meet. Throws std::runtime_error if
/// a rank's timeline is missing.
Json chrome_trace(const Resolved& run, const std::vector<RankReport>& ranks,
                  const TrainingRecord& record);

/// By how the file starts.
bool is_own_trace(const std::filesystem::path& file);

}  // namespace parorch
