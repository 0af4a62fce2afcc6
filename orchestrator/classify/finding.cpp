#include "orchestrator/classify/finding.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "common/base/parse_number.hpp"

namespace parorch {
namespace {

/// What follows the first of `leads` that the line has; empty if it has none.
std::string_view text_after(std::string_view line, std::initializer_list<std::string_view> leads) {
  for (const std::string_view lead : leads) {
    if (const std::size_t at = line.find(lead); at != std::string_view::npos)
      return line.substr(at + lead.size());
  }
  return {};
}

std::optional<std::int64_t> number_after(std::string_view line, std::string_view lead) {
  std::string_view rest = text_after(line, {lead});
  return take_number<std::int64_t>(rest);
}

/// "Rank 0 is running collective: ..., but Rank 2 is running ...", DDP's "while rank 2 has
/// inconsistent", and "Ranks 2 failed to pass monitoredBarrier".
std::optional<int> rank_named_in(std::string_view line) {
  for (const auto& [lead, ending] : {std::pair("but rank ", " is running"),
                                     {"while rank ", " has inconsistent"},
                                     {"rank0 and rank", ":"},
                                     {"]: ranks ", " failed to pass"},
                                     {"]: rank ", " failed to pass"}}) {
    std::string_view rest = text_after(line, {lead});
    if (const auto rank = take_number<int>(rest); rank >= 0 && rest.starts_with(ending))
      return rank;
  }
  return std::nullopt;
}

std::optional<TimedOutCollective> collective_in(std::string_view line) {
  const auto sequence = number_after(line, "(seqnum=");
  std::string call(text_after(line, {", optype="}));
  call.erase(std::min(call.size(), call.find_first_of(",)")));
  // The two ends of a message differ, and so may the sizes of an all-to-all.
  if (!sequence || call.empty() || call == "send" || call == "recv" || call == "coalesced")
    return std::nullopt;
  const auto elements =
      call.starts_with("alltoall") ? std::nullopt : number_after(line, "numelin=");
  std::ranges::transform(call, call.begin(), [](unsigned char c) { return std::toupper(c); });
  if (elements) call += fmt::format(" of {} elements", *elements);
  return TimedOutCollective{*sequence, call};
}

bool asks_for_more_than_a_gpu(std::string_view line) {
  constexpr std::int64_t kGpuGibibytes = 300;
  std::string_view rest = text_after(line, {"to allocate "});
  if (rest.starts_with("more than 1eb")) return true;
  const std::int64_t amount = take_number<std::int64_t>(rest).value_or(0);
  rest.remove_prefix(std::min(rest.size(), rest.find_first_not_of("0123456789. ")));
  return rest.starts_with("tib") || rest.starts_with("pib") || rest.starts_with("eib") ||
         (rest.starts_with("gib") && amount > kGpuGibibytes) ||
         (rest.starts_with("bytes") && amount > kGpuGibibytes << 30U);
}

}  // namespace

std::string LineOrigin::cite(const std::string& text) const {
  return number == 0 ? text : fmt::format("{}:{}: {}", file, number, text);
}

std::string short_host_name(std::string_view host) {
  const bool address = host.find_first_not_of("0123456789.") == std::string_view::npos;
  return std::string(address ? host : host.substr(0, host.find('.')));
}

LineDetails read_details(std::string_view lower_case_line) {
  const std::string_view line = lower_case_line;
  LineDetails details{.named_rank = rank_named_in(line),
                      .collective = collective_in(line),
                      .huge_allocation = asks_for_more_than_a_gpu(line)};
  const std::string_view peer = text_after(line, {"from peer ", "connect to ", "node failure on "});
  const auto in_name = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view(".-_:").find(c) != std::string_view::npos;
  };
  details.peer = short_host_name({peer.begin(), std::ranges::find_if_not(peer, in_name)});
  const auto enqueued = number_after(line, "last enqueued nccl work: ");
  const auto completed = number_after(line, "last completed nccl work: ");
  if (enqueued && completed) details.in_collective = *enqueued > *completed;
  return details;
}

}  // namespace parorch
