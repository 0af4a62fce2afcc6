#include "orchestrator/comm/transport.hpp"

#include <cstdio>

#include "common/collective/benchmark.hpp"

namespace parorch::comm {

Transports read_transports(std::istream& log, int own,
                           const std::function<bool(int)>& over_nvlink) {
  constexpr auto kAbsent = std::string::npos;
  Transports transports;
  std::string verbs = "InfiniBand";
  for (std::string line; std::getline(log, line);) {
    if (line.find(kGroupMark) != kAbsent) transports.clear();
    // "NET/IB : Using [0]mlx5_0:1/RoCE [RO]; OOB eth0:10.0.0.1<0>"
    if (line.find("NET/IB : Using") != kAbsent && line.find("/RoCE") != kAbsent)
      verbs = line.find("/IB", line.find("Using")) == kAbsent ? "RoCE" : "InfiniBand and RoCE";
    // "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM", "... 1[1] -> 2[0] [send] via NET/IB/0/GDRDMA"
    const std::size_t colon = line.find(" : ", line.find("Channel "));
    const std::size_t via = line.find(" via ", colon);
    int from = 0;
    int to = 0;
    if (via == kAbsent || std::sscanf(&line[colon], " : %d[%*[^]]] -> %d", &from, &to) != 2)
      continue;
    const int peer = from == own ? to : from;
    const std::string way = line.substr(via + std::string_view(" via ").size());
    if (way.starts_with("P2P")) {
      const bool between_hosts = way.find("MNNVL") != kAbsent;
      transports[peer].insert(between_hosts || over_nvlink(peer) ? "NVLink" : "PCIe");
    } else if (way.starts_with("SHM")) {
      transports[peer].insert("shared memory");
    } else if (way.starts_with("NET/")) {
      const std::string network = way.substr(4, way.find('/', 4) - 4);
      transports[peer].insert(network == "Socket" ? "sockets"
                              : network == "IB"   ? verbs
                                                  : "network plugin " + network);
    }
  }
  return transports;
}

}  // namespace parorch::comm
