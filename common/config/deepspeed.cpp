#include "common/config/deepspeed.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/resolve.hpp"

namespace parorch {
namespace {

constexpr const char* kOffload = "zero_optimization.offload_optimizer.";
constexpr const char* kZenFlow = "zero_optimization.zenflow";
constexpr const char* kTotal = "train_batch_size";
constexpr const char* kMicro = "train_micro_batch_size_per_gpu";
constexpr const char* kAccumulation = "gradient_accumulation_steps";

void flatten(const Json& json, const std::string& prefix, Json& settings) {
  for (const auto& item : json.items()) {
    if (item.value().is_object() && !item.value().empty()) {
      flatten(item.value(), prefix + item.key() + ".", settings);
    } else if (!item.value().is_null()) {
      settings[prefix + item.key()] = item.value();
    }
  }
}

/// Takes the settings that it understands out of the file's, by their dotted names.
class Importer {
 public:
  Importer(std::string path, const Json& given) : path_(std::move(path)), given_(given) {
    const Json file = read_settings_file(path_);
    if (!file.is_object())
      throw InputError(path_ + " is not a DeepSpeed config, which is a JSON object");
    flatten(file, "", left_);
  }

  DeepSpeedImport run(const Site& site) {
    if (const auto stage = count("zero_optimization.stage", 0, 3))
      set("strategy", fmt::format("zero{}", *stage), "zero_optimization.stage");
    read_partitioning();
    copy("clip", "gradient_clipping");
    assume("clip", 1.0, "gradient_clipping 1, its default from 0.19.3 on; it was 0 before");
    read_degrees();
    read_optimizer();
    read_offload();
    // The rest depends on the back end and on the data-parallel degree.
    const Config config = resolve_defaults(merged(), site).config;
    read_precision(config);
    const int replicas = std::max(1, config.dp());
    read_batch(replicas, config.global_batch / replicas);
    for (const auto& item : left_.items()) unused_.push_back(item.key());
    assume_gradient_type(site);
    return {merged(), unused_, assumed_};
  }

 private:
  [[nodiscard]] Json merged() const {
    Json keys = keys_;
    overlay_keys(keys, given_);
    return keys;
  }

  void skip(const std::string& name, const std::string& reason) {
    unused_.push_back(fmt::format("{} ({})", name, reason));
  }

  /// Null if it is absent, or "auto", which only Hugging Face's Trainer and DeepSpeed fill in.
  Json take(const std::string& name) {
    Json value = left_.value(name, Json());
    left_.erase(name);
    if (value != "auto") return value;
    skip(name, "auto");
    return nullptr;
  }

  template <class Reader>
  auto checked(const std::string& name, Reader reader) const {
    try {
      return reader();
    } catch (const InputError& error) {
      throw InputError(fmt::format("{}: {}: {}", path_, name, error.what()));
    }
  }

  std::optional<std::int64_t> count(const std::string& name, int least, int most = 1'000'000'000) {
    const Json value = take(name);
    if (value.is_null()) return std::nullopt;
    return checked(name, [&] { return read_integer(value, least, most); });
  }

  std::optional<bool> flag(const std::string& name) {
    const Json value = take(name);
    if (value.is_null()) return std::nullopt;
    return checked(name, [&] { return read_boolean(value); });
  }

  void set(const std::string& key, const Json& value, const std::string& name) {
    keys_[key] = checked(name, [&] { return normalize_keys({{key, value}}).at(key); });
    if (given_.contains(key) && given_[key] != keys_[key]) skip(name, "a flag sets " + key);
  }

  void copy(const std::string& key, const std::string& name) {
    if (const Json value = take(name); !value.is_null()) set(key, value, name);
  }

  /// DeepSpeed's default, where neither the file nor a flag sets the key.
  void assume(const std::string& key, const Json& value, const std::string& words) {
    if (keys_.contains(key) || given_.contains(key)) return;
    keys_[key] = value;
    assumed_.push_back(words);
  }

