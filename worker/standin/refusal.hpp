// What the stand-in does with a call that it cannot answer.
#pragma once

#include <string>

namespace parorch::standin {

/// Ends the run as `invalid`. An error code would be caught, or shown as a fault of the network.
/// `what` follows "the program", and has no quotes or backslashes.
[[noreturn]] void refuse(const std::string& what);

}  // namespace parorch::standin
