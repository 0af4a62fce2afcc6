#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <set>

#include "common/analysis/claims.hpp"
#include "common/base/parse_number.hpp"
#include "orchestrator/compare/names.hpp"
#include "orchestrator/compare/pytorch.hpp"

namespace parorch::compare {
namespace {

/// Who gets a moment first.
enum Level : std::uint8_t { computing, copying, communicating, calling, labelled };

Level level_of(Category category) {
  if (category == Category::idle) return labelled;
  if (category == Category::communication) return communicating;
  return category == Category::copy ? copying : computing;
}

/// What a word means as a host event's name, worked out once.
struct HostName {
  Meaning meaning;
  bool label = false;
  bool step = false;
  bool update = false;
};

/// A stretch in which a host event is the innermost of its thread.
struct TraceSpan {
  double start_ms = 0;
  double end_ms = 0;
  std::uint32_t event = 0;
};

class Timeline {
 public:
  explicit Timeline(Trace& trace)
      : trace_(trace), host_names_(trace.words.size()), kernel_names_(trace.words.size()) {
    for (const auto* events : {&trace.kernels, &trace.host}) {
      for (const Event& event : *events) {
        start_ms_ = std::min(start_ms_, event.start_ms);
        end_ms_ = std::max(end_ms_, event.end_ms);
      }
    }
    nest_host_events();
  }

  [[nodiscard]] double span_ms() const { return end_ms_ - start_ms_; }

  [[nodiscard]] double start_ms() const { return start_ms_; }
  /// Of the kernels that `device_times` has seen.
  [[nodiscard]] const std::map<std::string, double>& unknown_kernel_ms() const {
    return unknown_ms_;
  }

  double steps() {
    double steps = 0;
    std::map<std::uint32_t, double> updates;
    double most_updates = 0;
    for (const Event& event : trace_.host) {
      steps += host_name(event).step ? 1 : 0;
      if (host_name(event).update) most_updates = std::max(most_updates, ++updates[event.name]);
    }
    return steps > 0 ? steps : most_updates;
  }

  RankTimes host_times() {
    std::vector<Claimant> claimants;
    for (const TraceSpan& span : spans_) {
      const Event& event = trace_.host[span.event];
      claimants.push_back({span.start_ms, span.end_ms, level_of(*event.category)});
    }
    const std::vector<double> claimed = claimed_times(claimants);
    RankTimes times;
    const auto tally = [&](const Event& event) -> Tally& {
      const HostName& name = host_name(event);
      const bool loading = event.category == Category::idle && !name.label;
      return times[*event.category].kernels[loading ? kLoader : name.meaning.name];
    };
    for (const Event& event : trace_.host) {
      if (event.category != Category::idle) ++tally(event).calls;
    }
    for (std::size_t i = 0; i < spans_.size(); ++i) {
      const Event& event = trace_.host[spans_[i].event];
      tally(event).add({0, claimed[i], spans_[i].end_ms - spans_[i].start_ms});
      times[*event.category].ms += claimed[i];
    }
    add_rest(times, times[Category::idle].kernels);
    return times;
  }

  /// `kernels` are one device's, by their start.
  RankTimes device_times(const std::vector<const Event*>& kernels) {
    std::vector<Claimant> claimants;
    claimants.reserve(kernels.size() + spans_.size());
    for (const Event* kernel : kernels)
      claimants.push_back({kernel->start_ms, kernel->end_ms, level_of(category_of(*kernel))});
    for (const TraceSpan& span : spans_) {
      const bool label = host_name(trace_.host[span.event]).label;
      claimants.push_back({span.start_ms, span.end_ms, label ? labelled : calling});
    }
    const std::vector<double> claimed = claimed_times(claimants);

    RankTimes times;
    std::set<std::pair<const Event*, const CategoryTime*>> launchers;
    for (std::size_t i = 0; i < kernels.size(); ++i) {
      const Event& kernel = *kernels[i];
      CategoryTime& part = times[category_of(kernel)];
      Tally tally{1, claimed[i], kernel.end_ms - kernel.start_ms, kernel.elements};
      part.ms += tally.ms;
      const std::string collective = collective_in(trace_.words[kernel.collective]);
      part.kernels[collective.empty() ? kernel_name(kernel).name : collective].add(tally);
      const Event* launcher = launcher_of(kernel);
      if (!kernel_name(kernel).recognised && category_of(kernel) == Category::other_compute &&
          (launcher == nullptr || !host_name(*launcher).meaning.recognised))
        unknown_ms_[kernel_name(kernel).name] += tally.own_ms;
      if (launcher == nullptr) continue;
      tally.calls = launchers.emplace(launcher, &part).second ? 1 : 0;
      part.operators[host_name(*launcher).meaning.name].add(tally);
    }
    CategoryTime& idle = times[Category::idle];
    for (std::size_t i = 0; i < spans_.size(); ++i) {
      const double ms = claimed[kernels.size() + i];
      if (ms <= 0) continue;
      idle.operators[activity(trace_.host[spans_[i].event])].add({0, ms, ms});
      idle.ms += ms;
    }
    add_rest(times, idle.operators);
    if (spans_.empty()) idle.operators.clear();
    add_gaps(kernels, idle.kernels);
    return times;
  }

