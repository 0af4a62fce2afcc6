#include "worker/rank/link.hpp"

#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <system_error>

namespace parorch {
namespace {

[[noreturn]] void orphaned() {
  std::fputs("the link to parorch has closed\n", stderr);
  _exit(1);
}

}  // namespace

Link::Link(const std::string& socket_path, int rank)
    : socket_(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  socket_path.copy(address.sun_path, sizeof address.sun_path - 1);
  if (connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    const int error = errno;
    close(socket_);
    throw std::system_error(error, std::generic_category(), "cannot connect to " + socket_path);
  }
  send(protocol::Hello{rank});
}

Link::~Link() { close(socket_); }

void Link::send(const protocol::Message& message) {
  const std::string line = protocol::encode(message);
  const std::lock_guard lock(sending_);
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t sent = ::send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) orphaned();
    if (sent > 0) rest.remove_prefix(sent);
  }
}

Json Link::get(const std::string& key) {
  send(protocol::Get{key});
  while (received_.find('\n') == std::string::npos) {
    std::array<char, 1U << 14U> buffer{};
    const ssize_t count = read(socket_, buffer.data(), buffer.size());
    if (count == 0 || (count < 0 && errno != EINTR)) orphaned();
    if (count > 0) received_.append(buffer.data(), count);
  }
  const std::size_t length = received_.find('\n');
  const auto message = protocol::decode(std::string_view(received_).substr(0, length));
  received_.erase(0, length + 1);
  const auto* answer = message ? std::get_if<protocol::Put>(&*message) : nullptr;
  if (answer == nullptr || answer->key != key) {
    throw std::runtime_error("the store's answer for " + key + " is unreadable");
  }
  return answer->value;
}

void Link::fail(const protocol::Error& error) {
  send(error);
  std::fputs(fmt::format("{}: {}\n", status_name(error.status), error.message).c_str(), stderr);
  _exit(1);
}

}  // namespace parorch
