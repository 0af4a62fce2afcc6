// parorch comm: the collective benchmark.
#include <fmt/format.h>

#include <algorithm>

#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "orchestrator/cli/models.hpp"
#include "orchestrator/cli/running.hpp"
#include "orchestrator/comm/dlcomm.hpp"
#include "orchestrator/comm/like.hpp"
#include "orchestrator/comm/measure.hpp"
#include "orchestrator/comm/records.hpp"
#include "orchestrator/comm/text.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/record/record_json.hpp"

namespace parorch::comm {
namespace {

using Names = std::vector<std::string>;
using Tasks = std::vector<Task>;

constexpr std::array kCommKeys = {"backend", "ranks",         "nodes",      "env",
                                  "timeout", "stall_timeout", "share_gpus", "warmup"};

/// The members of a list such as "sum,max", or "all", each as `read` takes it.
template <class Value, class Reader>
std::vector<Value> chosen(const Arguments& arguments, const std::string& flag, const Names& names,
                          Reader read) {
  const std::string text = arguments.has(flag) ? joined(arguments.all(flag), ",") : names.front();
  std::vector<Value> values;
  for (const std::string& word : text == "all" ? names : split(text, ','))
    values.push_back(static_cast<Value>(at_place(flag, [&] { return read(word); })));
  if (values.empty()) throw InputError(flag + " is empty");
  return values;
}

template <class Value>
std::vector<Value> chosen(const Arguments& arguments, const std::string& flag, const Names& names) {
  return chosen<Value>(arguments, flag, names,
                       [&](const Json& word) { return read_choice(word, names); });
}

std::vector<Case> cases_of(const Arguments& arguments, Collective collective, const char* sizes) {
  auto reductions = chosen<Reduction>(arguments, "--op", reduction_names());
  const auto elements = chosen<Element>(arguments, "--dtype", element_names(), read_element);
  if (!reduces(collective)) reductions = {Reduction::sum};
  std::vector<Case> cases;
  at_place("--sizes", [&] {
    for (const Reduction reduction : reductions) {
      for (const Element element : elements) {
        for (const std::int64_t bytes : read_sizes(arguments.text("--sizes", sizes)))
          cases.push_back({collective, reduction, element, count_of(bytes, element)});
      }
    }
  });
  if (collective == Collective::barrier) cases.resize(1);
  return cases;
}

Tasks tasks_from_flags(const Arguments& arguments) {
  Names groups = {group_names().at(at_place("--group", [&] {
    return read_choice(arguments.text("--group", "flatview"), group_names());
  }))};
  if (groups.front() == "combined") groups = {"within_node", "across_node"};
  Tasks tasks;
  for (const auto collective : chosen<Collective>(arguments, "--collective", collective_names())) {
    for (const std::string& group : groups)
      tasks.push_back(
          {name_of(collective), group, {.cases = cases_of(arguments, collective, "1KB:64MB")}});
  }
  return tasks;
}

void pair_up(Task& task) {
  constexpr int kMostRanks = 128;
  const int ranks = task.config.ranks;
  if (ranks < 2 || ranks > kMostRanks)
    throw InputError(fmt::format("--pairs takes 2 to {} ranks, not {}", kMostRanks, ranks));
  for (Case test : std::exchange(task.benchmark.cases, {})) {
    for (int a = 0; a < ranks; ++a) {
      for (int b = a + 1; b < ranks; ++b) {
        test.pair = {a, b};
        task.benchmark.cases.push_back(test);
      }
    }
  }
}

/// `keys` gets the step's ranks.
Tasks tasks_from_step(Session& session, const Arguments& arguments, Json& keys) {
  Json step = keys;
  step["model"] = arguments.text("--like");
  if (arguments.has("--dtype")) {
    const Element element =
        at_place("--dtype", [&] { return read_element(arguments.text("--dtype")); });
    if (element != Element::bfloat16 && element != Element::float32)
      throw InputError("a training step has --dtype bfloat16 or float32");
    step["dtype"] = element == Element::bfloat16 ? "bf16" : "fp32";
    // Only the sizes are taken from it, so Gloo can send a GPU's step.
    if (element == Element::bfloat16) step["backend"] = "cuda";
  }
  fetch_config(session, step);
  const Resolved run = resolve_config(step, session.host.site(keys));
  announce_model(session, run);
  keys["ranks"] = run.config.ranks;
  return tasks_like(run);
}

void refuse_unused(const Arguments& arguments) {
  const std::vector<std::pair<std::string, Names>> clashes = {
      {"FILE", {"--like", "--pairs", "--collective", "--op", "--dtype", "--sizes", "--group"}},
      {"--like", {"--pairs", "--collective", "--op", "--sizes", "--group"}},
      {"--pairs", {"--collective", "--op", "--group"}}};
  for (const auto& [source, flags] : clashes) {
    for (const std::string& flag : flags) {
      if (arguments.has(source) && arguments.has(flag))
        throw InputError(fmt::format("{} does not go with {}; leave one out", flag, source));
    }
  }
  for (const auto& item : arguments.keys.items()) {
    if (arguments.has("--like") || std::ranges::count(kCommKeys, item.key()) > 0) continue;
    throw InputError(fmt::format(
        "{} shapes a training step, so comm takes it only with --like MODEL", item.key()));
  }
}

void apply_flags(Task& task, const Arguments& arguments) {
  Benchmark& benchmark = task.benchmark;
  benchmark.iterations = at_place("--iterations", [&] {
    const std::string text = arguments.text("--iterations", std::to_string(benchmark.iterations));
    return static_cast<int>(read_integer(text, 1, kMostIterations));
  });
  if (const Json& warmup = field(arguments.keys, "warmup"); warmup.is_number())
    benchmark.warmup = warmup;
  benchmark.verify = benchmark.verify && !arguments.has("--no-verify");
  benchmark.matmul = benchmark.matmul || arguments.has("--mxm");
  if (arguments.has("--algorithm"))
    task.scale_up_algorithm = task.scale_out_algorithm = lower_case(arguments.text("--algorithm"));
  if (!arguments.has("--protocol")) return;
  const Names protocols = {"LL", "LL128", "Simple"};
  task.protocol = protocols.at(
      at_place("--protocol", [&] { return read_choice(arguments.text("--protocol"), protocols); }));
}

void plant_fault(Tasks& tasks, const std::string& text) {
  const std::size_t at = text.find('@');
  const Names where = split(text.substr(at + 1), ':');
  if (at == std::string::npos || where.empty() || where.size() > 2)
    throw InputError("must be KIND@RANK or KIND@RANK:TASK, such as slow@1, not " + text);
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    if (where.size() == 2 && read_integer(where[1], 0, tasks.size() - 1) != i) continue;
    Benchmark& benchmark = tasks[i].benchmark;
    benchmark.fault =
        static_cast<FaultKind>(read_choice(text.substr(0, at), {"slow", "wrong", "hang", "kill"}));
    benchmark.fault_rank = static_cast<int>(read_integer(where[0], 0, tasks[i].config.ranks - 1));
  }
}

Tasks tasks_of(Session& session, const Arguments& arguments) {
  refuse_unused(arguments);
  Json keys = arguments.keys;
  Tasks tasks;
  if (arguments.has("FILE")) {
    tasks = read_dlcomm_file(arguments.text("FILE"));
  } else if (arguments.has("--like")) {
    tasks = tasks_from_step(session, arguments, keys);
  } else if (arguments.has("--pairs")) {
    tasks = {
        {"pairs", "flatview", {.cases = cases_of(arguments, Collective::sendrecv, "1KB,16MB")}}};
  } else {
    tasks = tasks_from_flags(arguments);
  }
  for (Task& task : tasks) {
    apply_flags(task, arguments);
    seat(task, session.host, keys, arguments.has("--list"));
    if (arguments.has("--pairs")) pair_up(task);
  }
  if (arguments.has("--fault"))
    at_place("--fault", [&] { plant_fault(tasks, arguments.text("--fault")); });
  return tasks;
}

int run(Session& session, const Arguments& arguments) {
  const Tasks tasks = tasks_of(session, arguments);
  std::optional<Hardware> hardware;
  if (arguments.has("--hardware")) hardware = load_hardware(arguments.text("--hardware"));
  CollectiveRecords all;
  const auto show = [&](const CollectiveRecords& records) {
    print_result(arguments, "", format_task(records));
    all.insert(all.end(), records.begin(), records.end());
  };
  for (const Task& task : tasks) {
    if (!arguments.has("--list")) require_startable(session, group_task(task));
    for (const std::string& note : task.notes) session.console.notice(note);
  }
  if (arguments.has("--list")) {
    for (const Task& task : tasks) show(list_records(task));
    print_result(arguments, array_text(records_json(all)), "");
    return 0;
  }

  const auto output = output_of(arguments);
  const Store store(results_folder(arguments, "comm"), session.console.warnings());
  store.create();
  std::exception_ptr stopped;
  try {
    for (const Task& task : tasks) show(measure(session, task, store, hardware));
  } catch (const std::exception&) {
    stopped = std::current_exception();
  }
  const std::string folder = fmt::format("  records and logs: {}\n", store.folder().string());
  print_result(arguments, array_text(records_json(all)),
               stopped ? folder : format_verdict(all) + folder);
  store.write_results();
  if (output) output->add(records_json(all));
  if (stopped) std::rethrow_exception(stopped);
  const auto passes = [&](const CollectiveRecord& record) {
    return record.status == Status::ok && (!arguments.has("--strict") || record.alarms->empty());
  };
  return std::ranges::all_of(all, passes) ? 0 : 1;
}

}  // namespace
}  // namespace parorch::comm