 private:
  const HostName& host_name(const Event& event) {
    std::optional<HostName>& known = host_names_[event.name];
    if (known) return *known;
    const std::string& word = trace_.words[event.name];
    known = {operator_meaning(word), event.kind == EventKind::label || is_known_label(word),
             is_step_label(word), is_optimizer_label(word)};
    Meaning& meaning = known->meaning;
    if (meaning.category == Category::communication) known->label = false;
    if (meaning.category == Category::idle) meaning.name = kLoader;
    if (known->step) meaning.name = kOutside;
    return *known;
  }

  const Meaning& kernel_name(const Event& kernel) {
    std::optional<Meaning>& known = kernel_names_[kernel.name];
    if (known) return *known;
    const std::string& word = trace_.words[kernel.name];
    known = kernel.category ? Meaning{*kernel.category, true, word} : kernel_meaning(word);
    return *known;
  }

  [[nodiscard]] const Event* launcher_of(const Event& kernel) const {
    const auto found = std::ranges::lower_bound(links_, Link(kernel.link, 0));
    return found != links_.end() && found->first == kernel.link ? &trace_.host[found->second]
                                                                : nullptr;
  }

  /// The operator decides where the kernel's name says little.
  Category category_of(const Event& kernel) {
    const Meaning& own = kernel_name(kernel);
    const Event* launcher = launcher_of(kernel);
    if (launcher == nullptr || launcher->category == Category::idle) return own.category;
    const bool vague = !own.recognised || (own.category == Category::other_compute &&
                                           launcher->category == Category::optimizer);
    const bool in_attention =
        own.category == Category::matmul && launcher->category == Category::attention;
    return vague || in_attention ? *launcher->category : own.category;
  }

  std::string activity(const Event& event) {
    const HostName& name = host_name(event);
    if (name.label || event.kind == EventKind::runtime) return name.meaning.name;
    return event.category == Category::idle ? kLoader : kInOperators;
  }

  /// All that the data loader or the optimizer calls is theirs.
  Category host_category(const Event& event, const Event* parent) {
    const HostName& name = host_name(event);
    const Category own = name.meaning.category;
    if (parent != nullptr && own != Category::communication) {
      const HostName& outer = host_name(*parent);
      const bool loading = parent->category == Category::idle &&
                           (!outer.label || outer.meaning.category == Category::idle);
      if (loading || parent->category == Category::optimizer) return *parent->category;
    }
    return name.label && !name.update ? Category::idle : own;
  }

  void nest_host_events() {
    std::deque<Event>& events = trace_.host;
    std::sort(events.begin(), events.end(), [](const Event& a, const Event& b) {
      if (a.process != b.process) return a.process < b.process;
      if (a.thread != b.thread) return a.thread < b.thread;
      return a.start_ms != b.start_ms ? a.start_ms < b.start_ms : a.end_ms > b.end_ms;
    });
    std::vector<std::uint32_t> open;
    double now = 0;
    const auto run_until = [&](double time) {
      while (!open.empty()) {
        const double own_end = events[open.back()].end_ms;
        const double end = std::min(time, own_end);
        if (end > now) spans_.push_back({now, end, open.back()});
        now = std::max(now, end);
        if (own_end > time) return;
        open.pop_back();
      }
    };
    constexpr double kNever = std::numeric_limits<double>::infinity();
    for (std::uint32_t i = 0; i < events.size(); ++i) {
      Event& event = events[i];
      const bool same_thread =
          i > 0 && events[i - 1].process == event.process && events[i - 1].thread == event.thread;
      run_until(same_thread ? event.start_ms : kNever);
      now = event.start_ms;
      event.category = host_category(event, open.empty() ? nullptr : &events[open.back()]);
      open.push_back(i);
      if (event.link != 0 && event.kind != EventKind::runtime) links_.emplace_back(event.link, i);
    }
    run_until(kNever);
    std::ranges::sort(links_);
  }

  void add_rest(RankTimes& times, Tallies& activities) const {
    const double ms = std::max(0.0, span_ms() - times.sum_ms());
    times[Category::idle].ms += ms;
    activities[kOutside].add({0, ms, ms});
  }

  void add_gaps(const std::vector<const Event*>& kernels, Tallies& gaps) const {
    double busy_until = start_ms_;
    const auto idle_until = [&](double time) {
      const double ms = time - busy_until;
      if (ms > 0) gaps[ms < 1 ? "gaps under 1 ms" : "gaps of 1 ms or more"].add({1, ms, ms});
    };
    for (const Event* kernel : kernels) {
      idle_until(kernel->start_ms);
      busy_until = std::max(busy_until, kernel->end_ms);
    }
    idle_until(end_ms_);
  }

