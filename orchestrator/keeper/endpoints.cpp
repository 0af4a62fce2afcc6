#include "orchestrator/keeper/endpoints.hpp"

#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/un.h>
#include <termios.h>

#include <cstdlib>
#include <random>
#include <string>

namespace parorch {
namespace {

Descriptor open_socket(int family) {
  return Descriptor(checked(socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                            "cannot open a socket"));
}

template <class Address>
int bind_to(const Descriptor& socket, const Address& address) {
  return bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

sockaddr_un unix_address(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(static_cast<char*>(address.sun_path), sizeof address.sun_path - 1);
  return address;
}

/// Empty if the parent is unusable, or too long for a socket's address.
std::string make_private_folder(const std::string& parent) {
  constexpr std::size_t kLongestParent = 80;
  if (!parent.starts_with('/') || parent.size() > kLongestParent) return "";
  std::string pattern = parent + "/parorch-XXXXXX";
  return mkdtemp(pattern.data()) == nullptr ? "" : pattern;
}

}  // namespace

RankSocket::RankSocket() : listener_(open_socket(AF_UNIX)) {
  const char* preferred = std::getenv("TMPDIR");
  for (const char* parent : {preferred == nullptr ? "" : preferred, "/tmp", "/dev/shm"}) {
    folder_ = make_private_folder(parent);
    if (folder_.empty()) continue;
    if (bind_to(listener_, unix_address(path())) == 0 && listen(fd(), SOMAXCONN) == 0) return;
    rmdir(folder_.c_str());
  }
  throw std::runtime_error("cannot make a socket in $TMPDIR, /tmp or /dev/shm");
}

RankSocket::~RankSocket() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

Descriptor RankSocket::accept() const {
  return Descriptor(accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC));
}

DescriptorPair make_terminal() {
  constexpr int kFlags = O_RDWR | O_NOCTTY | O_CLOEXEC;
  constexpr const char* kProblem = "cannot open a pseudo-terminal";
  Descriptor parent(checked(posix_openpt(kFlags), kProblem));
  checked(unlockpt(parent.get()), kProblem);
  Descriptor child(checked(open(ptsname(parent.get()), kFlags), kProblem));
  termios mode{};
  tcgetattr(child.get(), &mode);
  cfmakeraw(&mode);
  tcsetattr(child.get(), TCSANOW, &mode);
  const winsize wide{.ws_row = 50, .ws_col = 500};  // So that no logger folds its lines.
  ioctl(child.get(), TIOCSWINSZ, &wide);
  return {std::move(parent), std::move(child)};
}

PortClaim::PortClaim() {
  // Below the ports that the kernel hands to outgoing connections, and clear of 29500 and the
  // other defaults of launchers. The port itself must stay unbound for rank 0, so the claim is a
  // name in the abstract socket namespace, which vanishes with this process.
  std::uniform_int_distribution<int> ports(15000, 26999);
  std::random_device random;
  for (int attempt = 0; attempt < 1000; ++attempt) {
    port_ = ports(random);
    claim_ = open_socket(AF_UNIX);
    const sockaddr_in address{.sin_family = AF_INET,
                              .sin_port = htons(static_cast<std::uint16_t>(port_))};
    if (bind_to(claim_, unix_address('\0' + ("parorch-port-" + std::to_string(port_)))) == 0 &&
        bind_to(open_socket(AF_INET), address) == 0) {
      return;
    }
  }
  throw std::runtime_error("cannot find a free TCP port between 15000 and 26999");
}

}  // namespace parorch
