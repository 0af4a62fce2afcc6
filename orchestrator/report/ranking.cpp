#include "orchestrator/report/ranking.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/base/error.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/plan/layouts.hpp"
#include "orchestrator/record/record_json.hpp"
#include "orchestrator/record/secrets.hpp"
#include "orchestrator/record/table.hpp"
#include "orchestrator/run/forecast.hpp"

namespace parorch::report {
namespace {

using Words = std::vector<std::string>;
using TrainingRuns = std::vector<const TrainingRecord*>;

/// Steady steps hide what changes from run to run, so no speed counts as surer than this.
constexpr double kLeastNoise = 0.005;
/// For a speed that was taken only once.
constexpr double kAssumedNoise = 0.015;

bool is_finetune(const TrainingRecord& record) { return !record.finetune.is_null(); }

/// A projected config that failed has no `projection`, but a prediction from the same profile.
std::string projecting_profile(const TrainingRecord& record) {
  if (record.timing != "projected") return "";
  return (record.projection.is_null() ? record.prediction->hardware : record.projection->hardware)
      .text();
}

std::string work_key(const TrainingRecord& record) {
  return fmt::format("{}\n{}\n{}\n{} {}", record.model_size.text(),
                     text_field(record.config, "model"), record.seq_len.text(),
                     global_batch(record), is_approximate(record));
}

/// In the order in which the keys first come up.
template <class KeyOf>
std::vector<TrainingRuns> grouped(const TrainingRuns& records, KeyOf key_of) {
  std::vector<TrainingRuns> groups;
  std::map<std::string, std::size_t> places;
  for (const TrainingRecord* record : records) {
    const std::size_t place = places.emplace(key_of(*record), groups.size()).first->second;
    if (place == groups.size()) groups.emplace_back();
    groups[place].push_back(record);
  }
  return groups;
}

/// The records of each ranking group. An invalid record has no machine, so it joins the first
/// ranking group that did its work.
std::vector<TrainingRuns> members_by_group(const TrainingRecords& records) {
  TrainingRuns ran;
  TrainingRuns invalid;
  for (const TrainingRecord& record : records) {
    (record.status == Status::invalid ? invalid : ran).push_back(&record);
  }
  std::vector<TrainingRuns> groups = grouped(ran, [](const TrainingRecord& record) {
    return fmt::format("{}\n{}\n{}\n{}", machine_kind(record.gpu.text(), record.machine),
                       record.timing.text(), projecting_profile(record), is_approximate(record));
  });
  std::ranges::stable_sort(groups, {}, [](const TrainingRuns& members) {
    const TrainingRecord& first = *members.front();
    const Words order = {"measured", "projected", "", "shared"};
    return std::tuple(std::ranges::find(order, first.timing.text()) - order.begin(),
                      first.gpu.is_null(), is_approximate(first), -std::ssize(members));
  });
  std::map<std::string, std::size_t> homes;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    for (const TrainingRecord* record : groups[i]) homes.emplace(work_key(*record), i);
  }
  for (const TrainingRecord* record : invalid) {
    auto home = homes.find(work_key(*record));
    if (home == homes.end())
      home = homes.emplace(is_approximate(*record) ? "zenflow" : "exact", groups.size()).first;
    if (home->second == groups.size()) groups.emplace_back();
    groups[home->second].push_back(record);
  }
  return groups;
}

double noise(const Spread& speed) { return speed.known ? kLeastNoise : kAssumedNoise; }

bool ties(const Spread& faster, const Spread& slower) {
  return std::max(slower.high, slower.median * (1 + noise(slower))) >=
         std::min(faster.low, faster.median * (1 - noise(faster)));
}

std::vector<Entry> ranked_entries(const TrainingRuns& members, Rate rate) {
  const auto config_key = [](const TrainingRecord& record) {
    // Without an id, nothing says that two records are of one config.
    if (!record.id.value()) return json_text(record_json(record));
    return joined(
        {record.id.text(), record.strategy.text(), record.engine.text(), record.status.text(),
         record.error.text(), record.inputs.text(), text_field(record.config, "threads"),
         text_field(record.machine, "nccl_settings")},
        "\n");
  };
  std::vector<Entry> entries;
  for (TrainingRuns& runs : grouped(members, config_key)) {
    std::ranges::stable_sort(runs, {},
                             [&](const TrainingRecord* record) { return rate_of(*record, rate); });
    entries.push_back({.records = runs, .speed = speed_of(runs, rate)});
  }
  std::ranges::stable_sort(entries, std::greater(), [](const Entry& entry) {
    return std::pair(entry.speed.value_or(Spread()).median,
                     entry.record().status != Status::invalid);
  });
  const std::optional<Spread> best = entries.front().speed;
  for (Entry& entry : entries) {
    if (!best || !entry.speed) break;
    entry.ratio = entry.speed->times(1 / best->median);
    if (&entry != &entries.front() && ties(*best, *entry.speed))
      entry.tie = entries.front().tie = true;
  }
  return entries;
}

/// The text that `text_of` gives for all entries' records; nothing if they differ.
template <class TextOf>
std::optional<std::string> common_value(const Block& block, TextOf text_of) {
  std::string value = text_of(block.entries.front().record());
  for (const Entry& entry : block.entries) {
    if (text_of(entry.record()) != value) return std::nullopt;
  }
  return value;
}

std::optional<std::string> common_key(const Block& block, const char* key) {
  return common_value(block,
                      [&](const TrainingRecord& record) { return text_field(record.config, key); });
}

std::string settings_of(const Block& block) {
  Words engines;
  for (const Entry& entry : block.entries) {
    const std::string engine = engine_of(entry.record());
    if (std::ranges::count(engines, engine) == 0) engines.push_back(engine);
  }
  Words parts = {"engine " + joined(engines, " or ")};
  const auto ranks_of = [](const TrainingRecord& record) { return record.num_gpus.text(); };
  if (const std::string ranks = common_value(block, ranks_of).value_or(""); !ranks.empty())
    parts.push_back(ranks + (ranks == "1" ? " rank" : " ranks"));
  const auto chosen = [&](const char* key) {
    return std::ranges::any_of(block.entries,
                               [&](const Entry& entry) { return chose_key(entry.record(), key); });
  };
  if (const std::string dtype = common_key(block, "dtype").value_or("");
      !dtype.empty() && chosen("dtype"))
    parts.push_back(dtype);
  const std::string recompute = common_key(block, "recompute").value_or("none unless named");
  if (chosen("recompute"))
    parts.push_back("recompute " + (recompute.empty() ? "not recorded" : recompute));
  if (const std::string offload = common_key(block, "offload").value_or("");
      !offload.empty() && offload != "none")
    parts.push_back("offload " + offload);
  return joined(parts);
}

void choose_headline(Block& block) {
  const TrainingRecord& first = block.entries.front().record();
  if (first.timing == "shared" || field(first.config, "backend") == "cpu")
    block.rank_unit = "tokens/s/rank";
  block.headline_unit = block.unit;
  block.headline_factor = block.unit_factor;
  const double seq = first.seq_len.number().value_or(0);
  const double ranks = first.num_gpus.number().value_or(0);
  const auto ranks_of = [](const TrainingRecord& record) { return record.num_gpus.text(); };
  if (block.rate != Rate::samples || seq <= 0 || ranks < 1 || !common_value(block, ranks_of))
    return;
  block.headline_unit = block.rank_unit;
  block.headline_factor = seq / ranks;
}

Block block_of(const TrainingRuns& members) {
  const TrainingRecord& first = *members.front();
  const bool commands = std::ranges::all_of(members, [](auto* each) { return is_command(*each); });
  const Rate rate = commands && first.batch_size.is_null() ? Rate::steps : Rate::samples;
  Block block{
      .model = first.model_size.text(), .entries = ranked_entries(members, rate), .rate = rate};
  if (rate == Rate::steps) {
    block.unit = "steps/s";
  } else if (const auto seq = first.seq_len.number(); seq && commands) {
    block.unit = "tokens/s";
    block.unit_factor = *seq;
  }
  const auto fastest = std::ranges::max_element(block.entries, {}, [](const Entry& entry) {
    return entry.ratio_if_accumulated().value_or(entry.ratio.value_or(Spread()).median);
  });
  block.fastest_if_accumulated = fastest - block.entries.begin();
  choose_headline(block);
  if (block.model.empty()) block.model = "command";
  Words work;
  if (!first.batch_size.is_null())
    work.push_back(fmt::format("global batch {}", global_batch(first)));
  if (!first.seq_len.is_null()) work.push_back("seq " + first.seq_len.text());
  block.work = joined(work);
  block.settings = settings_of(block);
  block.offloads = std::ranges::any_of(block.entries, [](const Entry& entry) {
    const Json& offload = field(entry.record().config, "offload");
    return offload.is_string() && offload != "none";
  });
  return block;
}

/// The keys in which two entries of some block differ.
std::set<std::string> contested_keys(const RankingGroup& group) {
  std::set<std::string> keys;
  for (const Block& block : group.blocks) {
    const Json& first = block.entries.front().record().config;
    for (const Entry& entry : block.entries) {
      const Json& config = entry.record().config;
      for (const Key& key : config_keys()) {
        if (field(config, key.name) != field(first, key.name)) keys.insert(key.name);
      }
    }
  }
  return keys;
}

void name_entries(RankingGroup& group) {
  std::set<std::string> keys = contested_keys(group);
  keys.insert({"batch", "command"});
  Records configs;
  bool several_engines = false;
  for (const Block& block : group.blocks) {
    several_engines = several_engines || !common_value(block, [](const TrainingRecord& record) {
                        return record.engine.text();
                      });
    for (const Entry& entry : block.entries) {
      Json& config = configs.emplace_back(Json::object());
      const Json chosen = chosen_config(entry.record());
      for (const std::string& key : keys) config[key] = field(chosen, key);
    }
  }
  const Words differences = distinguishing_keys(configs);
  auto difference = differences.begin();
  for (Block& block : group.blocks) {
    std::map<std::string, int> uses;
    for (Entry& entry : block.entries) {
      // An older record does not say whether its strategy was given, but one that varies was.
      const bool swept = keys.contains("strategy") && entry.record().given_keys.is_null();
      entry.name = swept ? entry.record().strategy.text() : layout_name(entry.record());
      if (is_finetune(entry.record())) entry.name += " fine-tune";
      if (several_engines) entry.name += " (" + engine_of(entry.record()) + ")";
      if (const std::string& words = *difference++; !words.empty()) entry.name += " " + words;
      if (const int use = ++uses[entry.name]; use > 1) entry.name += fmt::format(" #{}", use);
    }
  }
}

std::string caveat_of(const TrainingRecord& record) {
  Words parts;
  if (record.timing == "shared")
    parts.emplace_back("Ranks shared a GPU or cores, so these times say little of real speed.");
  if (record.timing == "projected") {
    const std::string profile = projecting_profile(record);
    parts.push_back(fmt::format(
        "Computation was timed on one device, and communication is modelled from {} profile.",
        profile.empty() ? "a hardware" : "the " + profile));
  }
  if (is_approximate(record))
    parts.emplace_back("ZenFlow changes the mathematics, so it is ranked by itself.");
  return joined(parts, " ");
}

RankingGroup ranking_group_of(const TrainingRuns& members) {
  const TrainingRecord& first = *members.front();
  RankingGroup group{device_of(first.machine, first.gpu.text()), first.timing.text(),
                     caveat_of(first), is_approximate(first)};
  std::vector<TrainingRuns> works = grouped(members, work_key);
  std::ranges::stable_sort(works, {}, [](const TrainingRuns& work) {
    const TrainingRecord& record = *work.front();
    return std::tuple(parameters_of(record), record.model_size.text(), record.seq_len.number(),
                      global_batch(record));
  });
  for (const TrainingRuns& work : works) group.blocks.push_back(block_of(work));
  name_entries(group);
  return group;
}

/// Equal hardware under other libraries, or another build, is another kind of machine.
void tell_apart(std::vector<RankingGroup>& groups, const std::vector<TrainingRuns>& members) {
  std::map<std::string, std::set<std::string>> kinds;
  for (std::size_t i = 0; i < groups.size(); ++i)
    kinds[groups[i].title()].insert(text_field(members[i].front()->machine, "kind"));
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const TrainingRecord& first = *members[i].front();
    const std::string kind = text_field(first.machine, "kind");
    if (!kind.empty() && kinds[groups[i].title()].size() > 1)
      groups[i].machine += fmt::format(" (kind {:.6})", kind);
  }
}

