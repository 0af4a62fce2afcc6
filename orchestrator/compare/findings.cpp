#include "orchestrator/compare/findings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <set>

#include "common/base/error.hpp"
#include "common/base/words.hpp"
#include "orchestrator/compare/ours.hpp"
#include "orchestrator/record/record_json.hpp"
#include "orchestrator/record/table.hpp"

namespace parorch::compare {
namespace {

using Pointers = std::vector<const TrainingRecord*>;
using Pair = std::pair<const TrainingRecord*, const TrainingRecord*>;

void show(Findings& findings, Comparison comparison) {
  findings.notes.insert(findings.notes.begin(), comparison.notes.begin(), comparison.notes.end());
  findings.verdict = comparison.verdict;
  findings.worst_change = findings.worst_change.value_or(comparison.change);
  findings.shown = std::move(comparison);
}

bool trains(const Json& record) { return !is_comm_record(record) && record.contains("model_size"); }

TrainingRecords trained(Records records) {
  std::erase_if(records, std::not_fn(trains));
  return training_records(std::move(records));
}

/// Something in which two records may agree, as text.
using Trait = std::function<std::string(const TrainingRecord&)>;

template <class Value>
Trait trait_of(Field<Value> TrainingRecord::*member) {
  return [member](const TrainingRecord& record) { return (record.*member).text(); };
}

/// The most telling first.
std::vector<Trait> config_traits() {
  std::vector<Trait> traits = {
      trait_of(&TrainingRecord::model_size), trait_of(&TrainingRecord::strategy),
      trait_of(&TrainingRecord::num_gpus), trait_of(&TrainingRecord::seq_len),
      trait_of(&TrainingRecord::batch_size)};
  for (const char* key :
       {"recompute", "offload", "micro_batch", "sequence_parallel", "virtual_stages", "params",
        "copies", "bucket_mb", "overlap", "graph", "seed", "dtype", "threads", "env", "routing",
        "capacity_factor", "shard_ranks", "recompute_layers"}) {
    traits.emplace_back(
        [key](const TrainingRecord& record) { return text_field(record.config, key); });
  }
  // A record from before the key ran 1F1B.
  traits.emplace_back([](const TrainingRecord& record) {
    const std::string schedule = text_field(record.config, "pipeline_schedule");
    return schedule.empty() ? "1f1b" : schedule;
  });
  return traits;
}

std::string key_of(const TrainingRecord& record, const std::vector<Trait>& traits) {
  std::string key;
  for (const Trait& trait : traits) key += trait(record) + "\n";
  return key;
}

/// The latest record of each config.
Pointers configs_of(const TrainingRecords& records, const char* side, Findings& findings) {
  Pointers configs;
  std::map<std::string, std::size_t> places;
  int repeated = 0;
  for (const TrainingRecord& record : records) {
    const std::string id = record.id.text();
    const auto [place, is_new] = places.try_emplace(id, configs.size());
    if (is_new || id.empty()) {
      configs.push_back(&record);
      continue;
    }
    ++repeated;
    const TrainingRecord*& kept = configs[place->second];
    if (kept->started.text() <= record.started.text()) kept = &record;
  }
  if (repeated > 0) {
    findings.notes.push_back(fmt::format(
        "{}: {} of its records are left out for a later one of the same config", side, repeated));
  }
  return configs;
}

/// By id, and then by ever less of the config, so that a sweep run again with one flag changed
/// still lines up. Only a key that is unique on both sides makes a pair. Takes the paired ones out.
std::vector<Pair> take_pairs(Pointers& a, Pointers& b) {
  std::vector<std::vector<Trait>> keys = {{trait_of(&TrainingRecord::id)}};
  std::vector<Trait> fields = config_traits();
  // One setting changed, then the size of the work as well.
  for (std::size_t i = fields.size(); i-- > 0;) {
    keys.push_back(fields);
    keys.back().erase(keys.back().begin() + static_cast<std::ptrdiff_t>(i));
    if (i < 2) keys.pop_back();
  }
  for (; fields.size() >= 2; fields.pop_back()) keys.push_back(fields);
  if (a.size() == 1 && b.size() == 1) keys.emplace_back();

  std::vector<Pair> pairs;
  for (const std::vector<Trait>& key : keys) {
    std::map<std::string, std::pair<Pointers, Pointers>> alike;
    for (const TrainingRecord* record : a) alike[key_of(*record, key)].first.push_back(record);
    for (const TrainingRecord* record : b) alike[key_of(*record, key)].second.push_back(record);
    std::set<const TrainingRecord*> taken;
    for (const auto& [text, sides] : alike) {
      if (text == "\n" || sides.first.size() != 1 || sides.second.size() != 1) continue;
      pairs.emplace_back(sides.first.front(), sides.second.front());
      taken.insert({sides.first.front(), sides.second.front()});
    }
    for (Pointers* side : {&a, &b})
      std::erase_if(*side, [&](const TrainingRecord* record) { return taken.contains(record); });
  }
  std::ranges::sort(pairs);
  return pairs;
}

std::vector<Pairing> compare_pairs(const std::vector<Pair>& pairs) {
  Records configs;
  for (const Pair& pair : pairs) configs.push_back(chosen_config(*pair.first));
  const std::vector<std::string> keys = distinguishing_keys(configs);
  std::vector<Pairing> pairings;
  for (const auto& [a, b] : pairs) {
    std::vector<std::string> name = {a->model_size.text(), layout_name(*a), keys[pairings.size()]};
    std::erase(name, "");
    Pairing& pairing =
        pairings.emplace_back(Pairing{joined(name, " "), a->status.text(), b->status.text()});
    auto first = record_profile(*a);
    auto second = record_profile(*b);
    if (first && second)
      pairing.comparison = compare_profiles(std::move(*first), std::move(*second));
  }
  return pairings;
}

/// What broke, and how many of the others changed.
std::string summary_of(const std::vector<Pair>& pairs, const std::vector<Pairing>& pairings) {
  std::array<int, 3> counts{};
  std::vector<std::string> sentences;
  for (std::size_t i = 0; i < pairings.size(); ++i) {
    const Pairing& pairing = pairings[i];
    if (const auto& timed = pairing.comparison) {
      ++counts.at(timed->tie ? 2 : timed->b_is_slower() ? 0 : 1);
    } else if (sentences.empty() && (pairing.broke() || pairings.size() == 1)) {
      const TrainingRecord& failed = pairing.b_status != "ok" ? *pairs[i].second : *pairs[i].first;
      const std::string error = failed.error.text();
      sentences.push_back(fmt::format("{} ended {} in A and {} in B: {}.", pairing.name,
                                      pairing.a_status, pairing.b_status,
                                      error.empty() ? "there is no time to compare" : error));
    }
  }
  if (pairings.size() > 1) {
    sentences.push_back(
        fmt::format("Of the configs timed in both, B is slower in {}, faster in {}, and within the "
                    "noise in {}.",
                    counts[0], counts[1], counts[2]));
  }
  return joined(sentences, " ");
}

void compare_training(Findings& findings, const TrainingRecords& a, const TrainingRecords& b) {
  Pointers of_a = configs_of(a, "A", findings);
  Pointers of_b = configs_of(b, "B", findings);
  const std::vector<Pair> pairs = take_pairs(of_a, of_b);
  if (pairs.empty()) {
    throw InputError(
        "the two have no model and layout in common; to compare two different configs, name their "
        "folders under runs/");
  }
  for (const auto& [side, left] : {std::pair("A", of_a.size()), std::pair("B", of_b.size())}) {
    if (left > 0)
      findings.notes.push_back(fmt::format("{}: {} of its configs have no match", side, left));
  }
  std::vector<Pairing> pairings = compare_pairs(pairs);
  const Pairing* chosen = nullptr;
  const auto weight = [](const Comparison& one) {
    return std::tuple(!one.tie, one.b_is_slower(), std::abs(one.change));
  };
  for (const Pairing& pairing : pairings) {
    findings.broken += pairing.broke() ? 1 : 0;
    if (!pairing.comparison) continue;
    findings.worst_change =
        std::max(findings.worst_change.value_or(-1), pairing.comparison->change);
    if (chosen == nullptr || weight(*pairing.comparison) > weight(*chosen->comparison))
      chosen = &pairing;
  }
  if (chosen != nullptr) show(findings, *chosen->comparison);
  if (chosen != nullptr && pairings.size() == 1) return;
  std::string& verdict = findings.verdict.text;
  if (chosen != nullptr)
    verdict = fmt::format(" The largest change is in {}. {}", chosen->name, verdict);
  if (chosen != nullptr && chosen->comparison->tie) verdict = " No cause stands out.";
  verdict.insert(0, summary_of(pairs, pairings));
  if (chosen != nullptr) findings.shown->a.name = chosen->name;
  findings.configs = std::move(pairings);
}

void compare_collectives(Findings& findings, const CollectiveRecords& a,
                         const CollectiveRecords& b) {
  std::set<std::string> passed;
  for (const CollectiveRecord& record : a) {
    if (record.collective.value() && record.status == Status::ok) passed.insert(record.id.text());
  }
  for (const CollectiveRecord& record : b) {
    if (record.status == Status::ok || !passed.contains(record.id.text())) continue;
    if (findings.broken++ > 0) continue;
    findings.notes.push_back(fmt::format("B: {} ended {}: {}", record.collective.text(),
                                         record.status.text(), record.error.text()));
  }
  auto profiles = collective_profiles(a, b);
  show(findings, compare_profiles(std::move(profiles.first), std::move(profiles.second)));
}

const char* kind_of(const Input& input) {
  if (const Profile* profile = std::get_if<Profile>(&input))
    return profile->source == Source::hardware ? "a hardware profile" : "a PyTorch profile";
  return std::ranges::any_of(std::get<Records>(input), trains) ? "training records"
                                                               : "records of collectives";
}

}  // namespace

Findings compare_paths(const std::string& a, const std::string& b, const Warn& warn) {
  if (a == "-" && b == "-") throw InputError("only one of A and B can be standard input");
  Findings findings{a, b};
  Input first = read_input(a, warn);
  Input second = read_input(b, warn);
  const auto has_collectives = [](const Input& input) {
    const Records* records = std::get_if<Records>(&input);
    return records != nullptr && std::ranges::any_of(*records, is_comm_record);
  };
  const bool collectives = has_collectives(first) && has_collectives(second);
  const std::string kind = kind_of(first);
  if (kind != kind_of(second) && !collectives) {
    throw InputError(fmt::format(
        "{} is {} and {} is {}; give two of a kind. parorch run --trace writes a trace of our step",
        a, kind, b, kind_of(second)));
  }
  if (std::holds_alternative<Profile>(first)) {
    for (const auto& [name, input] : {std::pair(&a, &first), std::pair(&b, &second)}) {
      if (!std::get<Profile>(*input).has_time())
        throw InputError(fmt::format("{} holds no time at all; profile a step or more", *name));
    }
    show(findings, compare_profiles(std::get<Profile>(std::move(first)),
                                    std::get<Profile>(std::move(second))));
  } else if (kind == kind_of(second) && std::ranges::any_of(std::get<Records>(first), trains)) {
    if (collectives) findings.notes.emplace_back("the records of collectives are left out");
    compare_training(findings, trained(std::get<Records>(std::move(first))),
                     trained(std::get<Records>(std::move(second))));
  } else {
    compare_collectives(findings, collective_records(std::get<Records>(std::move(first))),
                        collective_records(std::get<Records>(std::move(second))));
  }
  return findings;
}

}  // namespace parorch::compare
