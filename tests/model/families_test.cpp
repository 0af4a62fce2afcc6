// How each family reads a config.json, and what it refuses.
#include <doctest/doctest.h>

#include <filesystem>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/model/family.hpp"
#include "common/model/inventory.hpp"
#include "common/model/lora.hpp"
#include "common/model/read_config.hpp"

namespace parorch {
namespace {

ModelSpec read_family(const std::string& type, const std::string& keys = "") {
  return read_config(
      Json::parse(R"({"model_type": ")" + type + (keys.empty() ? "\"" : "\", ") + keys + "}"));
}

std::vector<int> windows_of(const ModelSpec& model) {
  std::vector<int> windows;
  windows.reserve(model.layer_pattern.size());
  for (const LayerSpec& layer : model.layer_pattern) windows.push_back(layer.attention.window);
  return windows;
}

RotarySpec rotary_of(const ModelSpec& model, int layer = 0) {
  return model.layer(layer).attention.rotary.value_or(RotarySpec{.theta = 0});
}

RopeScaling scaling_of(const ModelSpec& model, int layer = 0) {
  return rotary_of(model, layer).scaling.value_or(RopeScaling());
}

TEST_CASE("full-size configs, and the presets of their names, have transformers' counts") {
  const Json counts = read_json_file("tests/data/configs/counts.json");
  for (const auto& item : counts.items()) {
    const std::string& name = item.key();
    CAPTURE(name);
    const ModelSpec model = read_config(read_json_file("tests/data/configs/" + name + ".json"));
    CHECK(parameter_count(model) == item.value());
    CHECK(model.notes.empty());
    CHECK(model.layer_pattern.size() <= (name == "deepseek-v3" ? 61 : 6));
    const ModelSpec* preset = find_preset(name.substr(0, name.find("-text")));
    REQUIRE(preset != nullptr);
    CHECK(parameter_count(*preset) == item.value());
  }
}