  void read_degrees() {
    const auto read = [&](const char* key, const std::string& name) {
      if (const auto size = count(name, 0); size > 1) set(key, *size, name);
    };
    read("tp", "tensor_parallel.autotp_size");
    read("cp", "sequence_parallel_size");
    if (flag("expert_parallel.enabled") == true) read("ep", "expert_parallel.autoep_size");
  }

  void expect(const std::string& name, const Json& ours) {
    if (const Json value = take(name); !value.is_null() && value != ours)
      skip(name, "always " + ours.dump() + " here");
  }

  /// MiCS is hybrid sharding. ZeRO++'s hpZ is not: it shards all state over all ranks, and keeps a
  /// second copy of the weights on each node.
  void read_partitioning() {
    const std::string mics = "zero_optimization.mics_shard_size";
    const Json size = take(mics);
    const bool off = size.is_null() || size == -1 || size == 0;
    if (!off && keys_.value("strategy", "") == "zero3") {
      set("shard_ranks", size, mics);
    } else if (!off) {
      skip(mics, "MiCS needs stage 3");
    }
    const std::string hpz = "zero_optimization.zero_hpz_partition_size";
    if (count(hpz, 0).value_or(1) > 1)
      skip(hpz, "no second copy of the weights here; --shard-ranks shards all state in a node");
  }

  void read_optimizer() {
    const Json type = take("optimizer.type");
    if (type.is_null()) return;
    const std::string name = lower_case(plain_text(type));
    if (name != "adam" && name != "adamw") return skip("optimizer.type", "always AdamW here");
    if (!left_.contains("optimizer.params.lr")) assume("lr", 1e-3, "optimizer.params.lr 0.001");
    copy("lr", "optimizer.params.lr");
    // PyTorch's AdamW decays by default, and its Adam and DeepSpeed's own do not.
    const bool decays =
        flag("optimizer.params.torch_adam") == true &&
        (name == "adamw" || left_.value("optimizer.params.adam_w_mode", Json()) != false);
    if (!left_.contains("optimizer.params.weight_decay"))
      keys_["weight_decay"] = decays ? 0.01 : 0.0;
    copy("weight_decay", "optimizer.params.weight_decay");
    expect("optimizer.params.betas", {0.9, 0.999});
    expect("optimizer.params.eps", 1e-8);
    expect("optimizer.params.adam_w_mode", true);
  }

  void read_offload() {
    const std::string device_name = std::string(kOffload) + "device";
    const Json device = take(device_name);
    enum Device : std::uint8_t { none, cpu, nvme };
    const auto chosen = static_cast<Device>(checked(device_name, [&] {
      return device.is_null() ? 0 : read_choice(device, {"none", "cpu", "nvme"});
    }));
    if (chosen == nvme) skip(device_name, "host memory takes the place of nvme");
    const bool older = flag("zero_optimization.cpu_offload").value_or(false);
    if (!older && chosen == none) return;
    if (left_.value(kZenFlow, Json()) == false) take(kZenFlow);
    const bool zenflow = std::ranges::any_of(left_.items(), [](const auto& item) {
      return item.key() == kZenFlow || item.key().starts_with(std::string(kZenFlow) + ".");
    });
    set("offload", zenflow ? "zenflow" : "optimizer", zenflow ? kZenFlow : device_name);
    const Json offload = merged()["offload"];
    if (offload != "none") copy("pin_memory", std::string(kOffload) + "pin_memory");
    if (offload == "zenflow") read_zenflow();
  }

  void read_zenflow() {
    const std::string prefix = std::string(kZenFlow) + ".";
    take(kZenFlow);
    for (const char* key : {"update_interval", "select_interval"}) {
      if (!left_.contains(prefix + key) && !given_.contains(key))
        skip(prefix + key, fmt::format("auto by default, and fixed here: see {}", flag_of(key)));
    }
    for (const char* key : {"topk_ratio", "update_interval", "full_warm_up_rounds", "overlap_step"})
      copy(key, prefix + key);
    if (const Json by = take(prefix + "select_strategy"); by.is_null() || by == "step") {
      copy("select_interval", prefix + "select_interval");
    } else {
      skip(prefix + "select_strategy", "select_interval counts steps here");
    }
  }

