// The keys of mixtures of experts.
#include <doctest/doctest.h>

#include "common/base/error.hpp"
#include "common/config/resolve.hpp"

namespace parorch::test {
namespace {

Resolved mixtral(Json keys, const Site& site = {}) {
  keys["model"] = "mixtral-8x7b";
  return resolve_config(keys, site);
}

TEST_CASE("the default of ranks allows ep, which the label has only above 1") {
  CHECK(mixtral({{"ep", 4}}).config.ranks == 4);
  CHECK(mixtral({{"ep", 2}}, {.gpus = 8}).config.ranks == 8);
  CHECK(mixtral({{"ep", 4}}, {.gpus = 6}).config.ranks == 4);
  CHECK(mixtral({{"ep", 4}, {"tp", 2}}).config.ranks == 8);
  CHECK_THROWS_AS(mixtral({{"ep", 32768}, {"tp", 32768}, {"pp", 32768}}), InputError);
  CHECK(strategy_label(mixtral({{"ep", 1}}).config) == "zero0");
  CHECK(strategy_label(mixtral({{"ep", 8}, {"strategy", "zero1"}}).config) == "zero1_ep8");
  CHECK(strategy_label(mixtral({{"ep", 8}, {"pp", 2}}).config) == "megatron_tp1_pp2_ep8");
}

TEST_CASE("the experts' keys change an id only where they change the work") {
  const std::string id = mixtral({}).id;
  CHECK(mixtral({{"ep", 1}, {"routing", "balanced"}, {"capacity_factor", 0}, {"router_loss", 0}})
            .id == id);
  CHECK(mixtral({{"routing", "learned"}}).id != id);
  CHECK(mixtral({{"router_loss", 0.01}}).id != id);
  CHECK(resolve_config({{"routing", "balanced"}, {"capacity_factor", 2}}).id ==
        resolve_config(Json::object()).id);
}

}  // namespace
}  // namespace parorch::test
