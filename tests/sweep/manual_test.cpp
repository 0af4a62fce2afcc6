// The manual keeps up with the keys and the record.
#include <doctest/doctest.h>

#include "orchestrator/record/record.hpp"
#include "orchestrator/record/record_json.hpp"
#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

TEST_CASE("the manual names every key and every field of a record") {
  const Json keys_page = read_text("docs/configuration.md");
  for (const Key& key : config_keys())
    CHECK_MESSAGE(says(keys_page, '`' + key.name + '`'), key.name);
  const Json fields_page = read_text("docs/results.md");
  const Json record = record_json(invalid_record(resolve_config({}), ""));
  for (const auto& item : record.items())
    CHECK_MESSAGE(says(fields_page, '`' + item.key() + '`'), item.key());
}

}  // namespace
}  // namespace parorch::test
