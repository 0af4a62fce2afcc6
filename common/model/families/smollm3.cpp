// SmolLM3: every fourth layer has no rotary embedding, and perhaps a window.
#include "common/base/error.hpp"
#include "common/model/decoder.hpp"

namespace parorch::families {
namespace {

ModelSpec read_smollm3(const ConfigJson& config) {
  ModelSpec model = read_decoder(config);
  read_attention_bias(config, model);
  read_mlp_bias(config, model);
  const int period = config.count("no_rope_layer_interval", 4);
  const auto rotates = [&](int layer) {
    if (!config.has("no_rope_layers")) return (layer + 1) % period != 0;
    // Despite its name, the list has 1 where a layer rotates.
    const Json& entry = config.by_layer("no_rope_layers", model.layers)[layer];
    if (entry == 1 || entry == true) return true;
    if (entry == 0 || entry == false) return false;
    throw InputError("no_rope_layers must hold 0 and 1, not " + entry.dump());
  };
  const bool slides = config.flag("use_sliding_window", false) && config.has("sliding_window");
  read_windows(config, model, [&](int layer) { return slides && !rotates(layer); });
  change_layers(model, [&](int index, LayerSpec& layer) {
    if (!rotates(index)) layer.attention.rotary.reset();
  });
  return model;
}

}  // namespace

Family smollm3() {
  return {.model_type = "smollm3",
          .title = "SmolLM3",
          .architectures = {"SmolLM3ForCausalLM"},
          .defaults = decoder_defaults(R"({"num_hidden_layers": 36, "num_attention_heads": 16,
              "num_key_value_heads": 4, "hidden_size": 2048, "intermediate_size": 11008,
              "vocab_size": 128256, "max_position_embeddings": 32768, "rope_theta": 2e6,
              "pad_token_id": 128004, "tie_word_embeddings": true})"),
          .read = read_smollm3,
          .names = kDecoderNames,
          .presets = {
              {"smollm3-3b", R"({"max_position_embeddings": 65536, "rope_theta": 5e6})"},
          }};
}

}  // namespace parorch::families
