#include "orchestrator/binding/topology.hpp"

#include <hwloc.h>

#include <cstring>

#include "orchestrator/host/cores.hpp"
#include "orchestrator/process/descriptor.hpp"

namespace parorch {
namespace {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Bitmap bitmap_of(const std::vector<int>& bits) {
  Bitmap bitmap(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  for (const int bit : bits) hwloc_bitmap_set(bitmap.get(), bit);
  return bitmap;
}

/// -1 for an object that spans several.
int socket_of(hwloc_topology_t topology, hwloc_obj_t object) {
  if (hwloc_bitmap_iszero(object->cpuset) != 0) return -1;
  for (hwloc_obj_t socket = nullptr;
       (socket = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_PACKAGE, socket)) != nullptr;) {
    if (hwloc_bitmap_isincluded(object->cpuset, socket->cpuset) != 0)
      return static_cast<int>(socket->logical_index);
  }
  return -1;
}

std::vector<PhysicalCore> usable_physical_cores(hwloc_topology_t topology) {
  const Bitmap usable = bitmap_of({});
  checked(hwloc_get_cpubind(topology, usable.get(), HWLOC_CPUBIND_THREAD), "cannot read the CPUs");
  hwloc_bitmap_and(usable.get(), usable.get(), hwloc_topology_get_allowed_cpuset(topology));
  std::vector<PhysicalCore> cores;
  hwloc_obj_t last = nullptr;
  for (hwloc_obj_t cpu = nullptr;
       (cpu = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_PU, cpu)) != nullptr;) {
    if (hwloc_bitmap_isset(usable.get(), cpu->os_index) == 0) continue;
    hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_CORE, cpu);
    if (core == nullptr || std::exchange(last, core) != core)
      cores.push_back({{}, socket_of(topology, cpu), hwloc_bitmap_first(cpu->nodeset)});
    cores.back().cpus.push_back(static_cast<int>(cpu->os_index));
  }
  if (cores.empty()) throw std::runtime_error("hwloc finds no CPU that may be used");
  return cores;
}

GpuPlace place_of(hwloc_topology_t topology, const std::string& bus) {
  hwloc_obj_t device = hwloc_get_pcidev_by_busidstring(topology, bus.c_str());
  if (device == nullptr) return {bus};
  hwloc_obj_t near = hwloc_get_non_io_ancestor_obj(topology, device);
  return {bus, socket_of(topology, near), hwloc_bitmap_first(near->nodeset)};
}

}  // namespace

Topology::Topology(const std::vector<std::string>& gpu_buses) {
  hwloc_topology_t topology = nullptr;
  checked(hwloc_topology_init(&topology), "cannot start hwloc");
  topology_.reset(topology, hwloc_topology_destroy);
  // A socket outside the cpuset must stay, or a GPU on it would seem to be near this one.
  hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  // PCI alone: looking for the system's devices would have hwloc's plugins load GPU drivers.
  if (!gpu_buses.empty())
    hwloc_topology_set_type_filter(topology, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL);
  checked(hwloc_topology_load(topology), "hwloc cannot read the machine's topology");
  layout_.cores = usable_physical_cores(topology);
  for (const std::string& bus : gpu_buses) layout_.gpus.push_back(place_of(topology, bus));

  std::size_t cpus = 0;
  for (const PhysicalCore& core : layout_.cores) cpus += core.cpus.size();
  const std::size_t granted = usable_cores().size();
  if (hwloc_topology_is_thissystem(topology) != 0 && granted < cpus) layout_.quota_cpus = granted;
}

void Topology::enter(RankBinding& binding) const {
  hwloc_topology_t topology = topology_.get();
  if (hwloc_topology_is_thissystem(topology) == 0) {
    binding.notes.emplace_back(
        "HWLOC_SYNTHETIC or HWLOC_XMLFILE stands in for this machine, so the binding is only "
        "planned");
  }
  checked(hwloc_set_cpubind(topology, bitmap_of(binding.cpus).get(), HWLOC_CPUBIND_THREAD),
          "cannot bind a rank to its cores");
  // With cores on several nodes, a page goes where it is first touched. Without
  // HWLOC_MEMBIND_STRICT the node is only preferred, so a full one is no reason to fail.
  if (binding.numa_nodes.size() > 1 || hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE) < 2)
    return;
  if (hwloc_set_membind(topology, bitmap_of(binding.numa_nodes).get(), HWLOC_MEMBIND_BIND,
                        HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET) != 0) {
    binding.notes.push_back(std::string("the ranks' memory is not bound (") + std::strerror(errno) +
                            "), and goes where it is first touched");
  }
}

void Topology::leave() const {
  const Bitmap all = bitmap_of({});
  for (const PhysicalCore& core : layout_.cores)
    hwloc_bitmap_or(all.get(), all.get(), bitmap_of(core.cpus).get());
  hwloc_set_cpubind(topology_.get(), all.get(), HWLOC_CPUBIND_THREAD);
  hwloc_set_membind(topology_.get(), hwloc_topology_get_complete_nodeset(topology_.get()),
                    HWLOC_MEMBIND_DEFAULT, HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET);
}

}  // namespace parorch
