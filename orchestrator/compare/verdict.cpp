// From a comparison to plain words, and a command that would confirm them.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "common/base/cpus.hpp"
#include "common/base/words.hpp"
#include "orchestrator/compare/comparison.hpp"
#include "orchestrator/compare/names.hpp"
#include "orchestrator/compare/phrases.hpp"

namespace parorch::compare {
namespace {

constexpr const char* kExportTrace = "prof.export_chrome_trace(f\"traces/rank{rank}.json.gz\")";
constexpr const char* kClocks = "nvidia-smi -q -d CLOCK,PERFORMANCE,POWER,PIDS";

std::string_view in_words(Category category) {
  constexpr std::array<std::string_view, kCategoryNames.size()> kWords = {
      "matrix products",    "attention kernels", "optimizer updates",
      "other computations", "collectives",       "copies",
      "idle stretches"};
  return kWords.at(static_cast<std::size_t>(category));
}

bool is_computation(Category category) { return category < Category::communication; }

/// Of the types in one order, those that run slower come later.
std::ptrdiff_t width_of(const std::string& type) {
  constexpr std::array<std::string_view, 8> kTypes = {"fp4",  "fp8",  "int8", "bf16",
                                                      "fp16", "tf32", "fp32", "fp64"};
  return std::ranges::find(kTypes, type == "fp16" ? "bf16" : type) - kTypes.begin();
}

/// `command` with this flag, in place of any of the same name.
std::string with_flag(std::string command, const std::string& flag) {
  const std::string name = " " + flag.substr(0, flag.find_first_of(" ="));
  for (const char* next : {" ", "="}) {
    const std::size_t at = command.find(name + next);
    if (at == std::string::npos || command[at + name.size() + 1] == '\'') continue;
    command.erase(at, command.find(" --", at + 1) - at);
  }
  return command + " " + flag;
}

class Writer {
 public:
  explicit Writer(const Comparison& comparison)
      : all_(comparison),
        sign_(comparison.b_is_slower() ? 1 : -1),
        slow_(sign_ > 0 ? comparison.b : comparison.a),
        fast_(sign_ > 0 ? comparison.a : comparison.b),
        slow_name_(sign_ > 0 ? "B" : "A"),
        fast_name_(sign_ > 0 ? "A" : "B") {}

  Verdict write() {
    if (all_.itemised()) {
      say_items();
    } else {
      say_totals();
      all_.tie ? say_tie() : say_gap();
    }
    return {joined(sentences_, " "), confirm_};
  }

 private:
  template <class... Values>
  void say(fmt::format_string<Values...> text, Values&&... values) {
    sentences_.push_back(fmt::format(text, std::forward<Values>(values)...));
  }

  /// The first one stands.
  void confirm(const std::string& command) {
    if (confirm_.empty()) confirm_ = command;
  }

  [[nodiscard]] const Fact& of_slow(const Difference& one) const {
    return sign_ > 0 ? one.b : one.a;
  }
  [[nodiscard]] const Fact& of_fast(const Difference& one) const {
    return sign_ > 0 ? one.a : one.b;
  }

  [[nodiscard]] const Difference* difference(std::string_view name) const {
    const auto found =
        std::ranges::find(all_.differences, name, [](const Difference& one) { return one.a.name; });
    return found == all_.differences.end() ? nullptr : &*found;
  }

  /// Says what differs in these topics, if anything does, and offers to run with it set back.
  bool say_suspects(std::string_view lead, std::initializer_list<Topic> topics) {
    constexpr std::size_t kMost = 4;
    std::vector<std::string> parts;
    std::string command = slow_.command;
    for (const Difference& one : all_.differences) {
      if (std::ranges::count(topics, one.a.topic) == 0) continue;
      if (!of_fast(one).flag.empty()) command = with_flag(command, of_fast(one).flag);
      if (parts.size() < kMost)
        parts.push_back(fmt::format("{} ({} in A, {} in B)", one.a.name, one.a.value, one.b.value));
    }
    if (parts.empty()) return false;
    say("{}: {}.", lead, joined(parts, "; "));
    if (!slow_.command.empty() && command != slow_.command) confirm(command);
    return true;
  }

