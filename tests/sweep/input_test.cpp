// Files as people write them, the limits on them, and the schemas.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include "common/base/words.hpp"
#include "orchestrator/record/schema.hpp"
#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

Finished listing(const std::string& text, const char* command = "sweep") {
  const SweepDir sweep(text);
  return parorch_cli({command, sweep.file, "--list", "--json"}, {{"CUDA_VISIBLE_DEVICES", ""}});
}

std::string utf16(const std::string& ascii, bool big_endian, const std::string& mark) {
  std::string text = mark;
  for (const char letter : ascii)
    text += big_endian ? std::string{'\0', letter} : std::string{letter, '\0'};
  return text;
}

std::string numbers(int count) {
  Words all;
  for (int i = 1; i <= count; ++i) all.push_back(std::to_string(i));
  return "[" + joined(all) + "]";
}

void check_refusals(const std::vector<std::pair<std::string, std::string>>& cases,
                    const char* command) {
  for (const auto& item : cases) {
    const Finished run = listing(item.first, command);
    INFO(item.second, ": ", run.err.substr(0, 300));
    CHECK(run.exit_code == 2);
    CHECK(says(run.err, item.second));
  }
}

TEST_CASE("a sweep as people write it gives the clean file's configs") {
  const std::string clean =
      R"({"defaults": {"ranks": 2, "recompute": "full", "env": {"A": "x,] //"}},
      "matrix": {"model": ["1.3B"], "strategy": ["zero3"], "lr": [0.001]}, "include": [{"seq": 64}]})";
  const Json configs = listing(clean).json();
  REQUIRE(configs.size() == 2);
  for (const std::string& form :
       {"\xef\xbb\xbf" + clean + "\r\n", utf16(clean, false, "\xff\xfe"),
        utf16(clean, true, "\xfe\xff"), std::string(R"(// What's fastest?
             {"$schema": "x", "defaults": {"ranks": " 2", "Recompute": true, /* "a */ "env.A": "x,] //",},
             # 1.3B only
             "matrix": {"model": "1.3b", "strategy": "ZeRO-3", "lr": ["1e-3", /* more, */],},
             "include": {"seq_len": [64.0]},})"),
        std::string(
            "{defaults: {'ranks': 2, 'recompute': 'full', graph: True, fault: None,\r"
            "env: {A: 'x,] //'}}, matrix: {model: \u201c1.3B\u201d,\u00a0strategy: 'zero_3',"
            "lr: 0.001}, include: [{seq: 64}]}")}) {
    const Finished run = listing(form);
    INFO(form, run.err);
    REQUIRE(run.exit_code == 0);
    CHECK(run.json() == configs);
  }
}

TEST_CASE("UTF-16 keeps its letters beyond ASCII") {
  const std::string text = utf16(R"({"defaults": {"env.A": ")", false, "\xff\xfe") +
                           std::string("\xe9\x00\x3d\xd8\x80\xde", 6) + utf16("\"}}", false, "");
  const Finished run = listing(text);
  REQUIRE_MESSAGE(run.exit_code == 0, run.err);
  CHECK(says(run.json().dump(), "\"\u00e9\U0001f680\""));
}

TEST_CASE("UTF-16 without its byte-order mark is refused as that") {
  for (const char* command : {"sweep", "comm"}) {
    check_refusals({{utf16("{}", false, ""), "UTF-16 without a byte-order mark"},
                    {utf16("{}", true, ""), "UTF-16 without a byte-order mark"}},
                   command);
  }
}

TEST_CASE("what is ambiguous in a sweep is refused with its place") {
  check_refusals({{"{\"defaults\": {\n\"tp\": 1, // a: b\n\"env\": {\"X\": \":\"},\n\"tp\": 2,}}",
                   "\"tp\" is given twice, at line 2 and line 4"},
                  {R"({"defaults": {"tp": 1, "tp_size": 2}})", "tp is given twice"},
                  {R"({"defaults": {"env": {"A": 1}, "env.A": 2}})", "env.A is given twice"},
                  {R"({"defaults": {"tp": [1, 2]}})", "belongs in matrix"},
                  {R"({"defaults": {"seq": "1,024"}})", "whole number"},
                  {R"({"defaults": {"lr": NaN}})", "lr must be a number"},
                  {"{\"matrix\": {\"tp\":\n[1,,2]}}", "line 2"},
                  {"{\"name\": \"a\"}\n/* open", "line 2"},
                  {std::string("{\"name\": \"a\"}\n\0{}", 17), "line 2 has a NUL"}},
                 "sweep");
}

