#include "orchestrator/comm/nccl_tests.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "common/base/error.hpp"
#include "common/base/parse_number.hpp"
#include "common/base/terminal.hpp"
#include "common/base/words.hpp"
#include "orchestrator/classify/lines.hpp"
#include "orchestrator/comm/records.hpp"
#include "orchestrator/record/record_json.hpp"

namespace parorch::comm {
namespace {

using Cells = std::vector<std::string>;

Cells cells_of(std::string line) {
  for (std::size_t at = 0; (at = line.find("\u00a0", at)) != line.npos;) line.replace(at, 2, " ");
  std::ranges::replace_if(
      line, [](char c) { return c == '\t' || c == '|' || c == ';' || c == '"'; }, ' ');
  return split(line, ' ');
}

std::optional<double> number_in(std::string text) {
  std::ranges::replace(text, ',', '.');
  const std::optional<double> value = parse_number<double>(text);
  return value && std::abs(*value) < 1e15 ? value : std::nullopt;
}

/// By the program's name, as in "mpirun ./all_reduce_perf", or a file's, as in "allreduce.log".
std::string collective_named(const std::string& text) {
  std::string letters = lower_case(text);
  std::erase_if(letters, [](char letter) { return letter == '_' || letter == '-'; });
  for (const char* name : {"allreduce", "allgather", "reducescatter", "alltoallv", "alltoall",
                           "broadcast", "sendrecv", "hypercube", "reduce", "gather", "scatter"}) {
    if (letters.find(name) != letters.npos) return name;
  }
  return "";
}

/// Our name for their type, and its size.
std::optional<std::pair<std::string, int>> element_named(const std::string& type) {
  static const std::map<std::string, std::pair<std::string, int>> types = {
      {"float", {"float32", 4}},      {"double", {"float64", 8}},
      {"half", {"float16", 2}},       {"int", {"int32", 4}},
      {"bfloat16", {"bfloat16", 2}},  {"int32", {"int32", 4}},
      {"uint32", {"uint32", 4}},      {"int64", {"int64", 8}},
      {"uint64", {"uint64", 8}},      {"char", {"int8", 1}},
      {"int8", {"int8", 1}},          {"uint8", {"uint8", 1}},
      {"f8e4m3", {"float8", 1}},      {"fp8_e4m3", {"float8", 1}},
      {"f8e5m2", {"float8_e5m2", 1}}, {"fp8_e5m2", {"float8_e5m2", 1}}};
  const auto found = types.find(type);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

/// What a test prints before its rows.
struct Preamble {
  std::string collective;
  Cells headings;  ///< Those of the out-of-place run come first.
  int ranks = 0;
  int first_group = 0;  ///< Its size, where NCCL_TESTS_SPLIT has made several.
  std::set<std::string> hosts;
  Json devices = Json::array();
  std::string nccl_version;
};

class NcclTestsReader {
 public:
  NcclTestsReader(const std::filesystem::path& file, const Warn& warn) : file_(file), warn_(warn) {}

  void read(std::string_view text) {
    const Cells cells = cells_of(std::string(text));
    const auto at = [&](const char* word) { return std::ranges::find(cells, word); };
    const auto program = std::ranges::find_if(cells, [](const std::string& cell) {
      return cell.ends_with("_perf") || cell.ends_with("_perf_mpi");
    });
    if (at("NCCL") != cells.end() && at("version") != cells.end() &&
        at("version") + 1 != cells.end()) {
      const std::string& version = *(at("version") + 1);
      next_test().nccl_version = version.substr(0, version.find('+'));
    }
    if (const std::size_t log = log_start(text); log != text.npos) {
      // NCCL logs into the middle of a row, whose rest then has a line of its own.
      read_row(cells_of(std::string(text.substr(0, log))), true);
    } else if (program != cells.end()) {
      if (at("concluded:") == cells.end())
        next_test().collective = collective_named(program->substr(program->rfind('/') + 1));
    } else if (at("Rank") != cells.end() && at("Pid") != cells.end()) {
      read_device({at("Rank"), cells.end()});
    } else if (at("size") != cells.end() && at("busbw") != cells.end()) {
      next_test().headings.assign(at("size"), cells.end());
    } else {
      read_row(cells, false);
    }
  }

  Records finish() {
    drop_pending();
    if (unread_ > 0) {
      warn_(fmt::format("{}: {} of its rows cannot be read and are left out, the first: {}",
                        file_.string(), unread_, first_unread_));
    }
    return std::move(records_);
  }

 private:
  /// Of "node1:4100:4100 [0] NCCL INFO ...".
  static std::size_t log_start(std::string_view line) {
    const std::size_t library = std::min(line.find(" NCCL INFO"), line.find(" NCCL WARN"));
    const std::size_t device = library == line.npos ? library : line.find(" [");
    if (device == line.npos) return library == line.npos ? library : 0;
    // The host's name may follow a cell without a space, and has no "-1".
    const std::size_t word = line.substr(0, device).rfind(' ') + 1;
    return line.substr(word).starts_with("-1") ? word + 2 : word;
  }

  Preamble& next_test() {
    if (std::exchange(has_rows_, false)) {
      drop_pending();
      test_ = {};
    }
    return test_;
  }

  /// "Rank 0 Group 0 Pid 4100 on node1 device 0 [0000:17:00] NVIDIA A100".
  void read_device(const Cells& cells) {
    Preamble& test = next_test();
    ++test.ranks;
    if (cells.size() < 4 || cells[2] != "Group" || cells[3] == "0") ++test.first_group;
    const auto on = std::ranges::find(cells, "on");
    if (cells.end() - on < 6) return;
    test.hosts.insert(on[1]);
    if (test.devices.empty())
      test.devices.push_back({{"name", joined({on + 5, cells.end()}, " ")}});
  }

  /// A launcher may put a prefix before each line, so a row is found by its type.
  void read_row(const Cells& cells, bool broken) {
    const auto type = std::ranges::find_if(
        cells, [](const std::string& cell) { return element_named(cell).has_value(); });
    if (test_.headings.empty() || cells.empty()) return;
    if (type != cells.end() && type - cells.begin() >= 2 && number_in(type[-1])) {
      drop_pending();
      has_rows_ = true;
      pending_.assign(type - 2, cells.end());
    } else if (!pending_.empty() && broken_) {
      const bool prefixed = cells.front().ends_with(':');
      if (cells.size() > (prefixed ? 1U : 0U) && number_in(cells[prefixed ? 1 : 0]))
        pending_.insert(pending_.end(), cells.begin() + (prefixed ? 1 : 0), cells.end());
    } else if (cells.size() > 3 && number_in(cells[0]) && number_in(cells[1])) {
      drop_pending();
      pending_ = cells;
    }
    broken_ = broken || (broken_ && type == cells.end());
    if (!pending_.empty() && add_row()) pending_.clear();
  }

  void drop_pending() {
    if (!pending_.empty() && unread_++ == 0) first_unread_ = quotable(joined(pending_, " "), 60);
    pending_.clear();
  }

  /// Older releases do not name their test.
  std::string guess_collective(const std::string& op, bool rooted, bool split, double bus_factor) {
    if (std::string named = collective_named(file_.filename()); !named.empty()) return named;
    const bool reduces = !op.empty() && op != "none";
    const double ranks = test_.first_group;
    const bool as_allreduce = ranks == 0 || std::abs(bus_factor - 2 * (ranks - 1) / ranks) < 0.1;
    std::string guess = !reduces       ? (rooted && !split ? "broadcast" : "unknown")
                        : split        ? "reducescatter"
                        : rooted       ? "reduce"
                        : as_allreduce ? "allreduce"
                                       : "sendrecv";
    warn_(
        fmt::format("{} does not name its test, which by its columns is taken for {}; put the "
                    "name, such as all_gather, in the file's",
                    file_.string(), guess));
    return guess;
  }

  bool add_row() {
    const Cells& headings = test_.headings;
    Cells row = pending_;
    // Some releases leave the reduction blank where there is none.
    if (headings.size() > 3 && headings[3] == "redop" && row.size() > 3 && number_in(row[3]))
      row.insert(row.begin() + 3, "none");
    const auto cell = [&](const char* heading) {
      const auto column =
          static_cast<std::size_t>(std::ranges::find(headings, heading) - headings.begin());
      return column < std::min(headings.size(), row.size()) ? row[column] : "";
    };
    const auto size = number_in(cell("size"));
    const auto count = number_in(cell("count"));
    const auto us = number_in(cell("time") + cell("cputime"));
    const auto algbw = number_in(cell("algbw"));
    const auto busbw = number_in(cell("busbw"));
    const auto element = element_named(cell("type"));
    // A number that ends a broken row may be cut short.
    const auto after_busbw = std::ranges::find(headings, "busbw") - headings.begin() + 1;
    if (!size || !count || !us || !algbw || !busbw || !element || std::ssize(row) <= after_busbw)
      return false;
    if (*size <= 0 || *count <= 0) return true;  // Too small to be split among the ranks.

    const double parts = std::max(1.0, *size / *count / element->second);
    if (test_.collective.empty()) {
      test_.collective =
          guess_collective(cell("redop"), number_in(cell("root")) >= 0, parts > 1,
                           *algbw > 1 ? *busbw / *algbw : 2 - 2.0 / std::max(test_.first_group, 1));
    }
    CollectiveRecord record = row_record(std::llround(*size), std::llround(parts), cell("redop"));
    record.dtype = element->first;
    record.id = collective_id(record);
    record.latency_us = recorded::Latency{.median = *us};
    record.algbw_gb_per_s = *algbw;
    record.busbw_gb_per_s = *busbw;
    add_checks(record, row);
    records_.push_back(record_json(record));
    return true;
  }

  [[nodiscard]] CollectiveRecord row_record(std::int64_t size, std::int64_t parts,
                                            const std::string& op) const {
    const std::string& name = test_.collective;
    const std::int64_t group = test_.first_group > 0 ? test_.first_group : parts;
    const bool known = test_.first_group > 0 || parts > 1;
    // Their size is that of the larger buffer, and ours for these is one rank's part.
    const bool by_part =
        name == "allgather" || name == "gather" || name == "scatter" || name == "alltoall";
    const bool reduces = name == "allreduce" || name == "reducescatter" || name == "reduce";
    CollectiveRecord record{
        .task = std::string("nccl-tests"),
        .collective = name,
        .op = reduces && !op.empty() ? op : Text(),
        .bytes = by_part ? size / group : size,
        .total_bytes = size,
        .group = std::string(test_.first_group < test_.ranks ? "split" : "flatview"),
        .group_size = known ? group : Count(),
        .ranks = known ? std::max<std::int64_t>(test_.ranks, group) : Count(),
        .nodes = test_.hosts.empty() ? Count() : std::ssize(test_.hosts),
        .pretend_nodes = false,
        .backend = std::string("cuda"),
        .mxm = false,
        .schema = 1,
        .status = Status::ok,
        .timing = std::string("measured"),
        .machine = {{"hosts", test_.hosts}, {"devices", test_.devices}},
        .logs = file_.string()};
    for (int rank = 0; test_.first_group == test_.ranks && rank < test_.ranks; ++rank)
      record.members.edit().emplace_back(std::int64_t{rank});
    if (!test_.nccl_version.empty()) record.machine["versions"]["nccl"] = test_.nccl_version;
    return record;
  }

  void add_checks(CollectiveRecord& record, const Cells& row) const {
    for (std::size_t i = 0; i < std::min(row.size(), test_.headings.size()); ++i) {
      const auto wrong = test_.headings[i] == "#wrong" ? number_in(row[i]) : std::nullopt;
      if (!wrong) continue;
      record.verified = *wrong == 0;
      if (*wrong == 0) continue;
      record.status = Status::nccl_crash;
      record.error = fmt::format("wrong result in {:.0f} elements", *wrong);
      return;
    }
  }

  const std::filesystem::path& file_;
  const Warn& warn_;
  Preamble test_;
  bool has_rows_ = false;
  Cells pending_;        ///< A row that is not whole yet.
  bool broken_ = false;  ///< By a line of NCCL's log.
  int unread_ = 0;
  std::string first_unread_;
  Records records_;
};

}  // namespace

bool is_nccl_tests_output(std::string_view text) {
  // Our own records have "busbw_gb_per_s".
  for (std::size_t at = text.find("algbw"); at != text.npos; at = text.find("algbw", at + 1)) {
    constexpr std::size_t kNear = 32;
    const Cells cells = cells_of(std::string(text.substr(at, kNear)));
    if (cells.size() > 1 && cells[0] == "algbw" && cells[1] == "busbw") {
      const std::size_t first = text.find_first_not_of(" \t\r\n");
      return text[first] != '{' && !text.substr(first).starts_with("[\n{") &&
             !text.substr(first).starts_with("[{");
    }
  }
  return false;
}

Records nccl_tests_records(std::string_view text, const std::filesystem::path& file,
                           const Warn& warn) {
  NcclTestsReader reader(file, warn);
  const LineSplitter::Sink sink = [&](std::string_view line) { reader.read(line); };
  LineSplitter splitter;
  splitter.feed(text, sink);
  splitter.flush(sink);
  return reader.finish();
}

}  // namespace parorch::comm