  void confirm_by_repeating(const std::string& otherwise) {
    confirm(slow_.command.empty() ? otherwise : with_flag(slow_.command, "--repeat 5"));
  }

  /// By how much it is longer on the slower side, for the same work.
  [[nodiscard]] double extra_ms(const Cause& cause) const {
    return sign_ * (cause.b_ms - cause.a_ms * all_.work_ratio);
  }
  [[nodiscard]] double gap_ms() const {
    return sign_ * (all_.b.total_ms - all_.a.total_ms * all_.work_ratio);
  }

  void say_totals() {
    const std::string totals = fmt::format("{} against {} {}", format_time(all_.b.total_ms),
                                           format_time(all_.a.total_ms), all_.b.clock);
    const double ratio = 1 + all_.change;
    const std::string speed =
        all_.tie       ? "takes as long as A, within the noise"
        : ratio >= 1.5 ? fmt::format("is slower, taking {:.2f}x as long as A", ratio)
        : ratio > 1    ? fmt::format("is slower, taking {:.1f}% longer than A", 100 * all_.change)
                    : fmt::format("is faster, taking {:.1f}% less time than A", -100 * all_.change);
    if (all_.work_ratio == 1) return say("B {}: {}.", speed, totals);
    say("B does other work than A: {} {}s against {}, in {}. Per {}, B {}.",
        format_count(all_.b.work), all_.b.work_unit, format_count(all_.a.work), totals,
        all_.b.work_unit, speed);
  }

  void say_tie() {
    std::vector<std::string> shifts;
    for (const Cause& cause : all_.categories) {
      if (cause.counts && all_.work_ratio == 1)
        shifts.push_back(
            fmt::format("{} {}", name_of(cause.category), format_delta(cause.delta_ms())));
    }
    shifts.empty() ? say("No cause stands out.") : say("Time only moved: {}.", joined(shifts));
    if (std::abs(all_.change) > 0.05) {
      say("The steps vary too much to decide.");
      confirm_by_repeating("");
    }
    if (!has_table(all_) || !slow_.on_gpu || (slow_.wall_ms && fast_.wall_ms)) return;
    const double loading_ms = all_.b.loader_ms - all_.a.loader_ms;
    if (std::abs(loading_ms) > 0.1 * fast_.total_ms) {
      say("But {} spends {} more in its data loader, which may leave the GPU idle.",
          loading_ms > 0 ? "B" : "A", format_time(std::abs(loading_ms)));
    }
    say("A table cannot show when the GPU is idle: if one run is slower by the clock, compare "
        "traces.");
    confirm(kExportTrace);
  }

  void say_gap() {
    const Cause* main = nullptr;
    for (const Cause& cause : all_.categories) {
      const bool counts = cause.counts || all_.work_ratio != 1;
      if (counts && extra_ms(cause) > (main != nullptr ? extra_ms(*main) : 0)) main = &cause;
    }
    if (main == nullptr || (has_table(all_) && extra_ms(*main) < 0.25 * gap_ms()))
      return say_undecided();
    if (!all_.slow_ranks.empty()) say_slow_ranks();
    say_cause(*main);
    say_others(*main);
    if (!all_.slow_ranks.empty()) {
      say_suspects("What differs there", {Topic::health, Topic::binding});
      say("Look for another process on {}, or for throttling.",
          slow_.on_gpu ? "its GPU or its cores" : "its cores");
      return confirm(slow_.on_gpu ? kClocks : "ps -eo pid,psr,pcpu,comm --sort=-pcpu | head");
    }
    if (slow_.source == Source::record && say_suspects("They run different work", {Topic::work}))
      return;
    if (is_computation(main->category)) explain_computation(*main);
    if (main->category == Category::communication) explain_communication(*main);
    if (main->category == Category::copy) explain_copies();
    if (main->category == Category::idle) explain_idle(*main);
  }

