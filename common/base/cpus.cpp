#include "common/base/cpus.hpp"

#include <sched.h>

#include <bitset>
#include <cstdlib>

#include "common/base/parse_number.hpp"

namespace parorch {
namespace {

constexpr int kMostCpus = 8192;  // Linux's own limit.

bool take_cpu(std::string_view& text, int& cpu) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  cpu = take_number<int>(text).value_or(-1);
  return cpu >= 0 && cpu < kMostCpus;
}

bool take_mark(std::string_view& text, char mark) {
  if (!text.starts_with(mark)) return false;
  text.remove_prefix(1);
  return true;
}

}  // namespace

std::optional<std::vector<int>> parse_cpus(std::string_view text) {
  std::vector<int> cpus;
  std::bitset<kMostCpus> seen;
  for (bool more = true; more; more = take_mark(text, ',')) {
    int first = 0;
    if (!take_cpu(text, first)) return std::nullopt;
    int last = first;
    if (take_mark(text, '-') && (!take_cpu(text, last) || last < first)) return std::nullopt;
    for (int cpu = first; cpu <= last; ++cpu) {
      if (seen[cpu]) return std::nullopt;
      seen.set(cpu);
      cpus.push_back(cpu);
    }
  }
  if (!text.empty()) return std::nullopt;
  return cpus;
}

std::string format_cpus(const std::vector<int>& cpus) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < cpus.size(); first = ++last) {
    while (last + 1 < cpus.size() && cpus[last + 1] == cpus[last] + 1) ++last;
    if (first > 0) text += ',';
    text += std::to_string(cpus[first]);
    if (last > first) text.append("-").append(std::to_string(cpus[last]));
  }
  return text;
}

std::vector<int> cpus_named_by(const char* variable) {
  const char* text = std::getenv(variable);
  return parse_cpus(text == nullptr ? "" : text).value_or(std::vector<int>());
}

void pin_thread(const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  std::vector<cpu_set_t> mask(kMostCpus / CPU_SETSIZE);
  const std::size_t bytes = mask.size() * sizeof(cpu_set_t);
  for (const int cpu : cpus) CPU_SET_S(cpu, bytes, mask.data());
  sched_setaffinity(0, bytes, mask.data());
}

}  // namespace parorch