  void read_precision(const Config& config) {
    const char* bf16_name =
        left_.contains("bfloat16.enabled") ? "bfloat16.enabled" : "bf16.enabled";
    const bool says_nothing = std::ranges::none_of(
        std::array{bf16_name, "fp16.enabled", "amp.enabled", "torch_autocast.enabled"},
        [&](const char* name) { return left_.value(name, Json(false)) != false; });
    const std::optional<bool> bf16 = flag(bf16_name);
    if (says_nothing && !bf16 && config.backend == BackendKind::cuda)
      assume("dtype", "fp32", "fp32, since neither bf16 nor fp16 is enabled");
    const bool fp16 = flag("fp16.enabled").value_or(false);
    if (fp16) skip("fp16.enabled", "there is only bf16 and fp32 here");
    if (bf16 == true && config.backend == BackendKind::cpu) {
      skip("bf16.enabled", "the CPU trains in fp32");
    } else if (bf16 == true || (bf16 && !fp16)) {
      set("dtype", *bf16 ? "bf16" : "fp32", "bf16.enabled");
    }
    const std::string sums = "data_types.grad_accum_dtype";
    const bool in_bf16 = config.backend == BackendKind::cuda && merged()["dtype"] != "fp32";
    if (const Json type = left_.value(sums, Json()); type == "fp32" || (type == "bf16" && in_bf16))
      copy("grad_dtype", sums);
    if (left_.value("zero_optimization.overlap_comm", Json()) == true)
      copy("overlap", "zero_optimization.overlap_comm");
  }

  /// DeepSpeed sums gradients in the model's type, however many microbatches there are.
  void assume_gradient_type(const Site& site) {
    if (keys_.value("dtype", "") != "bf16") return;
    const Config config = resolve_defaults(merged(), site).config;
    if (config.dtype == DType::bf16 && config.grad_dtype != DType::bf16)
      assume("grad_dtype", "bf16", "data_types.grad_accum_dtype bf16, as the model's type");
  }

  /// As in DeepSpeed: total = micro × accumulation × replicas, and accumulation is 1 if it is free.
  void read_batch(int replicas, int replica_batch) {
    const auto total = count(kTotal, 1);
    const auto micro = count(kMicro, 1);
    const auto accumulation = count(kAccumulation, 1);
    const bool batch_given = given_.contains("batch") || given_.contains("global_batch");
    if (micro && batch_given && replica_batch % *micro != 0) {
      skip(kMicro, "it does not divide the batch that a flag sets");
    } else if (micro) {
      set("micro_batch", *micro, kMicro);
    }
    if (batch_given) {
      if (total) skip(kTotal, "a flag sets the batch");
      if (accumulation) skip(kAccumulation, "a flag sets the batch");
      return;
    }
    const std::int64_t passes = accumulation.value_or(1) * replicas;
    if (total) {
      set("global_batch", *total, kTotal);
      if (!micro) keys_["micro_batch"] = std::max<std::int64_t>(1, *total / passes);
      if (accumulation && *total != merged()["micro_batch"].get<double>() * passes)
        skip(kAccumulation, fmt::format("it does not give {} on {} replicas", kTotal, replicas));
    } else if (const Json each = micro ? Json(*micro) : given_.value("micro_batch", Json());
               !each.is_null()) {
      set("global_batch", each.get<double>() * static_cast<double>(passes), kAccumulation);
    } else if (accumulation) {
      skip(kAccumulation, "it needs --micro-batch");
    }
  }

  std::string path_;
  const Json& given_;
  Json left_ = Json::object();
  Json keys_ = Json::object();
  std::vector<std::string> unused_;
  std::vector<std::string> assumed_;
};

}  // namespace

DeepSpeedImport import_deepspeed(const std::string& path, const Json& given, const Site& site) {
  return Importer(path, given).run(site);
}

}  // namespace parorch
