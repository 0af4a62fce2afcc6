// What report concludes, and its forms other than the page. page_test.py drives that.
#include "orchestrator/report/report.hpp"

#include <doctest/doctest.h>
#include <fmt/format.h>

#include <cstring>
#include <random>

#include "common/base/terminal.hpp"
#include "common/base/words.hpp"
#include "orchestrator/accept/readings.hpp"
#include "orchestrator/record/record_json.hpp"
#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

namespace fs = std::filesystem;
using report::Report;

constexpr const char* kOurs = "tests/data/results/schema1";
constexpr const char* kTheirs = "tests/data/results/parallelism-benchmark.json";

/// A stored record with another layout, whose steps stray by `noise` to either side.
Json made_up(const std::string& strategy, double rate, double noise = 0.001,
             const std::string& patch = "{}") {
  static const Json stored = Json::parse(read_text(std::string(kOurs) + "/results.json"))[2];
  Json record = stored;
  record["id"] = strategy + patch;
  record["strategy"] = record["config"]["strategy"] = strategy;
  record["throughput_samples_per_sec"] = rate;
  record["repeats"]["samples"] = {rate};
  record["step_ms"]["samples"] = {8e3 / rate / (1 + noise), 8e3 / rate, 8e3 / rate / (1 - noise)};
  record.merge_patch(Json::parse(patch));
  return record;
}

Json rankings(const Records& records) { return json_of(Report("", records))["rankings"]; }

TEST_CASE("the table of batch sizes names one whose speed is in doubt") {
  const auto at_batch = [](int batch, const char* more = "") {
    return made_up(
        "zero0", 100, 0.001,
        fmt::format(
            R"({{"batch_size": {0}, "num_gpus": 1, "num_microbatches": 1, "config": {{"batch": {0}, "global_batch": {0}}}{1}}})",
            batch, more));
  };
  const std::string text = terminal_text(Report(
      "", {at_batch(2), at_batch(4), at_batch(8, R"(, "figures": {"backward_passes": [2]})")}));
  CHECK(says(text, "the best layout for each batch size"));
  CHECK(says(text, "global batch 8 is left out"));
  CHECK(!says(text, "global batch 4 is left out"));
}

TEST_CASE("a difference inside the noise is a tie, and one outside it is not") {
  const Records records = {made_up("zero3", 80, 0.05), made_up("zero0", 100, 0.02),
                           made_up("zero1", 97, 0.02), made_up("zero2", 95, 0.02)};
  const Json layouts = rankings(records)[0]["layouts"];
  CHECK(column(layouts, "/layout") == Json{"zero0", "zero1", "zero2", "zero3"});
  CHECK(column(layouts, "/tie") == Json{true, true, false, false});
  CHECK(layouts[3]["ratio_low"].get<double>() == doctest::Approx(0.76));
  CHECK(layouts[3]["ratio_high"].get<double>() == doctest::Approx(0.84));
  const std::string text = terminal_text(Report("", records));
  CHECK(says(text, "fastest: zero0, in a tie with zero1\n"));
  CHECK(says(text, "80.0%   ±4.0%"));
  CHECK(says(text, "engine parorch, 2 ranks, fp32, recompute none"));

  const auto is_tie = [](const Json& slower) {
    return rankings({made_up("zero0", 100), slower})[0]["layouts"][1]["tie"] == true;
  };
  CHECK(is_tie(made_up("zero1", 99.2)));
  CHECK_FALSE(is_tie(made_up("zero1", 98.5)));
  CHECK(is_tie(made_up("zero1", 98.5, 0, R"({"step_ms": null})")));
  CHECK(is_tie(made_up("zero1", 90, 0, R"({"repeats": {"samples": [88, 90, 101]}})")));
}

