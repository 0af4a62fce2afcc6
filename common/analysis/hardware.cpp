#include "common/analysis/hardware.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "common/analysis/cluster.hpp"
#include "common/analysis/data_sheets.hpp"
#include "common/base/built_in.hpp"
#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/spelling.hpp"
#include "common/base/words.hpp"

namespace parorch {
namespace {

constexpr int kSchema = 1;

constexpr std::array kBuiltIn = {
#include "built_in_hardware.inc"
};

bool is_all_to_all(const std::string& place) {
  return place.find("/all-to-all/") != std::string::npos;
}

/// Where a profile has no figure for all-to-all it has that of messages, of which NCCL makes one.
std::string message_place(std::string place) {
  const std::string_view name = "all-to-all";
  return place.replace(place.find(name), name.size(), "message");
}

/// Calls `figure(pointer, member, least)` for each number, which serves both directions.
template <class Profile, class Figure>
void each_figure(Profile& hardware, Figure figure) {
  constexpr double kPositive = 1e-6;
  figure("/threads", hardware.threads, 1);
  figure("/devices_per_node", hardware.devices_per_node, 1);
  figure("/memory/bytes", hardware.memory_bytes, 1);
  figure("/memory/library_bytes", hardware.library_bytes, 0);
  figure("/memory/communicator_bytes", hardware.communicator_bytes, 0);
  figure("/memory/gb_per_s", hardware.memory_gb_per_s, kPositive);
  figure("/memory/efficiency", hardware.memory_efficiency, kPositive);
  figure("/matrix/bf16_tflops", hardware.bf16_tflops, kPositive);
  figure("/matrix/fp32_tflops", hardware.fp32_tflops, kPositive);
  figure("/matrix/efficiency", hardware.matrix_efficiency, kPositive);
  figure("/streams/launch_us", hardware.launch_us, 0);
  figure("/streams/overlap_gain_us", hardware.overlap_gain_us, 0);
  figure("/streams/contention", hardware.contention, 0);
  figure("/host/bytes", hardware.host_bytes, 1);
  figure("/host/gb_per_s", hardware.host_gb_per_s, kPositive);
  figure("/host/link_gb_per_s", hardware.link_gb_per_s, kPositive);
  for (const bool inside : {true, false}) {
    for (int i = 0; i < kExchanges; ++i) {
      auto& wire = (inside ? hardware.inside_node : hardware.between_nodes).at(i);
      const std::string place =
          fmt::format("/{}/{}/", inside ? "inside_node" : "between_nodes", kExchangeNames.at(i));
      figure(place + "latency_us", wire.latency_us, 0);
      figure(place + "gb_per_s", wire.gb_per_s, kPositive);
    }
  }
}

/// Likewise `figure(pointer, member, usual, most)` for those that a file has only where they are
/// not the usual ones. A projected record's id has the file's text, so older files must not gain
/// any.
template <class Profile, class Figure>
void each_optional_figure(Profile& hardware, Figure figure) {
  Hardware usual{.device = hardware.device, .bf16_tflops = hardware.bf16_tflops};
  usual.take_data_sheet();
  figure("/matrix/peak_tflops", hardware.peak_tflops, usual.peak_tflops, 1e15);
  figure("/matrix/fp8_speedup", hardware.fp8_speedup, usual.fp8_speedup, 16);
  figure("/links/pcie_gb_per_s", hardware.pcie_gb_per_s, 0, 1e6);
  figure("/links/nics_per_node", hardware.nics_per_node, 0, 1e6);
  figure("/links/ramp_us", hardware.nccl.ramp_us, 0, 1e6);
  figure("/links/nvls_gb_per_s", hardware.nccl.nvls_gb_per_s, 0, 1e6);
  figure("/links/network_step_us", hardware.nccl.network_step_us, 0, 1e6);
  figure("/links/full_rate_nodes", hardware.nccl.full_rate_nodes, 0, 1e6);
  figure("/links/loss_per_doubling", hardware.nccl.loss_per_doubling, 0, kMostLossPerDoubling);
}

template <class Number>
void read_figure(const std::string& place, const Json& value, double least, double most,
                 Number& member) {
  if (!value.is_number() || value < least || value > most) {
    throw InputError(fmt::format("{} must be a number from {} to {}, not {}", place.substr(1),
                                 least, most, value.dump()));
  }
  value.get_to(member);
}

/// "RTX-4090" is "4090".
std::string bare_name(std::string_view name) {
  std::string bare = lower_case(name);
  std::erase_if(bare, [](char letter) { return letter == '-' || letter == '_' || letter == ' '; });
  return bare.starts_with("rtx") ? bare.substr(3) : bare;
}

Timing read_timing(const std::string& kind, const Json& row) {
  const auto valid = [](const Json& value) { return value.is_number() && value >= 0; };
  if (!row.is_array() || row.size() != 6 || !std::all_of(row.begin(), row.end(), valid) ||
      row[0] < 1 || row[1] < 1 || row[2] < 1 || row[5] == 0) {
    throw InputError(
        fmt::format("a timing of {} must be three sizes, flops, bytes and microseconds, not {}",
                    kind, row.dump()));
  }
  return {{{row[0], row[1], row[2]}, row[3], row[4]}, row[5]};
}

Hardware read_hardware(const Json& json) {
  if (!json.is_object() || !json.contains("hardware_schema")) {
    throw InputError(
        R"(it is not a hardware profile; parorch probe writes one, or describe a cluster as {"gpu": )"
        R"("H100", "gpus_per_node": 8, "network_gbit_per_node": 1600})");
  }
  if (json["hardware_schema"] != kSchema) {
    throw InputError(
        fmt::format("its hardware_schema is {}, and this parorch reads {}; probe again",
                    json["hardware_schema"].dump(), kSchema));
  }
  Hardware hardware{.name = json.at("name"),
                    .device = json.value("device", ""),
                    .gpu = json.at("backend") != "cpu"};
  each_figure(hardware, [&](const std::string& place, auto& member, double least) {
    if (place.starts_with("/host/") && !json.contains("host")) return;
    Json value = json.value(Json::json_pointer(place), Json());
    if (value.is_null() && is_all_to_all(place))
      value = json.at(Json::json_pointer(message_place(place)));
    read_figure(place, value, least, sizeof member == sizeof(int) ? 1e6 : 1e15, member);
  });
  each_optional_figure(hardware, [&](const char* place, auto& member, double usual, double most) {
    read_figure(place, json.value(Json::json_pointer(place), Json(usual)), 0, most, member);
  });
  if (hardware.peak_tflops == 0) hardware.peak_tflops = hardware.bf16_tflops;
  hardware.timed_dtype = json.value("timed_dtype", "") == "fp32" ? DType::fp32 : DType::bf16;
  json.value("sources", Json::object()).get_to(hardware.sources);
  if (!json.contains("host")) {
    if (!hardware.gpu) hardware.host_gb_per_s = hardware.link_gb_per_s = hardware.memory_gb_per_s;
    hardware.sources["host"] = "assumed, since the profile has none; parorch probe measures it";
  }
  const Json timings = json.value("timings", Json::object());
  for (const auto& kind : timings.items()) {
    for (const Json& row : kind.value())
      hardware.timings[kind.key()].push_back(read_timing(kind.key(), row));
  }
  return hardware;
}

}  // namespace

Links Hardware::links(int ranks_per_node) const {
  Links shared{inside_node, between_nodes, nccl};
  if (pcie_gb_per_s > 0) {
    for (Wire& wire : shared.inside_node)
      wire.gb_per_s = std::min(wire.gb_per_s, pcie_gb_per_s / ranks_per_node);
  }
  if (nics_per_node > 0 && nics_per_node < ranks_per_node) {
    for (Wire& wire : shared.between_nodes)
      wire.gb_per_s = wire.gb_per_s * nics_per_node / ranks_per_node;
  }
  return shared;
}

void Hardware::take_data_sheet() {
  const DataSheet sheet = data_sheet_of(device).value_or(DataSheet{.bf16_tflops = bf16_tflops});
  peak_tflops = sheet.bf16_tflops;
  fp8_speedup = sheet.fp8_speedup;
}

std::vector<std::string> built_in_hardware_names() {
  std::vector<std::string> names;
  names.reserve(kBuiltIn.size());
  for (const BuiltIn& profile : kBuiltIn) names.emplace_back(profile.name);
  return names;
}

std::optional<Hardware> built_in_hardware(const std::string& name) {
  for (const BuiltIn& profile : kBuiltIn) {
    if (bare_name(profile.name) == bare_name(name)) return read_hardware(Json::parse(profile.text));
  }
  return std::nullopt;
}

Hardware load_hardware(const std::string& name_or_path) {
  if (std::optional<Hardware> known = built_in_hardware(name_or_path)) return std::move(*known);
  if (std::error_code error; !std::filesystem::exists(name_or_path, error)) {
    throw InputError(fmt::format("hardware \"{}\" is neither a built-in profile nor a file; {}",
                                 name_or_path,
                                 suggestion(name_or_path, built_in_hardware_names())));
  }
  return hardware_from(read_settings_file(name_or_path), name_or_path);
}

Hardware hardware_from(const Json& json, const std::string& file) {
  try {
    if (json.contains("gpu") && !json.contains("hardware_schema"))
      return cluster_hardware(json, std::filesystem::path(file).stem());
    return read_hardware(json);
  } catch (const std::exception& error) {
    throw InputError(fmt::format("{}: {}", file, error.what()));
  }
}

std::optional<Hardware> hardware_of_device(const std::string& device) {
  const std::string words = " " + device + " ";
  if (words.find(" MIG ") != std::string::npos) return std::nullopt;
  // The size in a GH200's name is its host's.
  if (words.ends_with(" GH200 120GB ")) return built_in_hardware("GH200");
  for (const BuiltIn& profile : kBuiltIn) {
    Hardware hardware = load_hardware(profile.name);
    if (words.ends_with(" " + hardware.device + " ")) return hardware;
  }
  return std::nullopt;
}

std::string hardware_text(const Hardware& hardware) {
  Json json = {{"hardware_schema", kSchema},
               {"name", hardware.name},
               {"device", hardware.device},
               {"backend", hardware.gpu ? "cuda" : "cpu"},
               {"sources", hardware.sources}};
  each_figure(hardware, [&](const std::string& place, const auto& member, double /*least*/) {
    json[Json::json_pointer(place)] = member;
  });
  each_optional_figure(hardware, [&](const char* place, const auto& member, double usual, double) {
    if (member != usual) json[Json::json_pointer(place)] = member;
  });
  // A projected record's id has this text, so a field that only repeats another is left out.
  for (const char* fabric : {"inside_node", "between_nodes"}) {
    if (json[fabric]["all-to-all"] == json[fabric]["message"]) json[fabric].erase("all-to-all");
  }
  json["timed_dtype"] = hardware.timed_dtype == DType::fp32 ? "fp32" : "bf16";
  std::vector<std::string> lines;
  for (const auto& item : json.items()) {
    const bool spread = item.key() == "sources";
    lines.push_back(fmt::format("\"{}\": {}", item.key(), item.value().dump(spread ? 2 : -1)));
  }
  std::vector<std::string> kinds;
  for (const auto& [kind, timings] : hardware.timings) {
    std::vector<std::string> rows;
    for (const auto& [work, us] : timings) {
      rows.push_back(fmt::format("[{},{},{},{:.5g},{:.5g},{:.5g}]", work.shape[0], work.shape[1],
                                 work.shape[2], work.flops, work.bytes, us));
    }
    kinds.push_back(fmt::format("\n  \"{}\": [{}]", kind, joined(rows, ",")));
  }
  return fmt::format("{{\n{},\n\"timings\": {{{}}}\n}}\n", joined(lines, ",\n"),
                     joined(kinds, ","));
}

}  // namespace parorch
