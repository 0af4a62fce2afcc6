// A rank's end of the socket to the orchestrator, and the group's store behind it.
#pragma once

#include <mutex>
#include <string>

#include "common/protocol/messages.hpp"

namespace parorch {

class Link {
 public:
  Link(const std::string& socket_path, int rank);
  ~Link();
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;

  /// From any thread. Ends the process if the orchestrator has gone, since nobody wants its work.
  void send(const protocol::Message& message);

  /// Waits until some rank has put the key. From one thread only.
  Json get(const std::string& key);

  /// Sends the error, prints it to the log and ends the process. No destructor runs: libraries that
  /// have lost a peer can hang in theirs.
  [[noreturn]] void fail(const protocol::Error& error);

 private:
  int socket_;
  std::mutex sending_;
  std::string received_;
};

}  // namespace parorch