TEST_CASE("speed is also given for each GPU, or for each rank where ranks have none of their own") {
  const std::string job = R"({"seq_len": 100, "config": {"backend": "cuda"}, "timing": ")";
  const Records measured = {made_up("zero0", 50, 0, job + "measured\"}")};
  CHECK(rankings(measured)[0]["layouts"][0]["tokens_per_sec_per_rank"] == 2500);
  CHECK(says(markdown_text(Report("", measured)), "| layout | status | tokens/s/GPU | MFU |"));
  CHECK(says(page_text(Report("", measured)), "<strong>2500.0</strong> tokens/s/GPU"));
  CHECK_FALSE(says(page_text(Report("", {made_up("zero0", 50, 0, job + "shared\"}")})), "/GPU"));
  const Report uneven("", {made_up("zero0", 50), made_up("zero1", 40, 0, R"({"num_gpus": 1})")});
  CHECK(says(markdown_text(uneven), "| tokens/s/rank | MFU | samples/s |"));
}

TEST_CASE("the reason for a win is what the records show") {
  const auto why = [](const std::string& winner, const std::string& rival, double rate = 50) {
    return rankings({made_up("zero0", 100, 0, winner), made_up("zero3", rate, 0, rival)})[0]["why"]
        .get<std::string>();
  };
  const auto profile = [](int matmul, int communication, const char* recompute = "none") {
    const Json parts = {{"matmul", matmul}, {"communication", communication}};
    return Json{{"breakdown", {{{"categories_ms", parts}}}}, {"config", {{"recompute", recompute}}}}
        .dump();
  };
  CHECK(why(profile(60, 20), profile(70, 90)) ==
        "zero0 beats zero3 chiefly by spending less time on exposed communication: 20.00 ms "
        "against 90.00 in one profiled step.");
  CHECK(says(why(profile(60, 20), profile(140, 20, "full")), "which recomputes activations"));
  CHECK(says(why(profile(60, 20), profile(10, 30)), "no breakdown"));
  CHECK(says(why(profile(60, 20), R"({"breakdown": null})"), "no breakdown"));
  CHECK(says(why(profile(60, 20), profile(70, 90), 99.9), "within the noise"));
  CHECK(says(why("{}", R"({"status": "OOM"})"), "no other layout fits in memory"));
  CHECK(says(why("{}", R"({"num_gpus": 1})"), "with more ranks for the same batch: 2 against 1"));
  const auto projected = [](int bubble_ms) {
    return Json{{"step_ms", {{"median", 100 + bubble_ms}}},
                {"projection", {{"exposed_communication_ms", 1}, {"bubble_ms", bubble_ms}}}}
        .dump();
  };
  CHECK(says(why(projected(0), projected(60)), "the pipeline bubble (modelled)"));
}

