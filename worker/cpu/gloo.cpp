#include "worker/cpu/gloo.hpp"

#include <gloo/common/error.h>
#include <gloo/common/logging.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>
#include <sched.h>

#include <algorithm>

namespace parorch::cpu {
namespace {

// Gloo must have a timeout, but stalls are for the orchestrator to judge: it sees every rank.
constexpr std::chrono::hours kTimeout{24};

class Store : public gloo::rendezvous::Store {
 public:
  Store(Rendezvous& rendezvous, std::string prefix)
      : rendezvous_(rendezvous), prefix_(std::move(prefix)) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    rendezvous_.put(prefix_ + key, {data.begin(), data.end()});
  }
  std::vector<char> get(const std::string& key) override {
    const std::string value = rendezvous_.get(prefix_ + key);
    return {value.begin(), value.end()};
  }
  using gloo::rendezvous::Store::wait;
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }

 private:
  Rendezvous& rendezvous_;
  std::string prefix_;
};

/// Newer versions of Gloo share the ownership of the store.
template <class Mesh>
void connect_mesh(Mesh& mesh, const std::shared_ptr<Store>& store, Device& device) {
  if constexpr (requires { mesh.connectFullMesh(store, device); }) {
    mesh.connectFullMesh(store, device);
  } else {
    mesh.connectFullMesh(*store, device);
  }
}

}  // namespace

Device open_device(const std::string& interface) {
  gloo::transport::tcp::attr attributes;
  attributes.iface = interface;
  return gloo::transport::tcp::CreateDevice(attributes);
}

void never_preempt_on_waking() {
  const sched_param priority{};
  if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &priority);
}

void guarded(const std::function<void()>& work) {
  const auto fail = [](const std::string& text) {
    const auto says = [&](const char* words) { return text.find(words) != std::string::npos; };
    throw CommunicationError("Gloo: " + text,
                             says("by peer") || says("Broken pipe") || says("Connection refused"));
  };
  try {
    work();
  } catch (const gloo::Exception& error) {
    fail(error.what());
  } catch (const gloo::EnforceNotMet& error) {
    fail(error.what());
  }
}

Context open_context(Device& device, const std::string& name, const std::vector<int>& members,
                     int rank, Rendezvous& rendezvous) {
  const auto place = std::ranges::find(members, rank) - members.begin();
  const auto mesh = std::make_shared<gloo::rendezvous::Context>(static_cast<int>(place),
                                                                static_cast<int>(members.size()));
  mesh->setTimeout(kTimeout);
  connect_mesh(*mesh, std::make_shared<Store>(rendezvous, "gloo/" + name + "/"), device);
  return mesh;
}

}  // namespace parorch::cpu