parorch::Command parorch::comm_command() {
  return {"comm",
          "Benchmark and verify NCCL's collectives, and say whether the links are healthy",
          {{"All-reduce over a range of sizes, as nccl-tests does",
            "parorch comm --ranks 4 --collective allreduce --sizes 1KB:1GB"},
           {"Find a slow link between two GPUs", "parorch comm --ranks 4 --pairs"}},
          "collectives.md",
          {{"FILE", "?", "A DLcomm config file, in either format"},
           {"--collective", "NAME,...", joined(comm::collective_names()) + " or all [allreduce]"},
           {"--op", "NAME,...", joined(comm::reduction_names()) + " or all [sum]"},
           {"--dtype", "NAME,...", joined(comm::element_names()) + " or all [float32]"},
           {"--sizes", "LIST", "Sizes, and ranges LEAST:MOST[:FACTOR]; KB is 1,024 [1KB:64MB]"},
           {"--group", "NAME", joined(comm::group_names()) + " [flatview]"},
           {"--like", "MODEL", "The collectives of this model's training step"},
           {"--pairs", "", "The matrix of latency and bandwidth from rank to rank"},
           {"--iterations", "N", "Timed calls of each collective and size [20]"},
           {"--algorithm", "NAME", "NCCL's: ring, tree, pat, nvls, ... [its own choice]"},
           {"--protocol", "NAME", "NCCL's: LL, LL128 or Simple [its own choice]"},
           {"--mxm", "", "Run a matmul beside each call"},
           {"--no-verify", "", "Do not check the results"},
           {"--fault", "KIND@RANK[:TASK]", "A real fault: slow, wrong, hang or kill"},
           {"--hardware", "NAME|FILE", "The profile to compare with [this GPU's]"},
           {"--list", "", "Show the tasks and run none"},
           {"--strict", "", "Exit 1 on an alarm too"},
           {"--out", "DIR", "The results folder [a new one under results/]"},
           output_option()},
          true,
          comm::run,
          Rest::nothing,
          {.only = {comm::kCommKeys.begin(), comm::kCommKeys.end()},
           .defaults = {{"ranks", "every visible GPU, or 2 on the CPU"}},
           .note = "With --like, comm also takes the model and layout options of parorch run."}};
}
