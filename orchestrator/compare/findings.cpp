#include "orchestrator/compare/findings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "common/base/error.hpp"
#include "common/base/words.hpp"
#include "orchestrator/compare/ours.hpp"
#include "orchestrator/record/table.hpp"

namespace parorch::compare {
namespace {

using Pointers = std::vector<const Json*>;
using Pair = std::pair<const Json*, const Json*>;

void show(Findings& findings, Comparison comparison) {
  findings.notes.insert(findings.notes.begin(), comparison.notes.begin(), comparison.notes.end());
  findings.verdict = comparison.verdict;
  findings.worst_change = findings.worst_change.value_or(comparison.change);
  findings.shown = std::move(comparison);
}

bool trains(const Json& record) { return !is_comm_record(record) && record.contains("model_size"); }

std::string key_of(const Json& record, const std::vector<const char*>& fields) {
  std::string key;
  for (const char* name : fields) key += text_field(record, name) + "\n";
  return key;
}

/// The latest record of each config.
Pointers configs_of(const Records& records, const char* side, Findings& findings) {
  Pointers configs;
  std::map<std::string, std::size_t> places;
  int repeated = 0;
  for (const Json& record : records) {
    if (!trains(record)) continue;
    const std::string id = text_field(record, "id");
    const auto [place, is_new] = places.try_emplace(id, configs.size());
    if (is_new || id.empty()) {
      configs.push_back(&record);
      continue;
    }
    ++repeated;
    const Json*& kept = configs[place->second];
    if (text_field(*kept, "started") <= text_field(record, "started")) kept = &record;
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
  std::vector<std::vector<const char*>> keys = {{"id"}};
  std::vector<const char*> fields = {"model_size",
                                     "strategy",
                                     "num_gpus",
                                     "seq_len",
                                     "batch_size",
                                     "config.recompute",
                                     "config.offload",
                                     "config.micro_batch",
                                     "config.sequence_parallel",
                                     "config.virtual_stages",
                                     "config.params",
                                     "config.copies",
                                     "config.bucket_mb",
                                     "config.overlap",
                                     "config.graph",
                                     "config.seed",
                                     "config.dtype",
                                     "config.threads",
                                     "config.env"};
  // One setting changed, then the size of the work as well.
  for (std::size_t i = fields.size(); i-- > 0;) {
    keys.push_back(fields);
    keys.back().erase(keys.back().begin() + static_cast<std::ptrdiff_t>(i));
    if (i < 2) keys.pop_back();
  }
  for (; fields.size() >= 2; fields.pop_back()) keys.push_back(fields);
  if (a.size() == 1 && b.size() == 1) keys.emplace_back();

  std::vector<Pair> pairs;
  for (const std::vector<const char*>& key : keys) {
    std::map<std::string, std::pair<Pointers, Pointers>> alike;
    for (const Json* record : a) alike[key_of(*record, key)].first.push_back(record);
    for (const Json* record : b) alike[key_of(*record, key)].second.push_back(record);
    std::set<const Json*> taken;
    for (const auto& [text, sides] : alike) {
      if (text == "\n" || sides.first.size() != 1 || sides.second.size() != 1) continue;
      pairs.emplace_back(sides.first.front(), sides.second.front());
      taken.insert({sides.first.front(), sides.second.front()});
    }
    for (Pointers* side : {&a, &b})
      std::erase_if(*side, [&](const Json* record) { return taken.contains(record); });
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
    std::vector<std::string> name = {text_field(*a, "model_size"), layout_name(*a),
                                     keys[pairings.size()]};
    std::erase(name, "");
    Pairing& pairing = pairings.emplace_back(
        Pairing{joined(name, " "), text_field(*a, "status"), text_field(*b, "status")});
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
      const Json& failed = pairing.b_status != "ok" ? *pairs[i].second : *pairs[i].first;
      const std::string error = text_field(failed, "error");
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

void compare_training(Findings& findings, const Records& a, const Records& b) {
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

void compare_collectives(Findings& findings, const Records& a, const Records& b) {
  std::set<std::string> passed;
  for (const Json& record : a) {
    if (is_comm_record(record) && has_status(record, Status::ok))
      passed.insert(text_field(record, "id"));
  }
  for (const Json& record : b) {
    if (has_status(record, Status::ok) || !passed.contains(text_field(record, "id"))) continue;
    if (findings.broken++ > 0) continue;
    findings.notes.push_back(fmt::format("B: {} ended {}: {}", text_field(record, "collective"),
                                         text_field(record, "status"),
                                         text_field(record, "error")));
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
    compare_training(findings, std::get<Records>(first), std::get<Records>(second));
  } else {
    compare_collectives(findings, std::get<Records>(first), std::get<Records>(second));
  }
  return findings;
}

}  // namespace parorch::compare
