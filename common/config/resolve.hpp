// From the keys that a user gave to a config that can run:
//   const Resolved run = resolve_config({{"model", "tiny"}, {"tp", 2}, {"ranks", 4}});
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>

#include "common/config/keys.hpp"

namespace parorch {

/// The names in a command's placeholders, with keys in place of their aliases.
struct Placeholders {
  std::set<std::string> values;      ///< {name}
  std::set<std::string> conditions;  ///< {name?text}
};

struct Resolved {
  Config config;
  ModelSpec model;
  std::string id;  ///< The record's: 16 hexadecimal digits.
  Json given;      ///< The keys that were not left to their defaults, normalized.
  /// Why `model` has only a name: a command may train a model that parorch cannot read.
  std::string model_problem;
  Placeholders placeholders;

  /// Whether the key says anything of this run. Its default does not of a command, unless the
  /// command has it as a placeholder.
  [[nodiscard]] bool uses(const std::string& key) const;
  /// Whether some placeholder of the command follows from the key.
  [[nodiscard]] bool command_follows(const std::string& key) const;
  /// Whether the command has the placeholder {name}, and so learns the value itself.
  [[nodiscard]] bool passes(const std::string& name) const {
    return placeholders.values.contains(name);
  }
  /// The key that a placeholder names, by an alias too; any other name, or one in params, as it is.
  [[nodiscard]] std::string placeholder_key(const std::string& name) const;
  [[nodiscard]] bool knows_batch() const { return uses("batch") || uses("global_batch"); }
  [[nodiscard]] bool knows_model() const { return model_problem.empty() && uses("model"); }
};

/// Fills in every default, even of an impossible layout. Throws InputError for an unknown key or
/// model, or a bad value. Paths become absolute.
Resolved resolve_defaults(const Json& keys, const Site& site = {});

/// Resolves many configs, and loads each of their models and stacks once.
class Resolver {
 public:
  /// As resolve_defaults, of keys that are normalized.
  Resolved resolve(Json keys, const Site& site);

 private:
  void find_model(Resolved& run);
  void find_stack(Config& config);

  std::map<std::string, ModelSpec> models_;
  std::map<std::string, std::shared_ptr<const Stack>> stacks_;
};

/// Why the layout cannot exist, with the nearest one that can; nothing if it is legal.
std::optional<std::string> layout_problem(const Config& config, const ModelSpec& model);

/// Likewise for a config that is to run. A command is held only to a model that it was given.
std::optional<std::string> layout_problem(const Resolved& run);

/// resolve_defaults, and an InputError for an impossible layout.
Resolved resolve_config(const Json& keys, const Site& site = {});

}  // namespace parorch