TEST_CASE("a long fine-tune's loss curve stays small, and starts where it resumed") {
  Json record = made_up("zero0", 1, 0, R"({"finetune": {"resumed_from": 7000, "held_out":
      [{"step": 0, "loss": 3.5}, {"step": 57000, "loss": 2.25}]}})");
  record["loss"] = std::vector(50'000, 2.5);
  const report::Figure figure = figures_of(Report("", {record})).back();
  CHECK(figure.name == "loss");
  for (const char* text : {"mean of 200 steps", "resumed from step 7000", "step 57000: 2.2500"})
    CHECK_MESSAGE(says(figure.svg, text), text);
  CHECK(figure.svg.size() < 10'000);
}

TEST_CASE("a legend explains what its tables show, once, and nothing else") {
  const std::string text =
      terminal_text(Report("", {made_up("zero3", 10), made_up("zero1_tp2_pp1", 5),
                                made_up("zero3", 9, 0.001, R"({"seq_len": 9})")}));
  for (const char* term : {"zero3 =", "zero1 =", "tpN =", "best ="}) {
    CHECK_MESSAGE(says(text, term), text);
    CHECK(text.find(term) == text.rfind(term));
  }
  CHECK_FALSE(says(text, "cpN"));
}

TEST_CASE("a table of long names wraps to the terminal, and loses nothing") {
  const std::string name = "zero1_tp8_pp16_cp2_ep64";
  std::vector<std::string> row(9, "12345");
  row.insert(row.begin(), {name, "sh8 rc7 sp v4 zb"});
  const std::string text = format_columns({row}, "llrrrrrrrrr");
  std::string first_column;
  for (const std::string& line : split(text, '\n')) {
    CHECK(text_width(line) <= kTerminalWidth);
    first_column += split(line, ' ').front();
  }
  CHECK(first_column == name);
}

TEST_CASE("only like is ranked with like") {
  for (const char* other : {R"({"machine": {"kind": "another"}})", R"({"gpu": "NVIDIA A40"})",
                            R"({"timing": "shared"})", R"({"timing": "projected"})",
                            R"({"config": {"global_batch": 16}})", R"({"batch_size": 8})",
                            R"({"seq_len": 16})", R"({"config": {"offload": "zenflow"}})"}) {
    const Json blocks = rankings({made_up("zero0", 100), made_up("zero1", 900, 0, other)});
    INFO(std::string(other));
    CHECK(column(blocks, "/layouts/0/ratio") == Json{1, 1});
  }
  const auto projected = [](const std::string& profile) {
    return made_up("zero3", 10, 0,
                   R"({"timing": "projected", "projection": {"hardware": ")" + profile + "\"}}");
  };
  CHECK(rankings({projected("A40"), projected("H100")}).size() == 2);
  CHECK(says(terminal_text(Report("", {projected("A40")})), "modelled from the A40 profile"));
}

TEST_CASE("runs of one config are one row, and other keys and engines show in the name") {
  Json elsewhere = made_up("zero0", 90);
  elsewhere["machine"]["hosts"] = {"n2"};
  const Json layouts =
      rankings({made_up("zero0", 110), elsewhere,
                made_up("zero0", 70, 0, R"({"config": {"recompute": "full"}})"),
                made_up("zero0", 50, 0, R"({"engine": "deepspeed"})")})[0]["layouts"];
  CHECK(column(layouts, "/layout") ==
        Json{"zero0 (parorch)", "zero0 (parorch) recompute=full", "zero0 (deepspeed)"});
  CHECK(layouts[0]["samples_per_sec"] == 100);
  CHECK(layouts[0]["samples_per_sec_high"] == 110);
  CHECK(layouts[0]["hosts"] == "n2 vm");
}

TEST_CASE(
    "a sweep ends with report's table, leaves the page, and its winner's command is that run") {
  const SweepDir sweep(R"({"defaults": {"model": "tiny", "backend": "cpu", "ranks": 2, "warmup": 0,
      "steps": 2, "seq": 8, "global_batch": 6, "env": {"A": "b c", "HF_TOKEN": "hf_secret"}},
      "include": [{"strategy": "zero2", "recompute": "full"}, {"tp": 3}, {"memory_limit": "1MB"}]})");
  const Finished swept = sweep.run({"--skip-oom"});
  const Finished reported = parorch_cli({"report", sweep.out});
  CHECK(reported.exit_code == 0);
  CHECK(says(reported.out, "OOM (predicted)"));
  CHECK(says(reported.out, "tp 3 does not divide"));
  CHECK(says(swept.err, reported.out));
  const std::string page = read_text(sweep.out + "/report.html");
  CHECK(says(page, "zero2 recompute=full"));
  CHECK_FALSE(says(page + reported.out, "hf_secret"));

  const Json winner =
      parorch_cli({"report", sweep.out, "--json"}).json()["rankings"][0]["layouts"][0];
  const std::string command = winner["command"].get<std::string>().substr(std::strlen("parorch"));
  const Finished again =
      Child({"sh", "-c", "\"$0\"" + command + " --env HF_TOKEN=hf_secret --json --out \"$1\"",
             built("parorch"), sweep / "again"})
          .wait();
  CHECK(again.json()["id"] == winner["id"]);
}

