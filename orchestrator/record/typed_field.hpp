// A typed field of a record. Stored records may come from another release, from
// parallelism-benchmark or from a damaged file, so a field may be null, absent or of another type.
// Whatever was stored is written back as it was.
#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "common/base/json.hpp"
#include "common/base/values.hpp"
#include "common/protocol/status.hpp"

namespace parorch {

/// Gives a field that is left out of the JSON, where an empty one is written as null.
struct Absent {};

/// `Value` is a bool, number, string, Status, vector of Field or Json, or a struct of fields.
template <class Value>
class Field {
 public:
  Field() = default;
  // Implicit, so that a writer assigns to a field as to a plain member.
  // NOLINTBEGIN(google-explicit-constructor)
  Field(Absent /*tag*/) : absent_(true) {}
  Field(Value value) : value_(std::move(value)) {}
  template <std::convertible_to<Value> Other>
  Field(std::optional<Other> value) : value_(std::move(value)) {}
  // NOLINTEND(google-explicit-constructor)

  /// Never fails: what is no `Value` is kept for json() and text().
  static Field from(Json json);
  [[nodiscard]] Json json() const;

  /// An empty value if there is none, so `record.step_ms->median` is safe, and null then.
  const Value& operator*() const {
    static const Value empty{};
    return value_ ? *value_ : empty;
  }
  const Value* operator->() const { return &**this; }
  /// Makes an empty value if there is none.
  Value& edit() {
    *this = Field(value_ ? std::move(*value_) : Value());
    return *value_;  // NOLINT(bugprone-unchecked-optional-access)
  }

  bool operator==(const Value& other) const { return value_ == other; }
  [[nodiscard]] bool is_absent() const { return absent_; }
  /// Also if it is absent, but not if it holds another type.
  [[nodiscard]] bool is_null() const { return !value_ && stored_.is_null(); }
  /// Whether it holds a value, and in the form in which parorch writes one.
  [[nodiscard]] bool is_well_formed() const { return value_ && stored_.is_null(); }
  [[nodiscard]] const std::optional<Value>& value() const { return value_; }

  /// Whichever kind of number was stored.
  [[nodiscard]] std::optional<double> number() const {
    if (stored_.is_number()) return stored_.get<double>();
    return value_ ? std::optional(static_cast<double>(*value_)) : std::nullopt;
  }
  /// For a person, whatever was stored; empty for null.
  [[nodiscard]] std::string text() const { return is_null() ? "" : plain_text(json()); }

 private:
  static constexpr bool kIsList = requires(Value list) { list.emplace_back(); };
  static constexpr bool kIsStruct = requires(Value object) { object.rest; };

  std::optional<Value> value_;
  Json stored_;  ///< Null unless `value_` would be written otherwise: "5" or 5 for 5.0.
  bool absent_ = false;
};

using Text = Field<std::string>;
using Number = Field<double>;
using Count = Field<std::int64_t>;
template <class Value>
using List = Field<std::vector<Field<Value>>>;
/// Its elements have the shape that their source gave them.
using OpenList = Field<std::vector<Json>>;

template <class Value>
List<Value> list_of_values(const std::vector<Value>& values) {
  return std::vector<Field<Value>>(values.begin(), values.end());
}

/// Of a record and the structs in it, for record_json.cpp alone.
template <class Struct>
Struct read_struct(Json object);
template <class Struct>
Json write_struct(const Struct& fields);

template <class Value>
Field<Value> Field<Value>::from(Json json) {
  Field field;
  if (json.is_null()) return field;
  if constexpr (kIsStruct) {
    if (json.is_object()) return read_struct<Value>(std::move(json));
  } else if constexpr (kIsList) {
    // A lone value counts as a list of one, and an object as the list of its values.
    if (!json.is_array()) field.stored_ = json;
    Value& list = field.value_.emplace();
    list.reserve(json.size());
    for (Json& element : json) {
      if constexpr (std::same_as<Value, std::vector<Json>>) {
        list.push_back(std::move(element));
      } else {
        list.push_back(Value::value_type::from(std::move(element)));
      }
    }
    return field;
  } else if constexpr (std::same_as<Value, Status>) {
    if (json.is_string()) field.value_ = parse_status(json.get_ref<const std::string&>());
    if (field.value_ && json == status_name(*field.value_)) return field;
  } else if constexpr (std::same_as<Value, std::string>) {
    if (json.is_string()) return std::move(json.get_ref<std::string&>());
  } else if constexpr (std::same_as<Value, bool>) {
    if (json.is_boolean()) return json.get<bool>();
  } else if constexpr (std::same_as<Value, double>) {
    if (json.is_number_float()) return json.get<double>();
    if (json.is_number()) field.value_ = json.get<double>();
  } else {
    const bool too_large =
        json.is_number_unsigned() &&
        json.get<std::uint64_t>() > std::uint64_t{std::numeric_limits<Value>::max()};
    if (json.is_number_integer() && !too_large) return json.get<Value>();
  }
  field.stored_ = std::move(json);
  return field;
}

template <class Value>
Json Field<Value>::json() const {
  if (!value_ || !stored_.is_null()) return stored_;
  if constexpr (kIsStruct) {
    return write_struct(*value_);
  } else if constexpr (kIsList && !std::same_as<Value, std::vector<Json>>) {
    Json list = Json::array();
    for (const auto& element : *value_) list.push_back(element.json());
    return list;
  } else if constexpr (std::same_as<Value, Status>) {
    return status_name(*value_);
  } else {
    return Json(*value_);
  }
}

}  // namespace parorch
