#include "orchestrator/comm/dlcomm.hpp"

#include <fmt/format.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <set>

#include "common/base/spelling.hpp"
#include "common/base/text_file.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "orchestrator/yaml/yaml_file.hpp"

namespace parorch::comm {
namespace {

using Names = std::vector<std::string>;

constexpr int kMostRanks = 1 << 15;

/// A key of the file and its value. One that is absent or empty is false.
class Entry {
 public:
  Entry(std::string file, std::string key, int line, const YAML::Node& value)
      : file_(std::move(file)), key_(std::move(key)), line_(line), value_(value) {}
  Entry(const Entry&) = default;
  Entry& operator=(const Entry&) = delete;  // Assigning a node would change the document.

  explicit operator bool() const { return !value_.IsNull(); }
  [[nodiscard]] const std::string& key() const { return key_; }
  [[nodiscard]] bool is_section() const { return value_.IsMap(); }
  [[nodiscard]] std::string place() const { return fmt::format("{}:{}: {}", file_, line_, key_); }
  [[noreturn]] void refuse(const std::string& why) const { throw InputError(place() + " " + why); }

  [[nodiscard]] std::vector<Entry> members() const {
    if (*this && !is_section()) refuse("must hold keys");
    std::vector<Entry> all;
    std::set<std::string> seen;
    for (const auto& item : value_) {
      std::string key = item.first.Scalar();
      if (key == "<<") continue;
      key.erase(key.find_last_not_of(". ") + 1);  // DLcomm's first README has "framework.".
      all.emplace_back(file_, key, item.first.Mark().line + 1, item.second);
      if (!seen.insert(key).second) all.back().refuse("is given twice; keep one");
    }
    // YAML's merge key brings in other sections' keys, where this one lacks them.
    for (const auto& item : value_) {
      if (item.first.Scalar() != "<<") continue;
      for (const Entry& base :
           Entry(file_, "<<", item.first.Mark().line + 1, item.second).items()) {
        for (const Entry& member : base.members()) {
          if (seen.insert(member.key_).second) all.push_back(member);
        }
      }
    }
    return all;
  }

  /// By the first of the key's spellings that is there.
  [[nodiscard]] Entry get(const Names& spellings) const {
    for (const Entry& member : members()) {
      if (member && std::ranges::count(spellings, member.key_) > 0) return member;
    }
    return {file_, spellings.front(), line_, YAML::Node()};
  }

  [[nodiscard]] Entry need(const Names& spellings) const {
    Entry member = get(spellings);
    if (!member) refuse("needs " + spellings.front());
    return member;
  }

  void allow_only(const Names& known) const {
    for (const Entry& member : members()) {
      if (std::ranges::count(known, member.key_) == 0)
        member.refuse(fmt::format("is not a key of {}; {}", key_, suggestion(member.key_, known)));
    }
  }

  /// A single value counts as a list of one.
  [[nodiscard]] std::vector<Entry> items() const {
    if (!value_.IsSequence()) return std::vector<Entry>(*this ? 1 : 0, *this);
    std::vector<Entry> all;
    for (const YAML::Node& item : value_) all.emplace_back(file_, key_, item.Mark().line + 1, item);
    return all;
  }

  [[nodiscard]] std::string text() const {
    if (*this && !value_.IsScalar()) refuse("must be a single value");
    return *this ? value_.Scalar() : "";
  }

  template <class Reader>
  [[nodiscard]] auto read(Reader reader) const {
    const std::string value = text();
    return at_place(place(), [&] { return reader(value); });
  }

  [[nodiscard]] bool boolean(bool usual) const { return *this ? read(read_boolean) : usual; }

  [[nodiscard]] std::int64_t integer(std::uint64_t least, std::uint64_t most) const {
    return static_cast<std::int64_t>(
        read([&](const Json& value) { return read_integer(value, least, most); }));
  }

  [[nodiscard]] std::size_t choice(const Names& names) const {
    return read([&](const Json& value) { return read_choice(value, names); });
  }

