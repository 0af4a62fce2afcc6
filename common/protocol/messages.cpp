#include "common/protocol/messages.hpp"

#include <array>
#include <cmath>
#include <cstdlib>
#include <stdexcept>

#include "common/base/json_file.hpp"
#include "common/base/loose_json.hpp"

namespace parorch::protocol {
namespace {

constexpr std::array<std::string_view, std::variant_size_v<Message>> kTypes = {
    "hello", "put", "get", "progress", "step", "report", "error", "finished", "status"};

/// Calls `field(name, member)` for each member, which serves both directions.
template <class Body, class Field>
void each_field(Body& body, [[maybe_unused]] Field field) {
  using Type = std::remove_const_t<Body>;
  if constexpr (std::is_same_v<Type, Hello>) {
    field("rank", body.rank);
    field("world_size", body.world_size);
    field("role", body.role);
  } else if constexpr (std::is_same_v<Type, Put>) {
    field("key", body.key);
    field("value", body.value);
  } else if constexpr (std::is_same_v<Type, Get>) {
    field("key", body.key);
  } else if constexpr (std::is_same_v<Type, Progress>) {
    field("phase", body.phase);
    field("step", body.step);
    field("ticks", body.ticks);
    field("waiting", body.waiting);
    field("where", body.where);
  } else if constexpr (std::is_same_v<Type, Step>) {
    field("step", body.step);
    field("ms", body.ms);
    field("loss", body.loss);
    field("grad_norm", body.grad_norm);
  } else if constexpr (std::is_same_v<Type, Report>) {
    field("figures", body.figures);
  } else if constexpr (std::is_same_v<Type, WaitStatus>) {
    field("wait_status", body.wait_status);
    field("stopped", body.stopped);
    field("wrapped", body.wrapped);
  } else if constexpr (std::is_same_v<Type, Error>) {
    field("status", body.status);
    field("message", body.message);
    field("hint", body.hint);
    field("victim", body.victim);
    field("shared", body.shared);
  }
}

template <class T>
Json write_field(const T& value) {
  return value;
}

Json write_field(Status status) { return status_name(status); }

Json write_field(const std::optional<double>& value) {
  if (!value) return nullptr;
  if (std::isfinite(*value)) return *value;
  return std::isnan(*value) ? "nan" : "inf";
}

template <class T>
void read_field(const Json& json, T& value) {
  value = json.get<T>();
}

void read_field(const Json& json, Status& status) {
  const auto parsed = parse_status(json.get<std::string>());
  if (!parsed) throw std::invalid_argument("unknown status");
  status = *parsed;
}

void read_field(const Json& json, std::optional<double>& value) {
  value = json.is_string() ? std::stod(json.get<std::string>()) : json.get<double>();
}

template <std::size_t Index = 0>
std::optional<Message> read_message(std::string_view type, const Json& json) {
  if constexpr (Index == kTypes.size()) {
    return std::nullopt;
  } else {
    if (type != kTypes[Index]) return read_message<Index + 1>(type, json);
    std::variant_alternative_t<Index, Message> body;
    each_field(body, [&](const char* name, auto& member) {
      const auto found = json.find(name);
      if (found != json.end() && !found->is_null()) read_field(*found, member);
    });
    return body;
  }
}

}  // namespace

std::string encode(const Message& message) {
  Json json = {{"type", kTypes.at(message.index())}};
  const auto add = [&](const char* name, const auto& member) { json[name] = write_field(member); };
  std::visit([&](const auto& body) { each_field(body, add); }, message);
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

std::optional<Message> decode(std::string_view line) {
  try {
    const Json json = parse_strict_json(plain_json(line, PythonNumbers::strings));
    return read_message(json.at("type").get<std::string>(), json);
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace parorch::protocol