TEST_CASE("stored results of both formats give every form") {
  const TempDir dir;
  const Finished run = parorch_cli({"report", kOurs, kTheirs, "--svg", dir / "new/svg", "--csv",
                                    dir / "a.csv", "--markdown", "-"});
  CHECK(run.exit_code == 0);
  CHECK(says(run.out, "| zero3 | ok | 4305.9 | - | 31.3% | - | - | 28.1 GB |\n"));
  CHECK(says(run.out, "engine parallelism-benchmark, 1 rank, recompute not recorded"));
  CHECK(split(read_text(dir / "a.csv"), '\n').size() == 1 + 3 + 4);
  CHECK(says(read_text(dir / "new/svg/throughput.svg"), "× OOM"));
  CHECK(says(read_text(dir / "new/svg/throughput-2.svg"), "13767.7"));
  CHECK(says(read_text(dir / "new/svg/memory.svg"), "× OOM 7.1 MB"));
  CHECK(says(read_text(dir / "new/svg/time.svg"), "11.55 ms (exposed communication)"));
}

TEST_CASE("the memory figure's limit is a rank's part of a GPU that several share") {
  const auto limit_line = [](const std::string& timing, const std::string& bytes) {
    const Json record =
        made_up("zero0", 1, 0,
                R"({"timing": ")" + timing + R"(", "machine": {"devices": [{"memory_bytes": )" +
                    bytes + "}]}}");
    const std::string svg = figures_of(Report("", {record})).at(1).svg;
    return svg.substr(svg.rfind("class='line alarm' fill='none' stroke='#b84a00' d='M"), 58);
  };
  CHECK(limit_line("shared", "8e6") == limit_line("measured", "4e6"));
  CHECK(limit_line("shared", "8e6") != limit_line("measured", "8e6"));
}

TEST_CASE("bad input exits with 2, and overwrites nothing") {
  const TempDir dir;
  fs::copy(kTheirs, dir / "in.json");
  fs::copy(kTheirs, dir / "in.txt");
  fs::create_directory(dir / "empty");
  for (const Words& words : std::vector<Words>{{dir / "absent"},
                                               {dir / "empty"},
                                               {"--html", dir / "in.json", kOurs},
                                               {dir / "in.txt", "--csv", dir / "in.txt"},
                                               {kOurs, "--csv", dir / "a", "--html", dir / "a"},
                                               {kOurs, "--html", dir.path()},
                                               {kOurs, "--svg", dir / "in.txt"},
                                               {kOurs, "--csv", "-", "--json"},
                                               {kOurs, "--threshold", "0.1"}}) {
    const Finished run = parorch_cli(Words{"report"} + words);
    CHECK_MESSAGE(run.exit_code == 2, words.back());
    CHECK(run.out.empty());
  }
  CHECK(read_text(dir / "in.json") + read_text(dir / "in.txt") ==
        read_text(kTheirs) + read_text(kTheirs));
}

TEST_CASE("formulas, markup and escape codes stay text, and long rows fit the terminal") {
  const Report report(
      "",
      {made_up(
           "zero0", 1, 0,
           R"j({"model_size": "=SUM(1,\"2\")", "status": "crash", "error": "@a|<b>\u001b[2J\n*c*"})j"),
       made_up("zero1", 2),
       made_up("zero1", 1, 0, R"({"config": {"recompute": "full", "sequence_parallel": true,
               "virtual_stages": 2, "env": {"NCCL_ALGO": "Ring", "NCCL_PROTO": "LL128"}}})")});
  CHECK(says(csv_text(report), "training,\"'=SUM(1,\"\"2\"\")\","));
  CHECK(says(csv_text(report), ",'@a|"));
  CHECK(says(markdown_text(report), "@a\\|\\<b\\> \\[2J \\*c\\*"));
  const std::string text = terminal_text(report);
  CHECK_FALSE(says(text, "\x1b"));
  CHECK(says(text, "virtual_stages=2"));
  for (const std::string& line : split(text, '\n'))
    CHECK_MESSAGE((text_width(line) <= 100 || says(line, "parorch run")), line);
}

