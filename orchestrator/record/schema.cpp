#include "orchestrator/record/schema.hpp"

#include <nlohmann/json.hpp>

#include "common/base/words.hpp"
#include "common/config/aliases.hpp"
#include "common/config/keys.hpp"
#include "orchestrator/record/record_json.hpp"

namespace parorch {
namespace {

constexpr const char* kDraft = "http://json-schema.org/draft-07/schema#";

Json of_type(const char* type) { return {{"type", type}}; }

Json reference(const std::string& name) { return {{"$ref", "#/definitions/" + name}}; }

Json any_of(const std::vector<Json>& choices) { return {{"anyOf", choices}}; }

Json list_of(const Json& item) { return {{"type", "array"}, {"items", item}}; }

Json one_or_more(const Json& item) { return any_of({item, list_of(item)}); }

/// What a key's value may be, as a record has it.
Json value_schema(const Key& key) {
  const Codec& codec = key.codec;
  const std::string& form = codec.placeholder;
  if (form.empty()) return of_type("boolean");
  if (codec.merges) {
    return {{"type", "object"},
            {"additionalProperties", {{"type", {"string", "number", "boolean"}}}}};
  }
  const bool whole = form == "N" || form == kCountOrAll;
  if (whole || form == "X" || form == "SECONDS") {
    const auto bound = [&](double value) {
      return whole ? Json(static_cast<std::int64_t>(value)) : Json(value);
    };
    Json number = {{"type", whole ? "integer" : "number"}, {"minimum", bound(codec.least)}};
    // Beyond this, most validators cannot tell whole numbers apart.
    if (codec.most > 0 && codec.most < 0x1p53) number["maximum"] = bound(codec.most);
    return number;
  }
  if (form == "SIZE") return {{"type", Json::array({"integer", "string"})}};
  if (key.name == "command") return list_of({{"type", Json::array({"string", "number"})}});
  if (key.name == "lora_targets") return one_or_more(of_type("string"));
  if (form == lower_case(form)) return {{"enum", split(form, '|')}};
  return of_type("string");
}

/// The same as it may be written: null, and mostly "auto", ask for the default.
Json written_schema(const Key& key) {
  Json words = Json::array({nullptr});
  if (key.set_default != nullptr) words.push_back("auto");
  if (key.codec.placeholder == "SECONDS") words.push_back("off");
  if (key.codec.placeholder == kCountOrAll) words.push_back("all");
  if (key.name == "strategy") {
    for (const auto& [alias, strategy] : kStrategyAliases) words.push_back(alias);
  }
  Json schema = any_of({value_schema(key), {{"enum", words}}});
  if (takes_k_suffix(key.name))
    schema["anyOf"].push_back({{"type", "string"}, {"pattern", "^[1-9][0-9]*[kK]$"}});
  schema["description"] = key.help;
  return schema;
}

Json config_schema() {
  Json properties;
  for (const Key& key : config_keys()) {
    const Json value = value_schema(key);
    Json& schema = properties[key.name];
    schema = key.codec.write(Config()).is_null() ? any_of({value, of_type("null")}) : value;
    schema["description"] = key.help;
  }
  return {{"type", "object"}, {"properties", properties}};
}

Json training_schema() {
  Json properties;
  for (const RecordField& field : record_fields())
    properties[field.name]["type"] = Json::array({field.type, "null"});
  properties["status"] = reference("status");
  properties["config"] = reference("config");
  for (const char* name : {"median", "min", "max", "p95"})
    properties["step_ms"]["properties"][name] = of_type("number");
  properties["step_ms"]["properties"]["samples"] = list_of(of_type("number"));
  for (const char* name : {"loss", "grad_norm"})
    properties[name]["items"] = {{"type", Json::array({"number", "null"})}};
  return {{"required", {"id", "strategy", "model_size", "config"}}, {"properties", properties}};
}

}  // namespace

Json sweep_schema() {
  Json definitions;
  Json keys = {{"type", "object"}};
  Json matrix = {{"type", "object"}};
  for (const Key& key : config_keys()) {
    definitions[key.name] = written_schema(key);
    const std::string gpus = key.name == "ranks" ? kGpusAlias : "";
    for (const std::string& name : {key.name, key.alias, gpus}) {
      if (name.empty()) continue;
      keys["properties"][name] = reference(key.name);
      matrix["properties"][name] = one_or_more(any_of({reference(key.name), reference("keys")}));
    }
    if (!key.codec.merges) continue;
    const Json member = value_schema(key)["additionalProperties"];
    keys["patternProperties"]["^" + key.name + "\\."] = member;
    matrix["patternProperties"]["^" + key.name + "\\."] = one_or_more(member);
  }
  keys["additionalProperties"] = false;
  matrix["additionalProperties"] = one_or_more(reference("keys"));
  definitions["keys"] = keys;
  return {{"$schema", kDraft},
          {"title", "A parorch sweep"},
          {"type", "object"},
          {"properties",
           {{"$schema", of_type("string")},
            {"name", of_type("string")},
            {"description", {{"type", Json::array({"string", "array"})}}},
            {"defaults", reference("keys")},
            {"matrix", matrix},
            {"exclude", one_or_more(reference("keys"))},
            {"include", one_or_more(reference("keys"))}}},
          {"additionalProperties", false},
          {"definitions", definitions}};
}

Json record_schema() {
  Json statuses;
  for (int i = 0; i <= static_cast<int>(Status::invalid); ++i)
    statuses.push_back(status_name(static_cast<Status>(i)));
  const Json record = {
      {"type", "object"},
      {"required", Json::array({"schema", "status"})},
      {"properties", {{"schema", {{"const", 1}}}, {"status", reference("status")}}},
      {"if", {{"required", Json::array({"strategy"})}}},
      {"then", reference("training")}};
  Json schema = {{"$schema", kDraft}, {"title", "A parorch record, or an array of them"}};
  schema.update(one_or_more(reference("record")));
  schema["definitions"] = {{"record", record},
                           {"status", {{"enum", statuses}}},
                           {"training", training_schema()},
                           {"config", config_schema()}};
  return schema;
}

}  // namespace parorch
