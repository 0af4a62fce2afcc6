// Lists of logical CPUs, by the numbers that Linux gives them, as taskset writes them: "0-3,8".
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace parorch {

/// In a bound rank's environment: its CPUs for launching device work, and for the host's optimizer.
inline constexpr const char* kLaunchCpusVariable = "PARORCH_LAUNCH_CORES";
inline constexpr const char* kOptimizerCpusVariable = "PARORCH_OPTIMIZER_CORES";

/// In the order written. Nothing if the text is no such list, or names a CPU twice.
std::optional<std::vector<int>> parse_cpus(std::string_view text);

/// Keeps their order.
std::string format_cpus(const std::vector<int>& cpus);

/// The list in an environment variable; empty if there is none.
std::vector<int> cpus_named_by(const char* variable);

/// Keeps the calling thread, and those that it starts, on these CPUs. An empty list, or one that
/// the system refuses, changes nothing.
void pin_thread(const std::vector<int>& cpus);

}  // namespace parorch
