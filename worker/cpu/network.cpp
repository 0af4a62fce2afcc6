#include "worker/cpu/network.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string_view>

namespace parorch::cpu {
namespace {

constexpr const char* kLoopback = "lo";

in_addr_t ipv4_of(const sockaddr* address) {
  sockaddr_in ipv4{};
  std::memcpy(&ipv4, address, sizeof ipv4);
  return ipv4.sin_addr.s_addr;
}

in_addr_t address_of_host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  const addrinfo wanted{.ai_family = AF_INET};
  addrinfo* found = nullptr;
  if (getaddrinfo(name.data(), nullptr, &wanted, &found) != 0) return INADDR_NONE;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  return ipv4_of(found->ai_addr);
}

}  // namespace

std::string choose_interface(int nodes) {
  if (const char* names = std::getenv("GLOO_SOCKET_IFNAME"); names != nullptr && *names != 0) {
    return {names, std::strcspn(names, ",")};
  }
  ifaddrs* all = nullptr;
  if (nodes == 1 || getifaddrs(&all) != 0) return kLoopback;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(all, freeifaddrs);
  // Many systems give their own name a loopback address, which other nodes cannot reach.
  const in_addr_t named = address_of_host_name();
  std::string chosen = kLoopback;
  for (const ifaddrs* one = all; one != nullptr; one = one->ifa_next) {
    if (one->ifa_addr == nullptr || one->ifa_addr->sa_family != AF_INET) continue;
    if ((one->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING) continue;
    if (ipv4_of(one->ifa_addr) == named) return one->ifa_name;
    if (chosen == kLoopback && !std::string_view(one->ifa_name).starts_with("docker")) {
      chosen = one->ifa_name;
    }
  }
  return chosen;
}

}  // namespace parorch::cpu
