// OLMo 3: OLMo 2 with a window in three layers of four, and rotary scaling only in the fourth.
#include "common/model/families/olmo.hpp"

namespace parorch::families {
namespace {

ModelSpec read_olmo3(const ConfigJson& config) {
  constexpr double kSlidingTheta = 5e5;
  ModelSpec model = read_olmo(config, {.rotary_by_kind = true});
  read_windows(config, model, [](int layer) { return layer % 4 != 3; });
  read_rotary_by_kind(config, model, kSlidingTheta);
  if (!config.has("rope_parameters") && config.number("rope_theta", 0) != kSlidingTheta) {
    model.notes.emplace_back(
        "as in transformers 5, rope_theta is for the full layers, and the sliding ones have "
        "500000; rope_parameters can set each");
  }
  return model;
}

}  // namespace

Family olmo3() {
  return {.model_type = "olmo3",
          .title = "OLMo 3",
          .architectures = {"Olmo3ForCausalLM"},
          .defaults = decoder_defaults(R"({"vocab_size": 50304, "pad_token_id": 1,
              "rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096})"),
          .read = read_olmo3,
          .names = olmo_names(),
          .presets = {
              {"olmo3-7b", R"({"vocab_size": 100278, "max_position_embeddings": 65536,
                  "rms_norm_eps": 1e-6, "pad_token_id": 100277,
                  "rope_scaling": {"rope_type": "yarn", "factor": 8,
                  "original_max_position_embeddings": 8192}})"},
              {"olmo3-32b", R"({"num_hidden_layers": 64, "num_attention_heads": 40,
                  "num_key_value_heads": 8, "hidden_size": 5120, "intermediate_size": 27648,
                  "vocab_size": 100278, "max_position_embeddings": 65536,
                  "rms_norm_eps": 1e-6, "pad_token_id": 100277,
                  "rope_scaling": {"rope_type": "yarn", "factor": 8,
                  "original_max_position_embeddings": 8192}})"},
          }};
}

}  // namespace parorch::families
