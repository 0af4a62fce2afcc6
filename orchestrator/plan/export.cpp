#include "orchestrator/plan/export.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/base/error.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/keys.hpp"
#include "common/train/pipeline.hpp"
#include "orchestrator/plan/export_formats.hpp"

namespace parorch {
namespace {

struct ExportFormat {
  const char* name;
  Export (*write)(const ExportJob&);
  bool loads_weights;
};

constexpr std::array<ExportFormat, 7> kExportFormats = {{
    {"parorch", export_parorch, true},
    {"fsdp", export_accelerate, true},
    {"deepspeed", export_deepspeed, true},
    {"torchtitan", export_torchtitan, false},
    {"megatron", export_megatron, false},
    {"megatron-unfused", export_megatron_unfused, false},
    {"nanotron", export_nanotron, false},
}};

std::string dumped(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

/// PyYAML takes 1e-08, without a point, for text.
std::string yaml_scalar(const Json& value) {
  std::string text = dumped(value);
  if (value.is_number_float() && text.find('.') == std::string::npos)
    text.insert(text.find('e'), ".0");
  return text;
}

void append_yaml(std::string& text, const Json& object, const std::string& indent) {
  for (const auto& item : object.items()) {
    const Json& value = item.value();
    text += indent + item.key() + ":";
    if (value.is_object()) {
      text += '\n';
      append_yaml(text, value, indent + "  ");
    } else if (value.is_array() && !value.empty() && value.front().is_object()) {
      text += '\n';
      for (const Json& entry : value) {
        const std::size_t start = text.size();
        append_yaml(text, entry, indent + "  ");
        text[start + indent.size()] = '-';
      }
    } else {
      text += " " + yaml_scalar(value) + "\n";
    }
  }
}

}  // namespace

std::string json_file_text(const Json& json) { return dumped(json, 2) + "\n"; }

std::string yaml_file_text(const Json& json) {
  std::string text;
  append_yaml(text, json, "");
  return text;
}

void ExportJob::require(bool expressible, const std::string& what,
                        const std::string& remedy) const {
  if (!expressible)
    throw InputError(fmt::format("the {} export cannot express {}; {}", format, what, remedy));
}

void ExportJob::refuse_keys(std::initializer_list<const char*> names) const {
  for (const char* name : names) {
    const Key& key = *find_key(name);
    const Json value = key.codec.write(config);
    const Json usual = key.codec.write(Config());
    require(value == usual, fmt::format("{} {}", name, plain_text(value)),
            usual.is_null() || plain_text(usual).empty()
                ? "plan without " + flag_of(name)
                : fmt::format("plan with {}={}", flag_of(name), plain_text(usual)));
  }
}

std::vector<int> ExportJob::chunk_layers() const {
  const int chunks = config.pp * config.virtual_stages;
  std::vector<int> layers(chunks, model.layers / chunks);
  if (model.layers % chunks != 0)
    std::ranges::transform(split_layers(config, model), layers.begin(), &Chunk::layers);
  return layers;
}

std::vector<std::string> export_formats() {
  std::vector<std::string> names;
  for (const ExportFormat& format : kExportFormats) names.emplace_back(format.name);
  return names;
}

Export export_layout(const std::string& format, const Config& config, const ModelSpec& model,
                     const Hardware& hardware, const std::filesystem::path& folder) {
  const auto* known = std::ranges::find(kExportFormats, format, &ExportFormat::name);
  if (known == kExportFormats.end()) {
    throw InputError(fmt::format("there is no export format \"{}\"; the formats are {}", format,
                                 joined(export_formats())));
  }
  const ExportJob job{known->name, config, model, hardware, folder};
  const bool outside = format != "parorch";
  job.require(hardware.gpu || !outside, "a run on the CPU", "give a GPU's profile as --hardware");
  Export exported = known->write(job);
  if (!known->loads_weights && !model.weight_files.empty()) {
    exported.notes.push_back(fmt::format(
        "It starts from random weights: convert those of {} with the stack's own tools.",
        model.name));
  }
  if (outside && model.has_experts() && config.routing == Routing::balanced) {
    exported.notes.emplace_back(
        "The plan gave each expert the same load. The real router does not, and takes more time "
        "and memory.");
  }
  if (outside && config.clip <= 0)
    exported.notes.emplace_back(
        "It does not clip gradients. If your training does, plan with --clip 1.");
  exported.files.push_back(job_script(job, exported));
  return exported;
}

}  // namespace parorch
