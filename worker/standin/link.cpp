#include "worker/standin/link.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace parorch::standin {
namespace {

/// As common/protocol/messages.hpp has it, with the members of one message.
void tell(const std::string& members) {
  const char* path = std::getenv("PARORCH_SOCKET");
  if (path == nullptr) return;
  sockaddr_un address{.sun_family = AF_UNIX};
  std::string(path).copy(static_cast<char*>(address.sun_path), sizeof address.sun_path - 1);
  const std::string lines = "{\"type\": \"hello\", \"rank\": 0}\n{" + members + "}\n";
  const int link = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connect(link, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0)
    send(link, lines.data(), lines.size(), MSG_NOSIGNAL);
  close(link);
}

}  // namespace

void report_communicators(int count) {
  tell(R"("type": "report", "figures": {"projection": {"communicators": )" + std::to_string(count) +
       "}}");
}

void refuse(const std::string& what) {
  const std::string message = "the program " + what + ", which the stand-in for NCCL cannot answer";
  std::fprintf(stderr, "parorch: %s\n", message.c_str());
  tell(R"("type": "error", "status": "invalid", "shared": true, "message": ")" + message +
       R"(", "hint": "turn that feature off, or measure the program on real ranks")");
  _exit(1);
}

}  // namespace parorch::standin

// These need peers that act. They are declared without nccl.h, whose older versions lack some.
#define PARORCH_REFUSED(name) \
  extern "C" int name() { parorch::standin::refuse("calls " #name); }

// NOLINTBEGIN(readability-identifier-naming)
PARORCH_REFUSED(ncclCommInitAll)
PARORCH_REFUSED(ncclCommSplit)
PARORCH_REFUSED(ncclCommShrink)
PARORCH_REFUSED(ncclCommGrow)
PARORCH_REFUSED(ncclCommRevoke)
PARORCH_REFUSED(ncclCommWindowRegister)
PARORCH_REFUSED(ncclDevCommCreate)
PARORCH_REFUSED(ncclGroupSimulateEnd)
// NOLINTEND(readability-identifier-naming)