/// The keys that are off their defaults. Throws InputError.
Json given_keys(const TrainingRecord& record) {
  const Config config = record.config.get<Config>();
  const Json nothing = Json::object();
  const ModelSpec model{.positions = Config().seq};
  const double cores = number_field(record.machine, "usable_cores").value_or(1);
  const Site site{.gpus = 1, .cores = static_cast<int>(std::clamp(cores, 1.0, 1e6))};
  Json keys = Json::object();
  for (const Key& key : config_keys()) {
    if (key.in_id == InId::never || (key.name != "ranks" && !chose_key(record, key.name))) continue;
    Config usual = key.set_default == nullptr ? Config() : config;
    if (key.set_default != nullptr) key.set_default(usual, {nothing, model, site});
    const bool always =
        is_command(record) || key.name == "model" || key.name == "ranks" || key.name == "strategy";
    const Json value = key.codec.write(config);
    if (always || value != key.codec.write(usual)) keys[key.name] = value;
  }
  if (keys.contains("global_batch")) keys.erase("batch");
  // With experts its default follows whether the model has weights, which a record does not say.
  if (!is_command(record) && record.active_parameters.number() &&
      record.active_parameters.number() < record.parameters.number())
    keys["routing"] = field(record.config, "routing");
  return keys;
}

}  // namespace