  void say_undecided() {
    if (has_table(all_)) {
      say("The visible rows cannot decide why: they explain {:.0f}% of A and {:.0f}% of B, and "
          "little of the gap. Print every row.",
          100 * explained(all_.a), 100 * explained(all_.b));
      confirm(fmt::format(
          "print(prof.key_averages().table(sort_by=\"self_{}_time_total\", row_limit=-1))",
          slow_.on_gpu ? "cuda" : "cpu"));
    } else if (all_.categories.empty()) {
      say("The data cannot decide where the time went: {} has no breakdown of its step.",
          all_.b.ranks.empty() ? "B" : "A");
    } else {
      say("The data cannot decide why: no category stands out.");
    }
    say_suspects("What differs", {Topic::work, Topic::precision, Topic::binding, Topic::device,
                                  Topic::health, Topic::transport, Topic::setting});
    confirm_by_repeating(kExportTrace);
  }

  void say_slow_ranks() {
    std::vector<std::string> hosts;
    for (const RankTimes& rank : slow_.ranks) {
      const bool is_slow = std::ranges::count(all_.slow_ranks, rank.rank) > 0;
      if (is_slow && !rank.host.empty() && std::ranges::count(hosts, rank.host) == 0)
        hosts.push_back(rank.host);
    }
    const bool one = all_.slow_ranks.size() == 1;
    say("In {}, rank{} {}{} {} slow, and the others wait for {}: their time in collectives is no "
        "sign of a slow link.",
        slow_name_, one ? "" : "s", format_cpus(all_.slow_ranks),
        hosts.empty() ? "" : " on " + joined(hosts), one ? "is" : "are", one ? "it" : "them");
  }

  void say_cause(const Cause& cause) {
    const double share = extra_ms(cause) / gap_ms();
    const std::string part =
        share >= 0.85 ? "the gap" : fmt::format("{:.0f}% of the gap", 100 * share);
    const std::vector<Change>& items = cause.items();
    const bool one_item = !items.empty() && cause.category != Category::idle &&
                          items.front().delta_ms() / cause.delta_ms() > 0.85;
    if (all_.work_ratio != 1) {
      say("For the same work, {} explains {}.", name_of(cause.category), part);
    } else if (one_item && items.front().name != name_of(cause.category)) {
      say("In {}, {} explains {}: {}.", name_of(cause.category), short_name(items.front().name),
          part, describe(items.front(), has_table(all_)));
    } else {
      say("The category {} explains {}: {} in A and {} in B.", name_of(cause.category), part,
          format_time(cause.a_ms), format_time(cause.b_ms));
    }
  }

  void say_others(const Cause& main) {
    if (all_.work_ratio != 1) return;
    for (const Cause& cause : all_.categories) {
      const double share = extra_ms(cause) / gap_ms();
      if (&cause == &main || !cause.counts) continue;
      if (share > 0.2) {
        say("Another {} is in {}.", format_time(extra_ms(cause)), name_of(cause.category));
      } else if (share < -0.1 && is_computation(cause.category)) {
        say("{}'s {} are faster: {} in A and {} in B.", slow_name_, in_words(cause.category),
            format_time(cause.a_ms), format_time(cause.b_ms));
      }
    }
    if (const Difference* kernels = difference(kGenerationFact)) {
      say("{} runs {} kernels where {} runs {} kernels.", slow_name_, of_slow(*kernels).value,
          fast_name_, of_fast(*kernels).value);
    }
  }

  /// The slower side's to the faster's, of what both sides have.
  [[nodiscard]] double growth(const Cause& cause, double Tally::*member) const {
    double a = 0;
    double b = 0;
    for (const Change& item : cause.items()) {
      if (!item.matched() && has_table(all_)) continue;
      a += item.a.value_or(Tally()).*member * all_.work_ratio;
      b += item.b.value_or(Tally()).*member;
    }
    return a > 0 && b > 0 ? std::pow(b / a, sign_) : 1;
  }

  bool explain_by_precision(const Cause& cause) {
    const Difference* types = difference("dtype");
    if (types == nullptr) types = difference(kPrecisionFact);
    if (types == nullptr || width_of(of_slow(*types).value) <= width_of(of_fast(*types).value))
      return false;
    const std::string& wide = of_slow(*types).value;
    say("The precision differs: {} computes in {} where {} uses {}{}.", slow_name_, wide,
        fast_name_, of_fast(*types).value,
        wide == "fp32" && cause.category == Category::matmul && slow_.on_gpu
            ? ", and fp32 products leave the tensor cores unused"
            : "");
    if (!slow_.command.empty()) confirm(with_flag(slow_.command, of_fast(*types).flag));
    const std::string& narrow = of_fast(*types).value;
    // Before Ampere there is no tf32 or bf16 to turn on.
    if (slow_.generations.most < 80 && narrow != "fp16") return false;
    confirm(narrow == "tf32" ? "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 python YOUR_SCRIPT"
            : narrow == "bf16" || narrow == "fp16"
                ? fmt::format("with torch.autocast(\"cuda\", dtype=torch.{}): ...",
                              narrow == "bf16" ? "bfloat16" : "float16")
                : "print({p.dtype for p in model.parameters()})");
    return true;
  }

