// parorch fetch: a model from the Hub into the cache, for nodes without internet.
#include <fmt/format.h>

#include "common/base/error.hpp"
#include "common/base/values.hpp"
#include "orchestrator/cli/command.hpp"
#include "orchestrator/cli/models.hpp"
#include "orchestrator/record/fields.hpp"

namespace parorch {
namespace {

int fetch(Session& session, const Arguments& arguments) {
  const std::string id = arguments.text("ID");
  const HubFiles files = arguments.read("--only", "weights", [](const std::string& text) {
    return static_cast<HubFiles>(read_choice(text, {kHubFilesNames.begin(), kHubFilesNames.end()}));
  });
  if (std::error_code ignored; std::filesystem::exists(id, ignored)) {
    throw InputError(
        fmt::format("{} is a path here, which wins over an id; fetch it from another folder", id));
  }
  if (!is_hub_id(id)) {
    throw InputError(fmt::format(
        "\"{}\" is not a Hugging Face id, which is OWNER/NAME, as in Qwen/Qwen3-8B", id));
  }
  const std::string folder = fetch_files(session, id, files);
  print_result(arguments, json_text({{"model", id}, {"folder", folder}}, 1) + "\n", folder + "\n");
  return 0;
}

}  // namespace

Command fetch_command() {
  return {
      "fetch",
      "Download a model into the Hugging Face cache, and print its folder",
      {{"On a login node, for compute nodes without internet",
        "parorch fetch HuggingFaceTB/SmolLM2-135M"}},
      "hub.md",
      {{"ID", "", "The model on the Hub, as OWNER/NAME"},
       {"--only", "config|tokenizer", "The config, or that and the tokenizer [the weights too]"}},
      false,
      fetch};
}

}  // namespace parorch
