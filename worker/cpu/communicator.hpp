// A program's communication over Gloo. Its failures are CommunicationError.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "worker/backend/backend.hpp"
#include "worker/cpu/kernels.hpp"

namespace gloo {
class Context;
}

namespace parorch::cpu {

class Communicator {
 public:
  /// Opens the program's groups and sends something over each.
  void connect(const Program& program, Rendezvous& rendezvous, int nodes);

  /// Blocks until this rank's part is done. Each stream may have one call in progress. `turn` is a
  /// collective's place among those of its group, which keeps those of two streams apart.
  void run(const Instruction& instruction, std::uint32_t turn, const Address& address);

  /// Closes every connection and then uses one, so it throws.
  void break_connections();

 private:
  std::array<std::shared_ptr<gloo::Context>, kGroups> groups_;
  std::array<std::vector<float>, kStreams> inboxes_;  ///< For the values that a reduction adds up.
};

std::string gloo_version();

}  // namespace parorch::cpu
