// What the stand-in tells the orchestrator.
#pragma once

#include <string>

namespace parorch::standin {

/// It shows that the program uses the stand-in, also where no Python hook does.
void report_communicators(int count);

/// Ends the run as `invalid`. An error code would be caught, or shown as a fault of the network.
/// `what` follows "the program", and has no quotes or backslashes.
[[noreturn]] void refuse(const std::string& what);

}  // namespace parorch::standin