  using Link = std::pair<std::int64_t, std::uint32_t>;

  Trace& trace_;
  std::vector<std::optional<HostName>> host_names_;
  std::vector<std::optional<Meaning>> kernel_names_;
  std::deque<TraceSpan> spans_;
  std::vector<Link> links_;
  std::map<std::string, double> unknown_ms_;
  double start_ms_ = std::numeric_limits<double>::max();
  double end_ms_ = std::numeric_limits<double>::lowest();
};

void add_facts(Profile& profile, Trace& trace, int device) {
  const auto add = [&](Topic topic, const char* name, const std::string& value) {
    if (!value.empty()) profile.facts.push_back({topic, name, value});
  };
  std::string gpu = trace.about[fmt::format("deviceProperties.{}.name", device)];
  if (gpu.empty()) gpu = trace.about["deviceProperties.0.name"];
  if (profile.on_gpu) add(Topic::device, "GPU", gpu);
  for (const auto& [name, path] : {std::pair("CUDA runtime", "cuda_runtime_version"),
                                   std::pair("CUDA driver", "cuda_driver_version")}) {
    if (const int version = leading_number(trace.about[path], 0); version > 0)
      add(Topic::version, name, fmt::format("{}.{}", version / 1000, version % 1000 / 10));
  }
  add(Topic::version, "NCCL", trace.about["distributedInfo.nccl_version"]);
  add(Topic::transport, "collective library", trace.about["distributedInfo.backend"]);
  add(Topic::work, "ranks", trace.about["distributedInfo.world_size"]);
  // Each of these slows the host down.
  for (const char* option : {"with_stack", "record_shapes", "profile_memory"}) {
    if (trace.about[option] == "1")
      profile.facts.push_back({Topic::setting, fmt::format("profiler's {}", option), "on", true});
  }
  profile.world_size = leading_number(trace.about["distributedInfo.world_size"], 0);
}

}  // namespace

Profile trace_profile(Trace trace) {
  Timeline timeline(trace);
  Profile profile{.source = Source::trace,
                  .clock = "from start to end",
                  .total_ms = timeline.span_ms(),
                  .work = timeline.steps(),
                  .work_unit = "step",
                  .on_gpu = !trace.kernels.empty()};
  std::map<int, std::vector<const Event*>> devices;
  std::vector<double> ms_by_name(trace.words.size());
  for (const Event& kernel : trace.kernels) {
    devices[leading_number(trace.words[kernel.process], 0)].push_back(&kernel);
    ms_by_name[kernel.name] += kernel.end_ms - kernel.start_ms;
  }
  // A process often touches devices that it does not train on.
  const std::size_t fewest = devices.empty() ? 0 : trace.kernels.size() / devices.size() / 20;
  if (const std::size_t idle =
          std::erase_if(devices, [&](const auto& device) { return device.second.size() < fewest; });
      idle > 0) {
    profile.notes.push_back(
        fmt::format("{} of its devices run hardly any kernel, and are left out", idle));
  }
  const int rank = leading_number(trace.about["distributedInfo.rank"], -1);
  for (auto& [device, kernels] : devices) {
    std::ranges::sort(kernels, {}, &Event::start_ms);
    profile.ranks.push_back(timeline.device_times(kernels));
    profile.ranks.back().rank = device;
  }
  if (devices.empty()) profile.ranks.push_back(timeline.host_times());
  if (profile.ranks.size() == 1) profile.ranks.front().rank = rank;
  for (RankTimes& times : profile.ranks) times.host = trace.about["host_name"];

  profile.unknown_kernel_ms = timeline.unknown_kernel_ms();
  profile.start_ms = std::strtod(trace.about["baseTimeNanoseconds"].c_str(), nullptr) / 1e6 +
                     trace.origin_ms + timeline.start_ms();
  profile.process = trace.about["host_name"] + " " +
                    (trace.host.empty() ? "" : trace.words[trace.host.front().process]);
  for (const auto& device : devices) profile.process += fmt::format(" {}", device.first);

  if (trace.unknown_events > 0) {
    profile.notes.push_back(
        fmt::format("{} events of unknown categories, such as \"{}\", are left out",
                    trace.unknown_events, trace.unknown_category));
  }
  if (trace.untimed_events > 0) {
    profile.notes.push_back(
        fmt::format("{} events without a start and a duration are left out", trace.untimed_events));
  }
  add_facts(profile, trace, devices.empty() ? 0 : devices.begin()->first);
  if (profile.world_size == 0 && devices.size() > 1) profile.world_size = std::ssize(devices);
  std::map<std::string, double> kernel_ms;
  for (std::size_t i = 0; i < ms_by_name.size(); ++i) {
    if (ms_by_name[i] > 0) kernel_ms[trace.words[i]] = ms_by_name[i];
  }
  add_kernel_evidence(profile, kernel_ms);
  return profile;
}

}  // namespace parorch::compare
