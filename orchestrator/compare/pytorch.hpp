// The outputs of PyTorch's profiler as profiles.
#pragma once

#include "orchestrator/compare/profile.hpp"
#include "orchestrator/compare/table_text.hpp"
#include "orchestrator/compare/trace_file.hpp"

namespace parorch::compare {

/// Counts each kernel once, though a table lists it alone, under its operator and under labels.
Profile table_profile(const Table& table);

/// Counts each moment once. There is a rank for each device, or one for a trace of the CPU alone.
Profile trace_profile(Trace trace);

}  // namespace parorch::compare
