#include "orchestrator/accept/check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "common/base/text.hpp"
#include "common/base/words.hpp"
#include "orchestrator/accept/readings.hpp"
#include "orchestrator/host/capture.hpp"
#include "orchestrator/host/environment.hpp"
#include "orchestrator/record/record.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

std::string check_id(const NodeCheck& check) {
  constexpr std::uintmax_t kLargestRead = 1 << 26;
  std::ostringstream text;
  for (const std::string& word : check) {
    std::error_code no_file;
    if (word.find('/') != std::string::npos && fs::is_regular_file(word, no_file) &&
        fs::file_size(word, no_file) - 1 < kLargestRead) {
      text << std::ifstream(word).rdbuf();
    } else {
      text << word;
    }
    text << '\0';
  }
  return hash_text(text.str());
}

/// The last one given; empty if there is none.
std::string value_of(const NodeCheck& check, const std::string& flag) {
  std::string value;
  for (std::size_t i = 0; i < check.size(); ++i) {
    if (check[i] == flag && i + 1 < check.size()) value = check[i + 1];
    if (check[i].starts_with(flag + "=")) value = check[i].substr(flag.size() + 1);
  }
  return value;
}

class Checker {
 public:
  Checker(Session& session, NodeCheck check, fs::path folder)
      : session_(session),
        check_(std::move(check)),
        folder_(std::move(folder)),
        record_(blank_node_record(check_, node_name())) {
    const std::string backend = lower_case(value_of(check_, "--backend"));
    on_gpu_ = backend == "cuda" || (backend != "cpu" && session.host.site(Json::object()).gpus > 0);
    record_.machine = session.host.machine(on_gpu_ ? BackendKind::cuda : BackendKind::cpu);
    for (const Gpu& gpu : on_gpu_ ? session.host.gpus() : std::vector<Gpu>()) {
      record_.machine["devices"].push_back(
          {{"name", gpu.name.empty() ? Json() : Json(gpu.name)}, {"handle", gpu.handle}});
    }
    record_.status = Status::ok;
  }

  /// The node's record, and those of the command.
  std::pair<NodeRecord, Records> run() {
    const std::string& command = check_.front();
    Json printed = Json::array();
    if (command == "probe") {
      probe();
    } else if (command == "verify") {
      read_verification(record_, child(command));
    } else if (Json answer = child(command); !answer.is_null()) {
      printed = answer.is_array() ? std::move(answer) : Json::array({answer});
      (command == "comm" ? read_collectives : read_training)(record_, printed);
    }
    return {record_, printed.get<Records>()};
  }

 private:
  /// What the command printed; null if it failed without a word in JSON.
  Json child(const std::string& name, const Words& more = {}, const Words& launcher = {}) {
    // The command has deadlines of its own.
    constexpr double kNoDeadlineS = 2e6;
    Words words = launcher;
    words.push_back(own_program());
    words.insert(words.end(), {check_.front(), "--json", "--out", folder_ / name});
    words.insert(words.end(), check_.begin() + 1, check_.end());
    words.insert(words.end(), more.begin(), more.end());
    session_.console.line(fmt::format("{}: {}", node_name(), name));
    const Captured answer = capture(words, kNoDeadlineS);
    if (!answer.problem.empty()) session_.console.line(answer.problem);
    Json json = Json::parse(answer.out, nullptr, false);
    if (json.is_structured() && !json.empty()) return json;
    fail_node(record_, Status::crash,
              (name == check_.front() ? "" : name + ": ") + last_error(answer.problem));
    return nullptr;
  }

  Json profile(const std::string& name, Words more = {}, const Words& launcher = {}) {
    // A deadline would let a fast node probe more shapes than a slow one.
    if (value_of(check_, "--seconds").empty()) more.insert(more.end(), {"--seconds", "0"});
    more.insert(more.end(), {"--output", folder_ / (name + ".profile")});
    return child(name, more, launcher);
  }

  /// A probe times the computation of one GPU only, so each gets its own.
  void probe() {
    const std::vector<Gpu> gpus = on_gpu_ ? session_.host.gpus() : std::vector<Gpu>();
    if (gpus.size() < 2) {
      const Json whole = profile("probe");
      read_computation(record_, whole, gpus.empty() ? Json() : Json(gpus.front().handle));
      return read_fabric(record_, whole);
    }
    for (const Gpu& gpu : gpus) {
      read_computation(record_,
                       profile("gpu-" + safe_file_name(gpu.handle), {"--ranks", "1"},
                               {"env", "CUDA_VISIBLE_DEVICES=" + gpu.handle}),
                       gpu.handle);
    }
    read_fabric(record_, profile("probe"));
  }

  Session& session_;
  NodeCheck check_;
  fs::path folder_;
  NodeRecord record_;
  bool on_gpu_ = false;
};

}  // namespace

const Words& check_commands() {
  static const Words names = {"probe", "verify", "comm", "run", "sweep"};
  return names;
}

std::string check_name(const NodeCheck& check, const std::string& node) {
  return fmt::format("{}-{}-{}", check.front(), safe_file_name(node), check_id(check));
}

NodeRecord blank_node_record(const NodeCheck& check, const std::string& node) {
  return {.schema = 1,
          .id = check_id(check),
          .check = check.front(),
          .node = node,
          .readings = std::vector<Field<recorded::Reading>>(),
          .alarms = std::vector<Field<recorded::NodeAlarm>>(),
          .started = timestamp(),
          .attempts = std::vector<Json>()};
}

std::string last_error(const std::string& text) {
  constexpr std::string_view kMark = "parorch: ";
  const std::size_t place = text.rfind(kMark);
  return place == std::string::npos ? text : text.substr(place + kMark.size());
}

NodeRecord run_check(Session& session, const NodeCheck& check, const Store& store) {
  const fs::path folder = store.begin_attempt(check_name(check, node_name()));
  auto [record, others] = Checker(session, check, folder).run();
  store.save(folder, record);
  store.write_results(others);
  return record;
}

}  // namespace parorch
