#include "worker/standin/refusal.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace parorch::standin {

void refuse(const std::string& what) {
  const std::string message = "the program " + what + ", which the stand-in for NCCL cannot answer";
  std::fprintf(stderr, "parorch: %s\n", message.c_str());
  if (const char* path = std::getenv("PARORCH_SOCKET")) {
    sockaddr_un address{.sun_family = AF_UNIX};
    std::string(path).copy(static_cast<char*>(address.sun_path), sizeof address.sun_path - 1);
    const std::string lines =
        R"({"type": "hello", "rank": 0})"
        "\n"
        R"({"type": "error", "status": "invalid", "shared": true, "message": ")" +
        message +
        R"(", "hint": "turn that feature off, or measure the program on real ranks"})"
        "\n";
    const int link = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(link, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0)
      send(link, lines.data(), lines.size(), MSG_NOSIGNAL);
  }
  _exit(1);
}

}  // namespace parorch::standin

// These need peers that act. They are declared without nccl.h, whose older versions lack some.
#define PARORCH_REFUSED(name) \
  extern "C" int name() { parorch::standin::refuse("calls " #name); }

PARORCH_REFUSED(ncclCommInitAll)
PARORCH_REFUSED(ncclCommSplit)
PARORCH_REFUSED(ncclCommShrink)
PARORCH_REFUSED(ncclCommGrow)
PARORCH_REFUSED(ncclCommRevoke)
PARORCH_REFUSED(ncclCommWindowRegister)
PARORCH_REFUSED(ncclDevCommCreate)
PARORCH_REFUSED(ncclGroupSimulateEnd)