  bool explain_by_threads() {
    const Difference* threads = difference("threads");
    if (threads == nullptr || slow_.on_gpu) return false;
    const Fact& fewer = of_slow(*threads);
    const Fact& more = of_fast(*threads);
    if (std::strtod(fewer.value.c_str(), nullptr) >= std::strtod(more.value.c_str(), nullptr))
      return false;
    say("{} has fewer threads: {} a rank, where {} has {}.", slow_name_, fewer.value, fast_name_,
        more.value);
    if (!slow_.command.empty()) confirm(with_flag(slow_.command, more.flag));
    return true;
  }

  void explain_computation(const Cause& cause) {
    if (explain_by_precision(cause) || explain_by_threads()) return;
    if (const double calls = growth(cause, &Tally::calls); calls > 1.2) {
      say("{} makes {:.2f}x as many calls: look for recomputation, smaller microbatches, lost "
          "fusion or a longer profile.",
          slow_name_, calls);
      say_suspects("What differs", {Topic::work, Topic::setting, Topic::version});
      return confirm_by_repeating("python -m torch.utils.collect_env");
    }
    if (say_suspects("The hardware differs", {Topic::device})) return confirm("parorch probe");
    if (say_suspects("The GPU's state differs", {Topic::health})) return confirm(kClocks);
    if (say_suspects("The likely reason", {Topic::binding, Topic::setting, Topic::work}) ||
        say_suspects("The software differs", {Topic::version, Topic::precision}))
      return confirm_by_repeating("python -m torch.utils.collect_env");
    const std::vector<Change>& kernels = cause.kernels;
    if (!kernels.empty() && !kernels.front().matched()) {
      say("{} runs other kernels, such as {}: look for other shapes, settings or versions.",
          slow_name_, short_name(kernels.front().name));
      return confirm_by_repeating("python -m torch.utils.collect_env");
    }
    say("The data cannot decide why the same calls take longer: {}{}.",
        slow_.on_gpu ? "a lower clock, a power cap or another process on the GPU"
                     : "fewer threads, or another process on the cores",
        slow_.source == Source::record ? "" : ", or larger tensors");
    confirm(slow_.on_gpu ? kClocks : "lscpu; echo $OMP_NUM_THREADS; top -b -n 1 | head -n 15");
  }

  void explain_communication(const Cause& cause) {
    const bool in_both = cause.a_ms > 0 && cause.b_ms > 0;
    if (in_both && growth(cause, &Tally::own_ms) < 1.1 && !has_table(all_)) {
      say("The collectives take no longer, but less computation hides them.");
      say_suspects("What differs", {Topic::setting, Topic::transport});
      return confirm_by_repeating("echo $CUDA_DEVICE_MAX_CONNECTIONS $CUDA_LAUNCH_BLOCKING");
    }
    const double more = std::max(growth(cause, &Tally::calls), growth(cause, &Tally::volume));
    if (more > 1.2) say("{} also communicates {:.2f}x as much.", slow_name_, more);
    say_suspects("What differs", {Topic::transport, Topic::setting, Topic::work, Topic::binding});
    const auto seen = std::ssize(slow_.ranks);
    if (seen > 1 && seen >= slow_.world_size && slow_.ranks.size() == fast_.ranks.size()) {
      say("No rank's own work stands out, which points to the links and not to a slow rank.");
    } else {
      say("The data cannot decide between a slow link and a wait for a slow rank, since time in a "
          "collective is either; a folder with every rank's trace would.");
    }
    std::string collective = cause.kernels.empty() ? "" : collective_in(cause.kernels.front().name);
    std::erase(collective, '-');
    if (collective.empty() || collective == "dispatch" || collective == "combine")
      collective = "allreduce";
    if (collective.starts_with("send") || collective == "receive") collective = "sendrecv";
    if (slow_.nodes == 1) return confirm("parorch comm --pairs");
    say("{} the path between nodes: a bandwidth test on a single node does not cross it.",
        slow_.nodes > 1 ? "Check" : "If the job spans nodes, check");
    confirm("salloc --nodes 2 parorch comm --nodes 2 --group across_node --collective " +
            collective);
  }