Json node(const std::string& name, double rate, const std::string& patch = "{}") {
  NodeRecord record = node_record({{"check", "sweep"},
                                   {"node", name},
                                   {"id", "a"},
                                   {"status", "ok"},
                                   {"error", nullptr},
                                   {"started", "1"}});
  read_training(record, Json::array({made_up("zero0", rate, 0.001, patch)}));
  return record_json(record);
}

Json findings(const Records& records, double threshold = 0.1) {
  return json_of(Report("", records, threshold))["findings"];
}

TEST_CASE("a node stands out past the threshold and the noise, by its latest record") {
  Records nodes = {node("n1", 100), node("n2", 85), node("n3", 101), node("n4", 95)};
  CHECK(column(findings(nodes), "/node") == Json{"n2"});
  CHECK(findings(nodes)[0]["ratio"].get<double>() == doctest::Approx(0.85));
  CHECK(column(findings(nodes, 0.03), "/node") == Json{"n2", "n4"});
  CHECK(findings(nodes, 0.2).empty());
  CHECK(column(findings({nodes[0], nodes[1]}), "/node") == Json{"n2"});

  const TempDir dir;
  write_text(dir / "nodes.json", array_text(nodes));
  CHECK(parorch_cli({"report", dir.path()}).exit_code == 1);
  CHECK(parorch_cli({"report", dir.path(), "--threshold", "20%"}).exit_code == 0);

  nodes.push_back(node("n2", 99));
  nodes.back()["started"] = "2";
  nodes.push_back(node("other-gpu", 10));
  nodes.back()["machine"]["cpu"] = "older";
  nodes.push_back(node("noisy", 80, R"({"step_ms": {"samples": [70, 100, 130]}})"));
  CHECK(findings(nodes).empty());
  const std::string text = terminal_text(Report("", nodes));
  CHECK(says(text, "noisy is too noisy to judge"));
  CHECK(says(text, "not judged on other-gpu"));
}

TEST_CASE("a slow or ailing GPU is named, and a pipeline's stages are not compared") {
  const auto with_gpus = [](double third_ms, int ecc_errors) {
    Json patch = {{"pp_size", 2}};
    int handle = 4;
    for (const double ms : {10.0, 10.0, third_ms, 20.0}) {
      patch["machine"]["devices"].push_back({{"handle", std::to_string(handle++)}});
      patch["breakdown"].push_back(
          {{"categories_ms", {{"matmul", ms}, {"communication", 30 - ms}}}});
      patch["telemetry"].push_back({{"throttle_reasons", {"power_cap"}}, {"ecc_uncorrected", 0}});
    }
    patch["telemetry"][1]["ecc_uncorrected"] = ecc_errors;
    return patch.dump();
  };
  const Json found = findings({node("n1", 100, with_gpus(20, 3)), node("n2", 95, with_gpus(25, 0)),
                               node("n3", 1, R"({"status": "timeout", "error": "it hung"})")});
  CHECK(column(found, "/kind") == Json{"alarm", "slow", "failed"});
  CHECK(column(found, "/gpu") == Json{"5", "6", nullptr});
  CHECK(says(found[1]["text"], "computation of stage 1"));
  CHECK(says(found[2]["text"], "it hung"));
}

