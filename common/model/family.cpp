#include "common/model/family.hpp"

namespace parorch {

namespace families {
#define PARORCH_FAMILY(name) Family name();
#include "families.inc"
#undef PARORCH_FAMILY
}  // namespace families

const std::vector<Family>& all_families() {
#define PARORCH_FAMILY(name) families::name(),
  static const std::vector<Family> table = {
#include "families.inc"
  };
#undef PARORCH_FAMILY
  return table;
}

const Family* find_family(std::string_view model_type) {
  const auto found = std::ranges::find(all_families(), model_type, &Family::model_type);
  return found == all_families().end() ? nullptr : &*found;
}

}  // namespace parorch
