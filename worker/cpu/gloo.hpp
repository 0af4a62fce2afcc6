// Connections over Gloo, and its failures as CommunicationError.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "worker/backend/backend.hpp"

namespace gloo {
class Context;
namespace transport {
class Device;
}
}  // namespace gloo

namespace parorch::cpu {

using Context = std::shared_ptr<gloo::Context>;
using Device = std::shared_ptr<gloo::transport::Device>;

// Slots start with a byte that names their use; Gloo's own collectives count from 1.
inline constexpr std::uint8_t kCollectiveSlots = 0x70;
inline constexpr std::uint8_t kMessageSlots = 0x71;

/// Runs `work`, and turns Gloo's two kinds of exception into ours. The rest needs this around it.
void guarded(const std::function<void()>& work);

Device open_device(const std::string& interface);

/// Connects `rank` with the other members. `name` is the group's alone.
Context open_context(Device& device, const std::string& name, const std::vector<int>& members,
                     int rank, Rendezvous& rendezvous);

/// Gloo's socket thread spins while another thread holds a connection's lock. Where ranks share
/// cores, a thread that wakes would preempt the holder, and the spin would last a time slice: small
/// collectives then take four times as long. Threads started from now on inherit this.
void never_preempt_on_waking();

}  // namespace parorch::cpu
