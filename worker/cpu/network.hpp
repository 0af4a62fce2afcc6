// Which network interface Gloo listens on.
#pragma once

#include <string>

namespace parorch::cpu {

/// GLOO_SOCKET_IFNAME if set. Else loopback on one node, so that no other machine can connect.
/// Else the interface that has this host's name, or failing that the first one that is up.
std::string choose_interface(int nodes);

}  // namespace parorch::cpu
