// parorch schema: the JSON Schema of sweep files or of records.
#include "orchestrator/record/schema.hpp"

#include "common/base/error.hpp"
#include "common/base/words.hpp"
#include "orchestrator/cli/command.hpp"
#include "orchestrator/record/fields.hpp"

namespace parorch {
namespace {

int print_schema(Session& /*session*/, const Arguments& arguments) {
  const std::string kind = lower_case(arguments.text("KIND"));
  if (kind != "sweep" && kind != "record")
    throw InputError("the schemas are sweep and record, not \"" + kind + "\"");
  print(json_text(kind == "sweep" ? sweep_schema() : record_schema(), 1) + "\n");
  return 0;
}

}  // namespace

Command schema_command() {
  return {"schema",
          "Print the JSON Schema of sweep files or of results",
          {{"For an editor's completion", "parorch schema sweep > sweep.schema.json"}},
          "input.md",
          {{"KIND", "", "sweep or record"}},
          false,
          print_schema};
}

}  // namespace parorch
