// Layouts as a sweep file for parorch's own engine.
#include <nlohmann/json.hpp>

#include "common/config/keys.hpp"
#include "common/plan/layouts.hpp"
#include "orchestrator/plan/export_formats.hpp"

namespace parorch {

Json sweep_of(const std::string& name, const Json& keys, std::span<const PlannedLayout> layouts) {
  Json axis = Json::array();
  Json defaults = keys;
  for (const PlannedLayout& layout : layouts) {
    axis.push_back(layout_keys(layout.config));
    for (const auto& item : axis.back().items()) defaults.erase(item.key());
  }
  return {{"name", name},
          {"description", "The best layouts that parorch plan found, best first"},
          {"defaults", defaults},
          {"matrix", {{"layout", axis}}}};
}

Export export_parorch(const ExportJob& job) {
  Json keys = Json::object();
  for (const Key& key : config_keys()) {
    const Json value = key.codec.write(job.config);
    if (!value.is_null() && (key.set_default != nullptr || value != key.codec.write(Config())))
      keys[key.name] = value;
  }
  keys["model"] = job.config.model;
  // These follow from the others, or from the machine that runs it.
  keys.erase("batch");
  keys.erase("stack");
  if (job.hardware.gpu) keys.erase("threads");
  const PlannedLayout layout{job.config};
  return {.files = {{"sweep.json", json_file_text(sweep_of("planned", keys, {&layout, 1}))}},
          .launch = {.command = {R"("${PARORCH:-parorch}" sweep "$files/sweep.json")"},
                     .on_each_node = false}};
}

}  // namespace parorch
