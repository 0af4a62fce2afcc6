// One object of a Hugging Face config.json, in which null means the same as absent. Every reader
// throws an InputError that starts with the option's name.
#pragma once

#include <nlohmann/json.hpp>
#include <vector>

#include "common/base/json.hpp"

namespace parorch {

class ConfigJson {
 public:
  explicit ConfigJson(const Json& json) : json_(json) {}

  [[nodiscard]] const Json& json() const { return json_; }
  [[nodiscard]] bool has(const char* name) const;
  [[nodiscard]] int count(const char* name, int usual) const;
  /// A row of a table, which like Python's may count from the end; -1 if absent.
  [[nodiscard]] int row(const char* name, int rows) const;
  [[nodiscard]] double number(const char* name, double usual) const;
  [[nodiscard]] bool flag(const char* name, bool usual) const;

  /// Refuses the option unless it is absent or has one of the values that we compute.
  void require(const char* name, const std::vector<Json>& computed) const;

 private:
  template <class Value, class Reader>
  [[nodiscard]] Value read(const char* name, Value usual, Reader reader) const;

  const Json& json_;
};

void require_multiple(int whole, const char* whole_name, int part, const char* part_name);

}  // namespace parorch
