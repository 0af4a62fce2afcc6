// parorch probe: this machine as a hardware profile.
#include "orchestrator/plan/probe.hpp"

#include <fmt/format.h>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/text.hpp"
#include "common/base/words.hpp"
#include "orchestrator/cli/running.hpp"
#include "orchestrator/record/files.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

constexpr int kUsualSeconds = 45;

std::string summary(const Hardware& hardware) {
  std::string text =
      fmt::format("{}: {}, {:.3g} TFLOP/s in products, {:.4g} GB/s of memory\n", hardware.device,
                  format_bytes(hardware.memory_bytes),
                  hardware.timed_dtype == DType::bf16 ? hardware.bf16_tflops : hardware.fp32_tflops,
                  hardware.memory_gb_per_s);
  for (const auto& [name, fabric] : {std::pair("inside_node", hardware.inside_node),
                                     std::pair("between_nodes", hardware.between_nodes)}) {
    text +=
        fmt::format("  {}: all-reduce at {:.3g} GB/s after {:.3g} us ({})\n", name,
                    fabric.front().gb_per_s, fabric.front().latency_us, hardware.sources.at(name));
  }
  return text;
}

/// Unlike a cluster's plain fields, which someone wrote by hand.
bool is_whole_profile(const fs::path& file) {
  try {
    const Json json = read_settings_file(file);
    hardware_from(json, file);
    return json.contains("hardware_schema");
  } catch (const InputError&) {
    return false;
  }
}

/// Elsewhere --output adds to a file of records, which must not be lost to a slip.
void require_replaceable(const fs::path& file) {
  if (!has_contents(file)) return;
  if (!is_whole_profile(file)) {
    throw InputError(
        fmt::format("--output would replace {}, which is not a hardware profile; name another file",
                    file.string()));
  }
}

int probe(Session& session, const Arguments& arguments) {
  const Json keys = probe_keys(arguments.keys);
  const int seconds = arguments.count("--seconds", kUsualSeconds, 0);
  if (arguments.has("--output"))
    require_replaceable(file_to_write("--output", arguments.text("--output")));
  const fs::path folder = results_folder(arguments, "probe");
  require_writable(folder);
  const fs::path file = arguments.text("--output", folder / "hardware.json");
  require_replaceable(file);

  const Hardware hardware = probe_hardware(session, keys, folder / "probe", seconds);
  const std::string text = hardware_text(hardware);
  replace_file(fs::absolute(file), text);
  print_result(
      arguments, text,
      summary(hardware) +
          fmt::format("To use it, give plan, run or sweep: --hardware {}\n", shell_word(file)));
  return 0;
}

}  // namespace

Command probe_command() {
  return {"probe",
          "Measure this machine, in under a minute, and write a hardware profile for plan",
          {{"Then pass --hardware my-gpu.json to plan", "parorch probe --output my-gpu.json"}},
          "hardware.md",
          {{"--output", "FILE", "The profile [hardware.json in the folder of --out]"},
           {"--out", "DIR", "The folder for the ranks' logs [a new one under results/]"},
           {"--seconds", "N",
            fmt::format("Start no further shape after this long [{}]", kUsualSeconds)}},
          true,
          probe,
          Rest::nothing,
          {.only = {kProbeKeys.begin(), kProbeKeys.end()}}};
}

}  // namespace parorch
