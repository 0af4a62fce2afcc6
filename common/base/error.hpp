// The error that a user can mend by changing what they typed or pointed at.
#pragma once

#include <stdexcept>

namespace parorch {

/// Bad usage or input: exit code 2. The message gives the cause, the place and the remedy.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace parorch