TEST_CASE("accept records each command, and its failure") {
  const TempDir dir;
  const auto accept = [&](const std::string& words) {
    return parorch_cli(
        Words{"accept", "--json", "--out", dir.path()} + words_of(words + " --backend cpu"),
        {{"SLURMD_NODENAME", "n1"}});
  };
  CHECK(column(accept("probe --ranks 1").json()["readings"], "/unit") == Json{"TFLOP/s", "GB/s"});
  CHECK(accept("verify --ranks 2 --strategy zero3 --seq 8").exit_code == 0);
  CHECK(accept("comm --ranks 3 --pairs --sizes 1KB --iterations 2").json()["readings"].size() == 3);
  const Finished healthy = parorch_cli({"report", dir.path(), "--svg", dir / "svg"});
  CHECK(healthy.exit_code == 0);
  CHECK_FALSE(says(healthy.err, "skipped"));
  CHECK(says(read_text(dir / "svg/pair-bandwidth.svg"), "<title>2 and 1: "));

  CHECK(accept("comm --ranks 2 --sizes 1KB --fault wrong@1").json()["status"] == "NCCL-crash");
  CHECK(says(accept("run --model nothing").json()["error"], "nothing"));
  CHECK(column(parorch_cli({"report", dir.path(), "--json"}).json()["findings"], "/kind") ==
        Json{"failed", "failed"});
  CHECK(accept("report").exit_code == 2);
}

TEST_CASE("a record keeps its unknown fields, their order and odd values when a member is set") {
  const std::string stored =
      R"({"later":[1],"status":"oom","mfu":1,"num_gpus":"8","step_ms":{"p50":2,"median":3.5}})";
  TrainingRecord record = training_record(Json::parse(stored));
  CHECK(record.status.value() == Status::oom);
  CHECK(record.mfu.number() == 1);
  CHECK_FALSE(record.num_gpus.number());
  CHECK(record.num_gpus.text() == "8");
  CHECK(record.engine.is_absent());
  CHECK(record.failure->hint.is_null());
  CHECK(json_text(record_json(record)) == stored);
  record.step_ms.edit().median = 4.5;
  record.seq_len = 16;
  CHECK(json_text(record_json(record)) == R"({"later":[1],"status":"oom","mfu":1,"num_gpus":"8",)"
                                          R"("step_ms":{"p50":2,"median":4.5},"seq_len":16})");
}

TEST_CASE("no value in any field of a record breaks a report") {
  const Json pair = Json::parse(R"({"collective": "sendrecv", "status": "ok", "group": "pair",
      "members": [0, 1], "bytes": 1024, "busbw_gb_per_s": 2, "alarms": [{"kind": "a", "text": "b"}],
      "latency_us": {"median": 5, "samples": [4, 5]}})");
  Json curve = pair;
  curve["group"] = "flatview";
  const Records sound = {
      made_up("zero0", 5, 0.1, R"({"prediction": {"step_ms": 3}, "gpu": "A40"})"),
      pair,
      curve,
      made_up("zero1", 4, 0,
              R"({"finetune": {"resumed_from": 2, "held_out": [{"step": 2, "loss": 3}]}})"),
      node("n1", 1),
      node("n2", 2)};
  const Json odd =
      Json::parse(R"([null, -1, 0, 1e308, 1e-308, "<i>", true, [], {}, [[1]], {"a": 1}])");
  std::mt19937 random(1);
  for (int round = 0; round < 150; ++round) {
    Records records = sound;
    for (Json& record : records) {
      for (int change = 0; change < 4; ++change) {
        Json* value = &record;
        do {
          value = &*std::next(value->begin(), static_cast<int>(random() % value->size()));
        } while (value->is_structured() && !value->empty() && random() % 4 != 0);
        *value = odd[random() % odd.size()];
      }
    }
    // Read as any kind, a record is written back as it was.
    const std::string stored = array_text(records);
    CHECK(array_text(records_json(training_records(records))) == stored);
    CHECK(array_text(records_json(collective_records(records))) == stored);
    CHECK(array_text(records_json(node_records(records))) == stored);
    const Report report("", records);
    CHECK_FALSE(says(page_text(report), "<i>"));
    CHECK_NOTHROW(terminal_text(report), csv_text(report), json_of(report));
  }
}

}  // namespace
}  // namespace parorch::test
