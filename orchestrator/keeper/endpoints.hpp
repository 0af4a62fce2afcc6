// The addresses and terminals that a group needs on a node. None can clash with another group's.
#pragma once

#include <filesystem>

#include "orchestrator/process/descriptor.hpp"

namespace parorch {

/// A listening Unix socket in a fresh folder that only this user can enter, removed with it.
class RankSocket {
 public:
  RankSocket();
  ~RankSocket();
  RankSocket(const RankSocket&) = delete;
  RankSocket& operator=(const RankSocket&) = delete;

  [[nodiscard]] std::filesystem::path path() const { return folder_ / "socket"; }
  [[nodiscard]] int fd() const { return listener_.get(); }
  /// Empty if nobody waits.
  [[nodiscard]] Descriptor accept() const;

 private:
  std::filesystem::path folder_;
  Descriptor listener_;
};

/// A free TCP port for MASTER_PORT, which no other keeper takes while this lives.
class PortClaim {
 public:
  PortClaim();
  [[nodiscard]] int port() const { return port_; }

 private:
  int port_ = 0;
  Descriptor claim_;
};

/// A pseudo-terminal that passes bytes unchanged. Programs write each line to it at once, where
/// they would keep thousands of bytes back from a pipe.
DescriptorPair make_terminal();

}  // namespace parorch
