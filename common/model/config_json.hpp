// One object of a Hugging Face config.json, in which null means the same as absent. Every reader
// throws an InputError that starts with the option's name.
#pragma once

#include <nlohmann/json.hpp>
#include <vector>

#include "common/base/activation.hpp"
#include "common/base/json.hpp"

namespace parorch {

class ConfigJson {
 public:
  explicit ConfigJson(const Json& json) : json_(json) {}

  [[nodiscard]] const Json& json() const { return json_; }
  [[nodiscard]] bool has(const char* name) const;
  [[nodiscard]] int count(const char* name, int usual, int least = 1) const;
  /// Of an option that the family has a default for.
  [[nodiscard]] int count(const char* name) const { return count(name, 1); }
  /// A row of a table, which like Python's may count from the end; -1 if absent.
  [[nodiscard]] int row(const char* name, int rows) const;
  [[nodiscard]] double number(const char* name, double usual) const;
  [[nodiscard]] bool flag(const char* name, bool usual) const;
  /// Exactly `size` numbers above 0.
  [[nodiscard]] std::vector<double> numbers(const char* name, std::size_t size) const;
  /// A list with an entry for each layer, and perhaps more.
  [[nodiscard]] const Json& by_layer(const char* name, int layers) const;
  [[nodiscard]] Activation activation(const char* name) const;

  /// Refuses the option unless it is absent or has one of the values that we compute.
  void require(const char* name, const std::vector<Json>& computed) const;

 private:
  template <class Value, class Reader>
  [[nodiscard]] Value read(const char* name, const Value& usual, Reader reader) const;

  const Json& json_;
};

void require_multiple(int whole, const char* whole_name, int part, const char* part_name);

}  // namespace parorch
