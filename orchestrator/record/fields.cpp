#include "orchestrator/record/fields.hpp"

#include "common/base/values.hpp"

namespace parorch {

const Json& field(const Json& record, std::string_view path) {
  static const Json missing;
  const Json* value = &record;
  for (std::size_t start = 0; start <= path.size();) {
    const std::size_t dot = std::min(path.find('.', start), path.size());
    const auto found = value->find(std::string(path.substr(start, dot - start)));
    if (found == value->end()) return missing;
    value = &*found;
    start = dot + 1;
  }
  return *value;
}

std::string text_field(const Json& record, std::string_view path) {
  const Json& value = field(record, path);
  return value.is_null() ? "" : plain_text(value);
}

std::optional<double> number_field(const Json& record, std::string_view path) {
  const Json& value = field(record, path);
  if (!value.is_number()) return std::nullopt;
  return value.get<double>();
}

bool has_status(const Json& record, Status status) {
  return parse_status(text_field(record, "status")) == status;
}

bool is_comm_record(const Json& record) { return field(record, "collective").is_string(); }

bool is_node_record(const Json& record) {
  return field(record, "check").is_string() && field(record, "node").is_string();
}

std::string machine_kind(const Json& record) {
  return machine_kind(text_field(record, "gpu"), field(record, "machine"));
}

std::string machine_kind(const std::string& gpu, const Json& machine) {
  return machine_name(gpu, machine) + "\n" + text_field(machine, "kind");
}

std::string machine_name(const std::string& gpu, const Json& machine) {
  return gpu.empty() ? text_field(machine, "cpu") : gpu;
}

std::string json_text(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::string array_text(const Records& records) {
  std::string text = "[";
  for (const Json& record : records)
    text.append(text.size() == 1 ? "\n" : ",\n").append(json_text(record));
  return text + "\n]\n";
}

}  // namespace parorch
