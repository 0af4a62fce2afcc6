// Which way a rank's data went, from NCCL's log.
#pragma once

#include <functional>
#include <istream>
#include <map>
#include <set>
#include <string>

namespace parorch::comm {

/// By the peer's index in the group under test: "NVLink", "PCIe", "shared memory", "InfiniBand",
/// "RoCE", "sockets" or "network plugin NAME".
using Transports = std::map<int, std::set<std::string>>;

/// `own` is the rank's index. The log says only that two GPUs are peers, so `over_nvlink` tells
/// how.
Transports read_transports(std::istream& log, int own, const std::function<bool(int)>& over_nvlink);

}  // namespace parorch::comm