std::string Entry::outcome() const {
  return record().status.text() +
         (record().failure->phase == kPredictedPhase ? " (predicted)" : "");
}

Words Entry::hosts() const {
  std::set<std::string> names;
  for (const TrainingRecord* run : records) {
    for (const std::string& host : hosts_of(run->machine)) names.insert(host);
  }
  return {names.begin(), names.end()};
}

std::optional<double> Entry::ratio_if_accumulated() const {
  const Json& passes = field(record().figures, "backward_passes");
  const auto expected = record().num_microbatches.number();
  if (!ratio || !expected || !passes.is_array() || passes.empty() || !passes[0].is_number())
    return std::nullopt;
  return ratio->median * passes[0].get<double>() / *expected;
}

std::optional<double> Block::tokens_per_rank(const Entry& entry) const {
  const double seq = entry.record().seq_len.number().value_or(0);
  const double ranks = entry.record().num_gpus.number().value_or(0);
  if (!entry.speed || rate != Rate::samples || seq <= 0 || ranks < 1) return std::nullopt;
  return entry.speed->median * seq / ranks;
}

std::string Block::margin() const {
  constexpr std::size_t kMostNamed = 3;
  const auto memory = [](const Entry& entry) { return peak_memory_gb(entry.record()).value_or(0); };
  const Entry& best = entries.front();
  if (entries.size() == 1) return "the only layout tried";
  if (winner() == nullptr)
    return entries[fastest_if_accumulated].name +
           " is faster if each of its backward passes took the size it was given";
  const std::optional<Spread>& next = entries[1].ratio;
  if (!next) return "the only layout that ran";
  if (!best.tie) return fmt::format("{:.2f}x as fast as {}", 1 / next->median, entries[1].name);
  Words tied;
  const Entry* leanest = &best;
  for (const Entry& entry : entries) {
    if (!entry.tie || &entry == &best) continue;
    tied.push_back(entry.name);
    if (memory(entry) > 0 && memory(entry) < memory(*leanest)) leanest = &entry;
  }
  std::string text =
      "in a tie with " +
      (tied.size() > kMostNamed ? fmt::format("{} other layouts", tied.size()) : joined(tied));
  if (memory(*leanest) < 0.9 * memory(best)) {
    text += fmt::format("; {} needs {:.0f}% less memory", leanest->name,
                        100 * (1 - memory(*leanest) / memory(best)));
  }
  return text;
}

