// The error that a user can mend by changing what they typed or pointed at.
#pragma once

#include <stdexcept>
#include <string>

namespace parorch {

/// Bad usage or input: exit code 2. The message gives the cause, the place and the remedy.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Ends a function whose switch has a case for every value, which the compiler checks.
[[noreturn]] inline void unreachable() { throw std::logic_error("an enum has no such value"); }

/// Runs `read`, and puts `place` before the message of an InputError.
template <class Read>
auto at_place(const std::string& place, const Read& read) {
  try {
    return read();
  } catch (const InputError& error) {
    throw InputError(place + " " + error.what());
  }
}

}  // namespace parorch
