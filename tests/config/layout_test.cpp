// cp, shard_ranks, recompute_layers and pipeline_schedule.
#include <doctest/doctest.h>

#include "common/base/error.hpp"
#include "common/config/resolve.hpp"

namespace parorch::test {
namespace {

Resolved laid_out(const std::string& members, const Site& site = {}) {
  return resolve_config(Json::parse("{" + members + "}"), site);
}

TEST_CASE("cp multiplies the ranks, and ep and shard_ranks are taken from among them") {
  const Config config = laid_out(R"("tp": 2, "cp": 4)", {.gpus = 16}).config;
  CHECK(config.ranks == 8);
  CHECK(config.dp() == 1);
  CHECK(config.global_batch == laid_out(R"("ranks": 8)").config.global_batch);
  CHECK(strategy_label(config) == "megatron_tp2_pp1_cp4");
  CHECK(laid_out(R"("model": "mixtral-8x7b", "cp": 4, "ep": 8)").config.ranks == 8);
  CHECK(laid_out(R"("strategy": "zero3", "shard_ranks": 4)", {.gpus = 10}).config.ranks == 8);
  CHECK(laid_out(R"("shard_ranks": 4)").config.ranks == 1);
  CHECK(laid_out(R"("cp": 32, "global_batch": 1)").config.cp == 32);  // The model has 12 heads.
}

TEST_CASE("a key that refines a layout changes an id only where it changes the work") {
  const auto changes_id = [](const std::string& layout, const std::string& option) {
    return laid_out(layout).id != laid_out(layout + ", " + option).id;
  };
  const std::string sharded = R"("ranks": 4, "strategy": "zero3")";
  CHECK(changes_id(sharded, R"("shard_ranks": 2)"));
  CHECK(!changes_id(sharded, R"("shard_ranks": 4)"));
  CHECK(!changes_id(sharded, R"("shard_ranks": "All", "cp": 1)"));
  CHECK(!changes_id(R"("ranks": 4)", R"("shard_ranks": 3)"));
  CHECK(changes_id(R"("ranks": 4, "command": ["true"])", R"("shard_ranks": 2)"));
  CHECK(changes_id(R"("recompute": "full")", R"("recompute_layers": 0)"));
  CHECK(!changes_id(R"("recompute": "selective")", R"("recompute_layers": 2)"));
  CHECK(changes_id(R"("pp": 2)", R"("pipeline_schedule": "zero-bubble")"));
  CHECK(!changes_id(R"("pp": 2)", R"("pipeline_schedule": "1F1B")"));
  CHECK(!changes_id(R"("pp": 1)", R"("pipeline_schedule": "zero-bubble")"));
}

TEST_CASE("a preset takes any seq, and a model from files its own positions") {
  CHECK(laid_out(R"("model": "llama3-8b", "seq": 131072)").model.positions == 131072);
  CHECK(laid_out(R"("model": "llama3-8b", "seq": 64)").model.positions == 8192);
  CHECK_THROWS_WITH(laid_out(R"("model": "tests/data/reference/llama-tiny", "seq": 4096)"),
                    doctest::Contains("positions of llama-tiny"));
}

TEST_CASE("impossible large-job layouts name the nearest valid choice") {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {R"("cp": 0)", "cp must be a whole number from 1"},
      {R"("shard_ranks": 0)", "shard_ranks must be a whole number from 1"},
      {R"("recompute_layers": -1)", "recompute_layers must be a whole number from 0"},
      {R"("pipeline_schedule": "gpipe")", "zero-bubble"},
      {R"("cp": 4, "ranks": 7)", "tp 1 × cp 4 × pp 1; the nearest valid choice is ranks 8"},
      {R"("cp": 4, "ranks": 2)", "is ranks 4"},
      {R"("cp": 4, "seq": 100)", "is seq 96"},
      {R"("cp": 4, "seq": 100, "command": ["true"])", "is seq 96"},
      {R"("cp": 2, "tp": 4, "sequence_parallel": true, "micro_batch": 1, "seq": 20)", "is seq 16"},
      {R"("cp": 2, "ranks": 4, "global_batch": 3)", "among 2 data-parallel replicas"},
      {R"("ranks": 8, "strategy": "zero3", "shard_ranks": 5)", "is shard_ranks 4"},
      {R"("ranks": 8, "tp": 2, "strategy": "zero1", "shard_ranks": 8)", "is shard_ranks 4"},
      {R"("ranks": 8, "shard_ranks": 5, "command": ["true"])", "is shard_ranks 4"},
      {R"("model": "mixtral-8x7b", "ranks": 8, "ep": 4, "strategy": "zero3", "shard_ranks": 2)",
       "not a multiple of ep 4, and a ZeRO group must hold every expert; the nearest valid choice "
       "is "
       "shard_ranks 4"},
      {R"("model": "mixtral-8x7b", "ranks": 6, "cp": 2, "ep": 4)", "is ranks 8"},
      {R"("cp": 256, "global_batch": 100)", "global_batch to 85"},
      {R"("cp": 32768, "seq": 65536, "global_batch": 1)", "cp 32768 is too large"},
      {R"("tp": 32768, "cp": 32768, "pp": 32768, "ranks": 8, "command": ["true"])",
       "not a multiple"},
      {R"("tp": 32768, "pp": 32768, "cp": 32767, "ep": 32765, "shard_ranks": 32761,
          "strategy": "zero1")",
       "at most 1,000,000,000"},
      {R"("dtype": "fp8", "seq": 10, "batch": 1)", "a multiple of 16 tokens"}};
  for (const auto& item : cases) {
    CAPTURE(std::string(item.first));
    CHECK_THROWS_WITH_AS(laid_out(item.first), doctest::Contains(item.second), InputError);
  }
  CHECK(laid_out(R"("dtype": "fp8", "backend": "cuda", "command": ["true"])").config.fp8);
  CHECK(laid_out(R"("dtype": "fp8", "backend": "cpu")").config.dtype == DType::fp32);
  const Config on_gpu = resolve_config({{"dtype", "fp8"}, {"model", "tiny"}}, {.gpus = 1}).config;
  CHECK(on_gpu.dtype == DType::bf16);
  CHECK(on_gpu.grad_dtype == DType::bf16);
}

}  // namespace
}  // namespace parorch::test