std::string RankingGroup::title() const {
  Words parts = {machine.empty() ? "no machine" : machine};
  if (!timing.empty()) parts.push_back("timing " + timing);
  if (zenflow) parts.emplace_back("ZenFlow (not exact AdamW)");
  return joined(parts);
}

std::vector<RankingGroup> rank(const TrainingRecords& records) {
  const std::vector<TrainingRuns> members = members_by_group(records);
  std::vector<RankingGroup> groups;
  for (const TrainingRuns& some : members) groups.push_back(ranking_group_of(some));
  tell_apart(groups, members);
  return groups;
}

/// parallelism-benchmark gives the size only in the name.
double parameters_of(const TrainingRecord& record) {
  const std::string name = record.model_size.text();
  const double named = std::max(0.0, std::strtod(name.c_str(), nullptr));
  return record.parameters.number().value_or(named * (name.ends_with('B') ? 1e9 : 1e6));
}

double global_batch(const TrainingRecord& record) {
  const double by_rank =
      record.batch_size.number().value_or(0) * record.num_gpus.number().value_or(0);
  const double configured = number_field(record.config, "global_batch").value_or(by_rank);
  // An outside program may report a batch other than its config's.
  const Json& batch = field(record.config, "batch");
  return batch.is_null() || batch == record.batch_size.json() ? configured : by_rank;
}

std::string engine_of(const TrainingRecord& record) {
  return record.engine.is_absent() ? "parallelism-benchmark" : record.engine.text();
}

Words hosts_of(const Json& machine) {
  Words hosts;
  for (const Json& host : field(machine, "hosts")) hosts.push_back(plain_text(host));
  return hosts;
}

std::string device_of(const Json& machine, const std::string& gpu) {
  for (const Json& device : field(machine, "devices")) {
    if (const Json& name = field(device, "name"); name.is_string()) return name;
  }
  return machine_name(gpu, machine);
}

std::string command_of(const Entry& entry) {
  const TrainingRecord& record = entry.record();
  if (!record.config.is_object() || is_finetune(record)) return "";
  try {
    return "parorch run " + flags_of(without_secrets(given_keys(record)));
  } catch (const InputError&) {
    return "";
  }
}

}  // namespace parorch::report