TEST_CASE("a sweep past a limit is refused before it is multiplied out") {
  const std::string thousand = numbers(1000);
  check_refusals(
      {{fmt::format(R"({{"matrix": {{"seed": {0}, "steps": {0}, "batch": {0}, "seq": {0}}}}})",
                    thousand),
        "1000000000000 configs, and the most is 1000000"},
       {fmt::format(
            R"({{"defaults": {{"env.A": "{1}"}}, "matrix": {{"seed": {0}, "steps": {0}}}}})",
            thousand, std::string(5000, 'a')),
        "multiplied out"},
       {R"({"exclude": )" + numbers(1001) + "}", "the most is 1000"},
       {"{\"defaults\":\n" + std::string(65, '['), "nested too deeply at line 2"},
       {R"({"defaults": {"command": ")" + std::string(99'999, '[') + "\"}}", "nested too deeply"},
       {R"({"defaults": {"ranks": 32769}})", "from 1 to 32768"}},
      "sweep");
  CHECK(says(parorch_cli({"sweep", "/dev/zero"}).err, "larger than 16.0 MB"));
}

TEST_CASE("a YAML file may merge sections, and its aliases count in full") {
  const std::string first =
      "first: &usual\n  comm_group: flatview\n  num_devices_per_node: 2\n"
      "  collective: {name: AllReduce, payload: {count: 8}}\n";
  const std::string merged = first + "second:\n  <<: *usual\n  num_devices_per_node: 3\n";
  CHECK(column(listing(utf16(merged, false, "\xff\xfe"), "comm").json(), "/group_size") ==
        Json{2, 3});
  std::string doubling = "a0: &a0 [x, x]\n";
  for (int i = 1; i < 40; ++i) doubling += fmt::format("a{0}: &a{0} [*a{1}, *a{1}]\n", i, i - 1);
  check_refusals({{doubling, "aliases written out"},
                  {"a: &a {<<: *a}", "nested too deeply"},
                  {first + first, ":5: first is given twice"},
                  {std::string(300'000, '#'), "larger than 256.0 kB"}},
                 "comm");
}

TEST_CASE("the published schemas are current") {
  INFO(
      "renew them: for kind in sweep record; do parorch schema $kind > schemas/$kind.schema.json; "
      "done");
  CHECK((Json::parse(read_text("schemas/sweep.schema.json")) == sweep_schema()));
  CHECK((Json::parse(read_text("schemas/record.schema.json")) == record_schema()));
}

TEST_CASE("the shipped sweeps and real records satisfy the schemas, and mistakes do not") {
  if (Child({"/bin/sh", "-c", "command -v jsonschema"}).wait().exit_code != 0)
    return skip("the program jsonschema is not installed");
  const auto validate = [](const std::string& kind, const Words& files) {
    Words command = {"/usr/bin/env", "jsonschema", "--error-format", "[{error.json_path}]"};
    for (const std::string& file : files) command = command + Words{"-i", file};
    return Child(command + Words{"schemas/" + kind + ".schema.json"}).wait();
  };
  Words shipped;
  for (const auto& entry : std::filesystem::directory_iterator("sweeps")) {
    if (entry.path().extension() == ".json") shipped.push_back(entry.path());
  }
  const Finished sweeps = validate("sweep", shipped);
  CHECK_MESSAGE(sweeps.exit_code == 0, sweeps.err);

  const SweepDir sweep(R"({"defaults": {"model": "tiny", "ranks": 2, "warmup": 0, "steps": 2},
      "include": [{"bind": "auto"}, {"tp": 3}, {"fault": "nan@0:1"}, {"command": ["false"]}]})");
  REQUIRE(sweep.run().json().size() == 4);
  parorch_cli(words_of("comm --ranks 2 --sizes 1KB --iterations 1 --out") + Words{sweep / "comm"});
  const Finished records =
      validate("record", {sweep.out + "/results.json", sweep / "comm/results.json",
                          "tests/data/results/schema1/results.json"});
  CHECK_MESSAGE(records.exit_code == 0, records.err);

  Json wrong = sweep.results()[0];
  wrong["num_gpus"] = "two";
  write_text(sweep.file, wrong.dump());
  CHECK(validate("record", {sweep.file}).exit_code == 1);
  write_text(sweep.file, R"({"defaults": {"tp": 0}, "matrix": {"stratgy": ["zero3"]}})");
  const Finished mistakes = validate("sweep", {sweep.file});
  CHECK(says(mistakes.err, "defaults.tp"));
  CHECK(says(mistakes.err, "matrix.stratgy"));
}

}  // namespace
}  // namespace parorch::test