TEST_CASE("the other presets have the published counts") {
  const std::map<std::string, std::int64_t> counts = {
      {"llama3.2-3b", 3'212'749'824},        {"qwen2.5-1.5b", 1'543'714'304},
      {"qwen2.5-3b", 3'085'938'688},         {"qwen2.5-14b", 14'770'033'664},
      {"qwen2.5-32b", 32'763'876'352},       {"qwen2.5-72b", 72'706'203'648},
      {"qwen3-0.6b", 596'049'920},           {"qwen3-1.7b", 1'720'574'976},
      {"qwen3-4b", 4'022'468'096},           {"qwen3-14b", 14'768'307'200},
      {"mistral-nemo-12b", 12'247'782'400},  {"mistral-small-24b", 23'572'403'200},
      {"gemma2-9b", 9'241'705'984},          {"gemma2-27b", 27'227'128'320},
      {"gemma3-270m", 268'098'176},          {"gemma3-1b", 999'885'952},
      {"gemma3-4b", 3'880'263'168},          {"gemma3-12b", 11'766'034'176},
      {"phi3-medium", 13'960'238'080},       {"phi4", 14'659'507'200},
      {"olmo2-1b", 1'484'916'736},           {"olmo2-13b", 13'716'198'400},
      {"olmo2-32b", 32'234'279'936},         {"pythia-70m", 70'426'624},
      {"pythia-160m", 162'322'944},          {"pythia-410m", 405'334'016},
      {"pythia-1b", 1'011'781'632},          {"pythia-1.4b", 1'414'647'808},
      {"pythia-2.8b", 2'775'208'960},        {"pythia-12b", 11'846'072'320},
      {"granite-8b", 8'170'864'640},         {"mixtral-8x22b", 140'620'634'112},
      {"qwen1.5-moe-a2.7b", 14'315'784'192}, {"qwen2-57b-a14b", 57'408'658'944},
      {"olmoe-1b-7b", 6'919'161'856},        {"gpt-oss-20b", 20'914'757'184}};
  for (const auto& item : counts)
    CHECK_MESSAGE(parameter_count(*find_preset(item.first)) == item.second, item.first);
  for (const std::string& name : preset_names()) CHECK(find_preset(name)->notes.empty());
}

TEST_CASE("every reference model has PyTorch's count") {
  for (const auto& entry : std::filesystem::directory_iterator("tests/data/reference")) {
    if (!std::filesystem::exists(entry.path() / "expected.json")) continue;
    CHECK_MESSAGE(parameter_count(read_config(read_json_file(entry.path() / "config.json"))) ==
                      read_json_file(entry.path() / "expected.json")["parameters"],
                  entry.path().string());
  }
}

TEST_CASE("windows follow each family's rule, in the shortest pattern") {
  CHECK(windows_of(read_family("mistral")) == std::vector{4096});
  CHECK(windows_of(read_family("mistral", R"("sliding_window": null)")) == std::vector{0});
  CHECK(windows_of(read_family("mistral", R"("num_hidden_layers": 3, "layer_types":
      ["full_attention", "sliding_attention", "full_attention"])")) == std::vector{0, 4096});
  CHECK(windows_of(read_family("phi3", R"("sliding_window": 9)")) == std::vector{9});
  CHECK(windows_of(read_family("gemma2")) == std::vector{4096, 0});
  CHECK(windows_of(read_family("olmo3", R"("sliding_window": 9)")) == std::vector{9, 9, 9, 0});
  CHECK(windows_of(read_family("gemma3_text", R"("sliding_window": 9,
      "sliding_window_pattern": 3)")) == std::vector{9, 9, 0});
  const std::string last = R"("num_hidden_layers": 3, "sliding_window": 9, "max_window_layers": )";
  CHECK(windows_of(read_family("qwen2", last + "1")) == std::vector{0});
  CHECK(windows_of(read_family("qwen2", last + R"(1, "use_sliding_window": true)")) ==
        std::vector{0, 9, 9});
  CHECK(windows_of(read_family("qwen3", last + R"(0, "use_sliding_window": true)")) ==
        std::vector{9});
  const ModelSpec smol =
      read_family("smollm3", R"("use_sliding_window": true, "sliding_window": 9)");
  CHECK(windows_of(smol) == std::vector{0, 0, 0, 9});
  CHECK(rotary_of(smol, 2).theta == 2e6);
  CHECK(!smol.layer(3).attention.rotary);
}

TEST_CASE("transformers 4's rotary keys are read") {
  const ModelSpec gemma = read_family("gemma3_text", R"("rope_theta": 7, "rope_local_base_freq": 5,
      "rope_scaling": {"rope_type": "linear", "factor": 8})");
  CHECK(rotary_of(gemma, 0) == RotarySpec{.theta = 5});
  CHECK(rotary_of(gemma, 5) == RotarySpec{7, RopeScaling{.factor = 8, .type = RopeType::linear}});
  CHECK(rotary_of(read_family("gpt_neox")).unrotated == 72);
  CHECK(rotary_of(read_family("gpt_neox", R"("rotary_pct": 0.5, "rotary_emb_base": 50)")) ==
        RotarySpec{.theta = 50, .unrotated = 48});

  const ModelSpec phi = read_family("phi3", R"("hidden_size": 256, "partial_rotary_factor": 0.5,
      "max_position_embeddings": 131072, "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
      "rope_scaling": {"type": "su", "short_factor": [1, 2], "long_factor": [3, 4]})");
  CHECK(scaling_of(phi).type == RopeType::longrope);
  CHECK(scaling_of(phi).original_positions == 4096);
  CHECK(scaling_of(phi).long_factor == std::vector{3.0, 4.0});
  CHECK(scaling_of(phi).attention_factor == doctest::Approx(1.1902380714));
}

TEST_CASE("YaRN's multiplier follows its options") {
  const auto factor = [](const std::string& options) {
    return scaling_of(read_family("qwen2", R"("rope_scaling": {"type": "yarn", )" + options + "}"))
        .attention_factor;
  };
  CHECK(factor(R"("factor": 4)") == doctest::Approx(1.1386294361));
  CHECK(factor(R"("factor": null, "original_max_position_embeddings": 8192)") ==
        doctest::Approx(1.1386294361));
  CHECK(factor(R"("factor": 4, "attention_factor": 1.5)") == 1.5);
  CHECK(factor(R"("factor": 4, "mscale": 2, "mscale_all_dim": 0)") ==
        doctest::Approx(1.1386294361));
  CHECK(factor(R"("factor": 4, "mscale": 2, "mscale_all_dim": 1)") ==
        doctest::Approx(1.2772588722 / 1.1386294361));
}

TEST_CASE("null turns off what absence leaves on") {
  CHECK(read_family("gemma2").logit_soft_cap == 30);
  CHECK(read_family("gemma2", R"("final_logit_softcapping": null)").logit_soft_cap == 0);
  CHECK(read_family("olmo2").pad_id == 1);
  CHECK(read_family("olmo2", R"("pad_token_id": null)").pad_id == -1);
  CHECK(read_family("phi3", R"("vocab_size": 100)").pad_id == -1);
  CHECK(read_family("gpt_neox", R"("pad_token_id": 1)").pad_id == -1);
  CHECK(read_family("smollm3", R"("num_key_value_heads": null)").layer(0).attention.kv_heads == 16);
}

TEST_CASE("what a family does not compute is refused by name") {
  const std::vector<std::array<const char*, 3>> cases = {
      {"llama", R"("dim": 2048, "n_layers": 16)", "dim to hidden_size, n_layers to num_hidden"},
      {"mistral", R"("n_kv_heads": 2)", "n_kv_heads"},
      {"gpt2", R"("d_model": 64)", "d_model to n_embd"},
      {"gpt2", R"("intermediate_size": 64)", "intermediate_size to n_inner"},
      {"llama", R"("num_local_experts": 8)", "num_local_experts 8"},
      {"qwen3", R"("moe_intermediate_size": 768)", "moe_intermediate_size"},
      {"qwen2", R"("rope_scaling": {"type": "dynamic", "factor": 2})", "dynamic"},
      {"qwen2", R"("rope_scaling": {"type": "default", "mrope_section": [1]})", "mrope_section"},
      {"qwen2", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"qwen2", R"("num_hidden_layers": 1, "layer_types": ["sliding_attention"])", "use_sliding"},
      {"qwen3", R"("layer_types": ["full_attention"])", "layer_types"},
      {"qwen3", R"("num_hidden_layers": 1, "layer_types": ["linear_attention"])", "linear_att"},
      {"qwen3", R"("auto_map": {"AutoModel": "own.Model"})", "auto_map"},
      {"qwen3", R"("architectures": ["Qwen3ForSequenceClassification"])", "architectures"},
      {"gemma2", R"("sliding_window": null)", "sliding_window"},
      {"gemma2", R"("hidden_activation": "relu2")", "relu2"},
      {"gemma3_text", R"("use_bidirectional_attention": true)", "use_bidirectional_attention"},
      {"gemma3_text", R"("rope_parameters": {"rope_theta": 5})", "rope_parameters"},
      {"phi3", R"("rope_scaling": {"type": "longrope", "short_factor": [1]})", "short_factor"},
      {"gpt_neox", R"("num_key_value_heads": 8)", "num_key_value_heads"},
      {"gpt_neox", R"("rotary_pct": 0.011)", "rotary_pct"},
      {"smollm3", R"("no_rope_layers": [1])", "no_rope_layers"},
      {"granite", R"("logits_scaling": 0)", "logits_scaling"},
      {"olmo2", R"("per_layer_config": {"0": {"intermediate_size": 8}})", "per_layer_config"},
      {"llama4", R"("text_config": {"model_type": "llama4_text"})", "text_config: model_type"},
      {"mixtral", R"("router_jitter_noise": 0.1)", "router_jitter_noise"},
      {"mixtral", R"("num_experts_per_tok": 9)", "num_experts_per_tok 9"},
      {"mixtral", R"("n_shared_experts": 2)", "n_shared_experts 2"},
      {"qwen2_moe", R"("num_local_experts": 8)", "num_local_experts 8"},
      {"qwen3_moe", R"("num_experts": 1025)", "num_experts 1025"},
      {"qwen3_moe", R"("mlp_only_layers": 3)", "mlp_only_layers"},
      {"olmoe", R"("clip_qkv": 8)", "clip_qkv"},
      {"gpt_oss", R"("swiglu_limit": 10)", "swiglu_limit"},
      {"gpt_oss", R"("num_experts_per_tok": 4, "experts_per_token": 2)", "experts_per_token"},
      {"deepseek_v3", R"("scoring_func": "softmax")", "scoring_func"},
      {"deepseek_v3", R"("moe_layer_freq": 2)", "moe_layer_freq"},
      {"deepseek_v3", R"("n_group": 7)", "n_group 7"},
      {"deepseek_v3", R"("n_group": 256)", "n_group 256"},
      {"deepseek_v3", R"("topk_group": 9)", "topk_group 9"},
      {"deepseek_v3", R"("topk_group": 1, "n_group": 64)", "num_experts_per_tok 8"},
      {"deepseek_v3", R"("v_head_dim": 512)", "v_head_dim"},
      {"deepseek_v3", R"("qk_nope_head_dim": 256)", "qk_nope_head_dim"},
      {"deepseek_v3", R"("qk_rope_head_dim": 63)", "qk_rope_head_dim"},
      {"deepseek_v3", R"("num_key_value_heads": 8)", "num_key_value_heads"},
      {"deepseek_v3", R"("attention_bias": true)", "attention_bias"},
  };
  for (const auto& item : cases)
    CHECK_THROWS_WITH_AS(read_family(item[0], item[1]), doctest::Contains(item[2]), InputError);
}

TEST_CASE("published configs with experts give their presets' layers") {
  const ModelSpec deepseek = read_family("deepseek_v3", R"("auto_map": {"AutoModel": "own.Model"},
      "ep_size": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc",
      "quantization_config": {"quant_method": "fp8"}, "max_position_embeddings": 163840,
      "rope_scaling": {"beta_fast": 32, "beta_slow": 1, "factor": 40, "mscale": 1.0,
          "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096, "type": "yarn"})");
  CHECK(deepseek.layer_pattern == find_preset("deepseek-v3")->layer_pattern);
  CHECK(deepseek.layer(0).attention.scale == doctest::Approx(0.1352337788));
  CHECK(scaling_of(deepseek).attention_factor == 1);
  CHECK(deepseek.quantized);
  CHECK(deepseek.notes.back().starts_with("it has a quantization_config"));
  const ModelSpec oss = read_family("gpt_oss", R"("experts_per_token": 4, "swiglu_limit": 7.0,
      "num_experts_per_tok": 4, "initial_context_length": 4096, "rope_theta": 150000,
      "rope_scaling": {"beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0, "rope_type": "yarn",
          "original_max_position_embeddings": 4096, "truncate": false})");
  CHECK(oss.layer_pattern == find_preset("gpt-oss-120b")->layer_pattern);
  CHECK(
      read_family("gemma3", R"("text_config": {}, "quantization_config": {"bits": 4})").quantized);
}

TEST_CASE("Qwen's experts are in the layers that the config names") {
  const ModelSpec model = read_family("qwen3_moe", R"("num_hidden_layers": 6,
      "num_local_experts": 16, "decoder_sparse_step": 2, "mlp_only_layers": [3])");
  std::vector<int> counts(6);
  for (int layer = 0; layer < 6; ++layer)
    counts[layer] = model.layer(layer).experts.value_or(ExpertsSpec()).count;
  CHECK(counts == std::vector{0, 16, 0, 0, 0, 16});
  CHECK_FALSE(read_family("qwen2_moe", R"("num_experts": 0)").has_experts());
  CHECK(windows_of(read_family("qwen2_moe", R"("use_sliding_window": true)")) ==
        std::vector{4096, 0});
}

TEST_CASE("LoRA takes latent attention, dense layers and shared experts, and no routed ones") {
  using Names = std::vector<std::string>;
  const ModelSpec& deepseek = *find_preset("deepseek-v3");
  CHECK(lora_modules(deepseek, {}).size() == 11);
  CHECK(lora_modules(deepseek, {"up_proj"}) == Names{"mlp.up_proj", "mlp.shared_experts.up_proj"});
  CHECK(lora_modules(*find_preset("mixtral-8x7b"), {}).size() == 4);
  for (const auto& item : {std::pair("deepseek-v3", "gate"),
                           {"deepseek-v3", "gate_up_proj"},
                           {"mixtral-8x7b", "w1"},
                           {"qwen3-30b-a3b", "up_proj"},
                           {"gpt-oss-20b", "router"},
                           {"qwen1.5-moe-a2.7b", "shared_expert_gate"}}) {
    CHECK_THROWS_WITH_AS(lora_modules(*find_preset(item.first), {item.second}),
                         doctest::Contains("neither routed experts"), InputError);
  }
}

TEST_CASE("sizes that are left to the defaults are named") {
  const ModelSpec model = read_family("llama", R"("hidden_size": 64, "vocab_size": 100)");
  CHECK(model.notes == std::vector<std::string>{
                           "the config leaves sizes to transformers' defaults: num_hidden_layers "
                           "32, num_attention_heads 32, intermediate_size 11008"});
  CHECK(read_family("gpt2", R"("hidden_size": 24, "n_head": 2, "n_layer": 1, "vocab_size": 9)")
            .notes.empty());
}

TEST_CASE("a multimodal config gives its language model") {
  const ModelSpec model = read_family("gemma3", R"("vision_config": {"hidden_size": 1152},
      "architectures": ["Gemma3ForConditionalGeneration"],
      "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34,
          "rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024})");
  CHECK(model.layer_pattern == find_preset("gemma3-4b")->layer_pattern);
  CHECK(parameter_count(model) == parameter_count(*find_preset("gemma3-4b")));
  CHECK(model.notes.at(0).starts_with("gemma3 is multimodal"));
}

}  // namespace
}  // namespace parorch