  void explain_copies() {
    if (!say_suspects("What differs", {Topic::setting, Topic::health, Topic::binding})) {
      say("Look for casts, memory that is not pinned, or a narrow link between host and device.");
    }
    confirm(
        slow_.on_gpu
            ? "nvidia-smi --query-gpu=pcie.link.gen.current,pcie.link.width.current --format=csv"
            : "numactl --show");
  }

  void explain_idle(const Cause& cause) {
    const std::vector<Change>& host = cause.operators.empty() ? cause.kernels : cause.operators;
    const std::string where = host.empty() ? "" : host.front().name;
    if (slow_.source == Source::record) {
      if (where == kBubble) say("The stages of the pipeline wait for each other.");
      if (!say_suspects("What differs", {Topic::setting, Topic::binding}) && where != kBubble)
        say("Nothing runs in that time: look for another process on the ranks' cores.");
      return confirm_by_repeating("");
    }
    if (!host.empty()) {
      say("{} {}: {}.", slow_.on_gpu ? "The GPU waits for the host, which is" : "The time is spent",
          where.starts_with("in ") || where == kOutside ? where : "in " + short_name(where),
          describe(host.front(), false));
    }
    if (where == kLoader) {
      say("The input is late: raise num_workers, or move the data to a faster disk.");
    } else if (host.empty() || where == kOutside) {
      say("That is usually a wait for input, but the profile cannot tell data loading from other "
          "Python code.");
    } else if (where == kInOperators || where.find("Launch") != std::string::npos) {
      say("The host cannot launch work fast enough: look for a slower or busier CPU, and at the "
          "binding of cores.");
    }
    say_suspects("What differs", {Topic::setting});
    confirm("py-spy record --idle -o host.svg -- python YOUR_SCRIPT");
  }

  void say_items() {
    const bool modelled = slow_.source == Source::hardware;
    if (all_.tie)
      return say("A and B are alike{}. No cause stands out.", modelled ? "" : ", within the noise");
    std::vector<std::pair<double, const Change*>> ratios;
    for (const Cause& cause : all_.categories) {
      for (const Change& item : cause.kernels) {
        if (cause.counts && item.matched() && item.a->ms > 0 && item.b->ms > 0)
          ratios.emplace_back(item.b->ms / item.a->ms, &item);
      }
    }
    std::ranges::stable_sort(ratios, {}, [](const auto& pair) { return pair.first; });
    const auto say_end = [&](const char* how, const std::pair<double, const Change*>& end) {
      say("B is {} at {}, which takes {:.2f}x as long{}: {}.", how, end.second->name, end.first,
          modelled ? " in the model" : "", describe(*end.second, false));
    };
    const bool slower = ratios.back().first > 1.02;
    if (slower) say_end("slower, most of all", ratios.back());
    if (ratios.front().first < 0.98) say_end("faster, most of all", ratios.front());
    if (modelled) return confirm("parorch run --model 125M --ranks 1");
    const std::vector<std::string>& alarms = slow_.alarms;
    const bool explained_by_facts = say_suspects(
        "What differs", {Topic::transport, Topic::binding, Topic::work, Topic::device});
    if (!alarms.empty()) {
      say("{} raised an alarm: {}.", slow_name_, alarms.front());
    } else if (!explained_by_facts) {
      say("The data cannot decide between a slow link and a wait for a slow rank; timing each pair "
          "of ranks would.");
    }
    confirm(slow_.command);
  }

  const Comparison& all_;
  double sign_;
  const Profile& slow_;
  const Profile& fast_;
  std::string slow_name_;
  std::string fast_name_;
  std::vector<std::string> sentences_;
  std::string confirm_;
};

}  // namespace

Verdict verdict_of(const Comparison& comparison) { return Writer(comparison).write(); }

}  // namespace parorch::compare