 private:
  std::string file_;
  std::string key_;
  int line_;
  YAML::Node value_;
};

Names operator+(Names a, const Names& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

Names layout_keys() {
  return {"num_compute_nodes", "num_devices_per_node", "device_ids_per_node", "num_gpus_per_node",
          "gpu_ids_per_node"};
}

void read_layout(const Entry& section, Task& task) {
  if (const Entry nodes = section.get({"num_compute_nodes"}))
    task.nodes = {static_cast<int>(nodes.integer(1, kMostRanks)), nodes.place()};
  const Entry count = section.get({"num_devices_per_node", "num_gpus_per_node"});
  const Entry ids = section.get({"device_ids_per_node", "gpu_ids_per_node"});
  std::vector<int> devices;
  for (const Entry& id : ids.items()) {
    devices.push_back(static_cast<int>(id.integer(0, kMostRanks)));
    if (std::ranges::count(devices, devices.back()) > 1)
      id.refuse(fmt::format("has {} twice", devices.back()));
  }
  const std::int64_t each = count ? count.integer(1, kMostRanks) : std::ssize(devices);
  if (ids && each != std::ssize(devices))
    ids.refuse(fmt::format("has {} ids, and {} is {}", devices.size(), count.key(), each));
  task.ranks_per_node = {static_cast<int>(each), count.place()};
  task.device_ids = {devices, ids.place()};
}

/// Release 0.1.0 reads only buffer_size, and in its own files the count disagrees with it.
enum class Release : std::uint8_t { first, later };

void read_payload(const Entry& payload, Release release, Task& task) {
  Case& test = task.benchmark.cases.back();
  payload.allow_only({"dtype", "count", "buffer_size"});
  if (const Entry dtype = payload.get({"dtype"})) test.element = dtype.read(read_element);
  const Entry count = payload.get({"count"});
  const Entry size = payload.get({"buffer_size"});
  if (!count && !size) payload.refuse("needs count or buffer_size");
  if (count) test.count = count.integer(1, 100'000'000'000);
  if (!size) return;
  const std::int64_t bytes = size.read(read_size);
  if (count && test.count * size_of(test.element) != bytes) {
    const std::string conflict =
        fmt::format("is {} bytes, but count {} of {} makes {}", bytes, test.count,
                    name_of(test.element), test.count * size_of(test.element));
    if (release == Release::later) size.refuse(conflict + "; keep one of the two");
    task.notes.push_back(
        fmt::format("{} {}; buffer_size is taken, as DLcomm 0.1.0 does", size.place(), conflict));
  }
  test.count = at_place(size.place(), [&] { return count_of(bytes, test.element); });
}

void read_collective(const Entry& section, Release release, Task& task,
                     const Names& further_keys = {}) {
  section.allow_only(further_keys + Names{"collective_name", "name", "collective_op", "op",
                                          "scale_up_algorithm", "scale_out_algorithm", "iterations",
                                          "warmup_iterations", "add_mxm_compute", "payload",
                                          "verify_correctness"});
  Benchmark& benchmark = task.benchmark;
  Case& test = benchmark.cases.emplace_back();
  test.collective =
      static_cast<Collective>(section.need({"collective_name", "name"}).choice(collective_names()));
  if (const Entry op = section.get({"collective_op", "op"}); op && reduces(test.collective))
    test.reduction = static_cast<Reduction>(op.choice(reduction_names()));
  if (test.collective != Collective::barrier)
    read_payload(section.need({"payload"}), release, task);
  if (const Entry iterations = section.get({"iterations"}))
    benchmark.iterations = static_cast<int>(iterations.integer(1, kMostIterations));
  if (const Entry warmup = section.get({"warmup_iterations"}))
    benchmark.warmup = static_cast<int>(warmup.integer(0, kMostIterations));
  benchmark.matmul = section.get({"add_mxm_compute"}).boolean(false);
  benchmark.verify = section.get({"verify_correctness"}).boolean(benchmark.verify);
  task.scale_up_algorithm = lower_case(section.get({"scale_up_algorithm"}).text());
  task.scale_out_algorithm = lower_case(section.get({"scale_out_algorithm"}).text());
}

/// `layouts` has a section for each kind of group, or else the one layout that serves all.
void add_tasks(const Entry& mode, const Entry& layouts, const Task& base, std::vector<Task>& all) {
  const std::string& kind = group_names().at(mode.choice(group_names()));
  const auto narrowed = [](const Entry& section, const std::string& name) {
    const Entry inner = section.get({name});
    if (inner.is_section()) inner.allow_only(layout_keys() + Names{"within_node", "across_node"});
    return inner.is_section() ? inner : section;
  };
  const Entry layout = narrowed(layouts, kind);
  for (const std::string& group :
       kind == "combined" ? Names{"within_node", "across_node"} : Names{kind}) {
    Task& task = all.emplace_back(base);
    task.group = group;
    read_layout(narrowed(layout, group), task);
  }
}

/// What the top of the file says of every task.
Task read_settings(const Entry& root) {
  Task task;
  task.library = root.get({"ccl_backend"}).text();
  task.benchmark.line_up = root.get({"barrier"}).boolean(true);
  task.benchmark.verify = root.get({"verify_correctness"}).boolean(false);
  if (const Entry device = root.get({"device_type"}))
    task.backend = {device.choice({"gpu", "cpu"}) == 0 ? "cuda" : "cpu", device.place()};
  if (const Entry framework = root.get({"framework"})) {
    task.notes.push_back(fmt::format(
        "parorch calls the library itself, in place of the framework {}", framework.text()));
  }
  if (const std::string profiler = root.get({"use_profiler"}).text();
      !profiler.empty() && profiler != "none" && profiler != "off") {
    task.notes.push_back(fmt::format(
        "the profiler {} is not run; the record has each iteration's time instead", profiler));
  }
  if (root.get({"memory_source"}).text() == "host" && task.backend.value == "cuda")
    task.notes.emplace_back("buffers on a GPU are in its own memory, in place of the host's");
  const Names known = {"framework",          "ccl_backend",   "extended_logging", "barrier",
                       "device_type",        "memory_source", "use_profiler",     "order_of_run",
                       "verify_correctness", "ccl_debug"};
  for (const Entry& entry : root.members()) {
    if (entry.is_section() || std::ranges::count(known, entry.key()) > 0) continue;
    task.notes.push_back(fmt::format("{} is not known and is ignored; the nearest key is {}",
                                     entry.place(), nearest_word(entry.key(), known)));
  }
  return task;
}

std::vector<Task> read_older_format(const Entry& root, Task task) {
  const Entry collective = root.need({"collective"});
  read_collective(collective, Release::first, task, {"comm_group"});
  task.name = name_of(task.benchmark.cases.front().collective);
  const Entry groups = (root.get({"comm_group"}) ? root : collective).need({"comm_group"});
  groups.allow_only(group_names() + Names{"mode"});
  std::vector<Task> tasks;
  add_tasks(groups.need({"mode"}), groups, task, tasks);
  return tasks;
}

/// Each kind of group has a collective of its own, and `mode` picks among them.
std::vector<Task> read_tasks_by_group(const Entry& groups, const Task& settings) {
  groups.allow_only(group_names() + Names{"mode"});
  const std::string& mode = group_names().at(groups.need({"mode"}).choice(group_names()));
  const bool combined = mode == "combined";
  const Entry parent = combined && groups.get({mode}).is_section() ? groups.get({mode}) : groups;
  std::vector<Task> tasks;
  for (const std::string& group : combined ? Names{"within_node", "across_node"} : Names{mode}) {
    const Entry section = parent.need({group});
    section.allow_only(layout_keys() + Names{"collective", "verify_correctness"});
    Task& task = tasks.emplace_back(settings);
    task.group = group;
    task.benchmark.verify = section.get({"verify_correctness"}).boolean(task.benchmark.verify);
    read_collective(section.need({"collective"}), Release::first, task);
    task.name = name_of(task.benchmark.cases.front().collective);
    read_layout(section, task);
  }
  return tasks;
}

std::vector<Task> read_named_tasks(const Entry& root, const Task& settings) {
  Names defined;
  const std::vector<Entry> sections = root.members();
  for (const Entry& entry : sections) {
    if (entry.is_section()) defined.push_back(entry.key());
  }
  if (defined.empty()) root.refuse("has no task; docs/collectives.md shows the format");
  Names order;
  for (const Entry& item : root.get({"order_of_run"}).items()) {
    const std::string& name = order.emplace_back(item.text());
    if (std::ranges::count(defined, name) > 0) continue;
    item.refuse(fmt::format("names the task \"{}\", which is not in the file; {}", name,
                            suggestion(name, defined)));
  }
  std::vector<Task> tasks;
  for (const std::string& name : order.empty() ? defined : order) {
    const Entry& section = *std::ranges::find(sections, name, &Entry::key);
    section.allow_only(layout_keys() + Names{"comm_group", "verify_correctness", "collective",
                                             "within_node", "across_node"});
    Task task = settings;
    task.name = name;
    task.benchmark.verify = section.get({"verify_correctness"}).boolean(task.benchmark.verify);
    read_collective(section.need({"collective"}), Release::later, task);
    add_tasks(section.need({"comm_group"}), section, task, tasks);
  }
  return tasks;
}

}  // namespace

std::vector<Task> read_dlcomm_file(const std::filesystem::path& path) {
  const std::string file = path.string();
  try {
    const Entry root(file, "the file", 1, parse_yaml(read_text_file(file, kMostYamlBytes), file));
    const Task settings = read_settings(root);
    const bool older = root.get({"collective"}) && !root.get({"order_of_run"});
    if (older) return read_older_format(root, settings);
    const Entry groups = root.get({"comm_group"});
    if (groups.is_section() && groups.get({"mode"})) return read_tasks_by_group(groups, settings);
    return read_named_tasks(root, settings);
  } catch (const YAML::Exception& error) {
    throw InputError(
        fmt::format("{}:{}: this is not valid YAML: {}", file, error.mark.line + 1, error.msg));
  }
}

}  // namespace parorch::comm
