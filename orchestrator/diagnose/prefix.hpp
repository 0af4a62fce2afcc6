// Takes off what launchers, schedulers and log collectors put before a rank's line.
#pragma once

#include <bitset>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "orchestrator/diagnose/job_log.hpp"

namespace parorch::diagnose {

struct Prefix {
  std::string_view host;
  int task = kUnknown;
  int rank = kUnknown;
  int mpi_rank = kUnknown;
  int local_rank = kUnknown;
  int pid = kUnknown;
  int device = kUnknown;
  bool host_is_node = false;     ///< Every line of that host has it, as under pdsh.
  std::optional<double> time_s;  ///< Since the start of its year, roughly.
};

class PrefixReader {
 public:
  /// Shortens `line` to the rank's own text. PyTorch's "[rank3]: " is read and stays.
  Prefix read(std::string_view& line);

 private:
  bool take_host(std::string_view& line, Prefix& prefix);
  bool take_task(std::string_view& line, Prefix& prefix);

  /// "name: " starts many lines, so it is a host or a task only once a line has shown that.
  std::set<std::string, std::less<>> hosts_;
  std::bitset<kMostRanks> tasks_;
};

}  // namespace parorch::diagnose
