// plan, probe, --project and --skip-oom as a user runs them, on the CPU.
#include <doctest/doctest.h>

#include <set>

#include "common/analysis/hardware.hpp"
#include "common/plan/layouts.hpp"
#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

Finished cli(const std::string& words) { return parorch_cli(words_of(words)); }

Json run(const Words& flags) {
  const TempDir dir;
  return parorch_cli(words_of("run --json --warmup 1 --steps 2 --out " + dir / "out") + flags)
      .json();
}

/// A profile for the CPU that takes no time to make.
struct CpuProfile : TempDir {
  CpuProfile() {
    Hardware hardware = load_hardware("A40");
    hardware.gpu = false;
    write_text(file, hardware_text(hardware));
  }
  std::string file = *this / "cpu.json";
  std::string flag = " --hardware " + file;
};

/// The flags after `lead`, up to the next bracket or line.
Words flags_after(const std::string& text, const std::string& lead) {
  REQUIRE_MESSAGE(says(text, lead), text);
  const std::size_t first = text.find(lead) + lead.size();
  return words_of(text.substr(first, text.find_first_of("(\n", first) - first));
}

TEST_CASE("plan lists each layout once, best first, with the arena that every rank allocates") {
  const CpuProfile profile;
  const std::string keys = "--model tiny --ranks 4 --batch 1" + profile.flag;
  const Json plan = cli("plan --json " + keys).json();
  const Json times = column(plan, "/step_ms");
  CHECK(std::is_sorted(times.begin(), times.end()));
  std::set<std::string> configs;
  std::set<std::string> kinds;
  for (const Json& entry : plan) {
    const Json& config = entry["config"];
    CHECK(configs.insert(config.dump()).second);
    CHECK(config["global_batch"] == 4);
    if (!kinds.insert(entry["strategy"]).second) continue;
    Words flags = {"--model", "tiny", "--backend", "cpu"};
    for (const std::string key :
         {"ranks", "batch", "strategy", "tp", "pp", "micro_batch", "recompute", "sequence_parallel",
          "virtual_stages", "pipeline_schedule"}) {
      const Json& value = config[key];
      flags.push_back("--" + key + "=" +
                      (value.is_string() ? value.get<std::string>() : value.dump()));
    }
    const Json record = run(flags);
    CHECK(record["status"] == "ok");
    CHECK(record["arena_bytes"] == entry["arena_bytes"]);
  }
  CHECK(kinds.size() == 15);

  const Json held = cli("plan --json --tp 2 --recompute none " + keys).json();
  CHECK(held.size() > 1);
  CHECK(column(held, "/config/tp") == Json(held.size(), 2));
  CHECK(column(held, "/config/recompute") == Json(held.size(), "none"));
}

TEST_CASE("the winner's command line and the emitted sweep run, and carry their prediction") {
  const CpuProfile profile;
  const SweepDir sweep("");
  const std::string keys = "--model tiny --ranks 2 --memory-limit 8MB --steps 2" + profile.flag;
  const Finished plan = cli("plan --json --top 3 --emit " + sweep.file + " " + keys);
  const Json best = plan.json();
  const Json winner = run(flags_after(plan.err, "parorch run ") + words_of("--warmup 5"));
  CHECK(winner["status"] == "ok");
  CHECK(winner["arena_bytes"] == best[0]["arena_bytes"]);
  CHECK(winner["prediction"].is_null());

  const Json records = sweep.run(words_of(profile.flag)).json();
  CHECK(column(records, "/status") == Json(3, "ok"));
  CHECK(column(records, "/config") == column(best, "/config"));
  CHECK(column(records, "/prediction/step_ms") == column(best, "/step_ms"));
}

TEST_CASE("plan says how many GPUs would do, and writes DeepSpeed's config") {
  const TempDir dir;
  const std::string keys = "plan --model 6.7B --hardware a40 --deepspeed " + dir / "ds.json";
  const Finished one = cli(keys + " --ranks 1 --offload none");
  CHECK(one.exit_code == 1);
  CHECK(says(one.out, "Nothing fits on 1 GPU. 4 GPUs would do"));
  CHECK(!std::filesystem::exists(dir / "ds.json"));

  CHECK(cli(keys + " --ranks 4 --strategy zero3 --micro-batch 2").exit_code == 0);
  const Json config = Json::parse(read_text(dir / "ds.json"));
  CHECK(config["zero_optimization"]["stage"] == 3);
  CHECK(config["train_batch_size"] == 16);
  CHECK(config["train_micro_batch_size_per_gpu"] == 2);
  CHECK(config["gradient_accumulation_steps"] == 2);

  // Its own file is replaced, and anyone else's is kept.
  const std::string again = keys + " --ranks 4 --strategy zero3 --micro-batch 1";
  CHECK(cli(again).exit_code == 0);
  CHECK(!std::filesystem::exists(dir / "ds.json.old1"));
  write_text(dir / "ds.json", R"({"train_batch_size": 7})");
  CHECK(says(cli(again).out, "ds.json.old1"));
  CHECK(says(read_text(dir / "ds.json.old1"), "7"));
}

TEST_CASE("plan offers offload when nothing else fits, and counts the host's memory and time") {
  const TempDir dir;
  const std::string keys = "plan --model 6.7B --ranks 1 --micro-batch 4 --hardware A40 --json";
  const Finished offered = cli(keys + " --emit-deepspeed " + dir / "ds.json");
  CHECK(says(offered.err, "Nothing fits on 1 GPU without offload"));
  CHECK(says(offered.err, "--offload optimizer"));
  const Json plain = offered.json()[0];
  CHECK(plain["fits"] == true);
  // 14 bytes a parameter; and 30 of traffic at the profile's 40 GB/s.
  CHECK(plain["host_gb"].get<double>() == doctest::Approx(14 * 6.65).epsilon(0.01));
  CHECK(plain["step_ms"].get<double>() == doctest::Approx(30 * 6650 / 40.0).epsilon(0.1));
  CHECK(plain["offload_ms"] > plain["step_ms"].get<double>() / 2);
  CHECK(Json::parse(read_text(dir / "ds.json"))["zero_optimization"].contains("offload_optimizer"));

  const Finished small = cli(keys + " --host-memory 64GB");
  CHECK(small.json()[0]["fits"] == false);
  CHECK(says(small.err, "Offload needs at least 93."));

  const double waiting_ms = cli(keys + " --offload zenflow").json()[0]["step_ms"];
  const double late_ms = cli(keys + " --offload zenflow --overlap-step").json()[0]["step_ms"];
  CHECK(waiting_ms < plain["step_ms"].get<double>() / 2);
  CHECK(late_ms < waiting_ms);
  CHECK(late_ms == doctest::Approx(30 * 6650 / 40.0 / 4).epsilon(0.02));
}

TEST_CASE("a profile from before offload still opens, and says what it assumes") {
  const CpuProfile profile;
  Json json = Json::parse(read_text(profile.file));
  json.erase("host");
  write_text(profile.file, json.dump());
  const Finished plan = cli("plan --model tiny --ranks 1 --offload optimizer" + profile.flag);
  CHECK(plan.exit_code == 0);
  CHECK(says(plan.out, "host: assumed"));
}

TEST_CASE("bad input to the planning commands names its remedy") {
  const CpuProfile profile;
  Json json = Json::parse(read_text(profile.file));
  json["memory"]["gb_per_s"] = 0;
  write_text(profile / "zero.json", json.dump());
  json["hardware_schema"] = 2;
  write_text(profile / "newer.json", json.dump());
  const std::string out = " --model tiny --backend cpu --out " + profile / "out";
  for (const auto& [words, remedy] : std::map<std::string, std::string>{
           {"plan --hardware A40", "needs --ranks"},
           {"plan --ranks 2 --hardware H101", "H100"},
           {"plan --ranks 8 --tp 8 --hardware A40", "nearest valid choice is tp 6"},
           {"plan --ranks 2 --backend cpu --hardware A40", "probe --backend cpu"},
           {"plan --ranks 2 --hardware sweeps/full.json", "not a hardware profile"},
           {"plan --ranks 2 --hardware " + profile / "zero.json", "memory/gb_per_s must be"},
           {"plan --ranks 2 --hardware " + profile / "newer.json", "probe again"},
           {"plan --ranks 1 --hardware A40 --host-memory lots", "--host-memory"},
           {"run --offload zenflow --select-interval 7" + out, "select_interval 8"},
           {"run --topk-ratio 10" + out, "from 0 to 1"},
           {"probe --seq 64", "takes no seq"},
           {"probe --output " + profile / "zero.json", "would replace"},
           {"run --project" + out, "parorch probe"},
           {"run --hardware A40" + out, "a profile of a GPU"},
           {"run --project --copies 2" + out + profile.flag, "copies"}}) {
    const Finished finished = cli(words);
    INFO(finished.err);
    CHECK(finished.exit_code == 2);
    CHECK(says(finished.err, remedy));
  }
}

TEST_CASE("an OOM names flags that fit, on more ranks if it must") {
  for (const char* keys : {"--ranks 1 --memory-limit 4MB", "--ranks 2 --memory-limit 5MB",
                           "--pp 2 --batch 24 --memory-limit 5MB"}) {
    const Words flags = words_of("--model tiny --backend cpu") + words_of(keys);
    const Json record = run(flags);
    INFO(record.dump());
    REQUIRE(record["status"] == "OOM");
    CHECK(run(flags + flags_after(record["failure"]["hint"], "fits as: "))["status"] == "ok");
  }
}

TEST_CASE("--skip-oom starts nothing for a certain OOM, and a later sweep without it does") {
  const std::int64_t bytes = run(words_of("--model tiny --backend cpu"))["arena_bytes"][0];
  const SweepDir sweep(Json{{"name", "limits"},
                            {"defaults", {{"model", "tiny"}, {"backend", "cpu"}, {"steps", 1}}},
                            {"matrix", {{"memory_limit", {bytes - 1, bytes}}}}}
                           .dump());
  const Json skipped = sweep.run({"--skip-oom"}).json();
  CHECK(column(skipped, "/status") == Json{"OOM", "ok"});
  CHECK(skipped[0]["failure"]["phase"] == "predicted");
  CHECK(says(skipped[0]["failure"]["hint"], "fits as"));
  CHECK(!std::filesystem::exists(sweep.out + "/" + skipped[0]["logs"].get<std::string>() +
                                 "/rank0.log"));
  CHECK(sweep.run({"--skip-oom"}).json() == skipped);

  const Json tried = sweep.run().json();
  CHECK(tried[0]["status"] == "OOM");
  CHECK(tried[0]["failure"]["phase"] == "plan");
  CHECK(tried[1] == skipped[1]);
}

TEST_CASE("a config that --skip-oom skips keeps its prediction") {
  const CpuProfile profile;
  const SweepDir sweep(
      R"({"defaults": {"model": "tiny", "backend": "cpu"}, "matrix": {"memory_limit": ["1MB"]}})");
  const Json skipped = sweep.run({"--skip-oom", "--hardware", profile.file}).json();
  CHECK(skipped[0]["prediction"]["fits"] == false);
}

TEST_CASE("a projected run has the real arenas and finite data, and claims no loss") {
  const CpuProfile profile;
  for (const char* layout :
       {"--model tiny --ranks 64 --strategy zero3 --micro-batch 2",
        "--model tiny --ranks 8 --strategy zero1 --tp 2 --pp 2 --virtual-stages 2 --clip 1",
        "--model tests/data/reference/llama-tiny --ranks 8 --strategy zero2 --tp 2 --pp 2 "
        "--sequence-parallel --recompute full --seq 16 --repeat 2"}) {
    const Json record = run(words_of(layout + (" --backend cpu --project" + profile.flag)));
    INFO(record.dump());
    REQUIRE(record["status"] == "ok");
    CHECK(record["timing"] == "projected");
    CHECK(record["loss"].is_null());
    CHECK(record["grad_norm"].is_null());
    CHECK(record["step_ms"]["median"] > record["projection"]["bubble_ms"]);
    CHECK(record["projection"]["exposed_communication_ms"] > 0);
    const Json plan = cli("plan --json " + (layout + profile.flag)).json();
    const Json arenas = column(plan, "/arena_bytes");
    CHECK(std::find(arenas.begin(), arenas.end(), record["arena_bytes"]) != arenas.end());
  }
}

TEST_CASE("projected records neither replace measured ones nor are ranked with them") {
  const CpuProfile profile;
  const SweepDir sweep(R"({"name": "both", "matrix": {"pp": [2]},
                           "defaults": {"model": "tiny", "backend": "cpu", "steps": 2}})");
  sweep.run();
  const Json projected = sweep.run(words_of("--project" + profile.flag)).json();
  CHECK(sweep.run(words_of("--project" + profile.flag)).json() == projected);
  CHECK(sweep.results().size() == 2);

  const Json oom = sweep.run(words_of("--project --memory-limit 1MB" + profile.flag)).json();
  CHECK(oom[0]["status"] == "OOM");
  CHECK(oom[0]["timing"] == "projected");
}

constexpr const char* kSparse = "--model tests/data/reference/mixtral-tiny --seq 16 ";

TEST_CASE("tensor-parallel ranks of experts allocate alike, as plan takes them to") {
  const CpuProfile profile;
  for (const std::string model : {"mixtral", "gpt-oss", "deepseek-v3"}) {
    const std::string keys =
        "--model tests/data/reference/" + model +
        "-tiny --seq 16 --backend cpu --ranks 4 --tp 2 --pp 1 --ep 2 --strategy zero1 "
        "--micro-batch 4 --recompute none --sequence-parallel";
    CHECK(run(words_of(keys))["arena_bytes"] ==
          cli("plan --json " + keys + profile.flag).json()[0]["arena_bytes"]);
  }
}

TEST_CASE("plan searches ep, with the arenas that the ranks allocate") {
  const CpuProfile profile;
  const std::string keys =
      kSparse + std::string("--ranks 4 --batch 2 --micro-batch 2 --recompute none");
  const Finished plan = cli("plan --json --all " + keys + profile.flag);
  CHECK(says(plan.err, "--capacity-factor"));
  CHECK(!says(cli("plan --capacity-factor 2 " + keys + profile.flag).err, "worst case"));
  std::set<std::string> left = {"zero0", "zero0_ep4", "zero3_ep2", "zero2_tp1_pp2_ep2"};
  for (const Json& entry : plan.json()) {
    if (left.erase(entry["strategy"].get<std::string>()) == 0) continue;
    Json layout;
    for (const char* key :
         {"strategy", "tp", "pp", "ep", "sequence_parallel", "virtual_stages", "pipeline_schedule"})
      layout[key] = entry["config"][key];
    const Json record = run(words_of(keys + " --backend cpu " + flags_of(layout)));
    CHECK(record["strategy"] == entry["strategy"]);
    CHECK(record["arena_bytes"] == entry["arena_bytes"]);
  }
  CHECK(left.empty());
}

TEST_CASE("plan's free search is as good as one that is told ep") {
  const auto best_ms = [](const std::string& flags) {
    return cli("plan --json --model qwen3-30b-a3b --ranks 16 --seq 4096 --hardware H100" + flags)
        .json()[0]["step_ms"]
        .get<double>();
  };
  const double free_ms = best_ms("");
  for (const char* ep : {" --ep 1", " --ep 4", " --ep 8"}) CHECK(free_ms <= 1.02 * best_ms(ep));
}

TEST_CASE("a record counts dropped tokens and the experts' loads alike in any layout") {
  const std::string keys = kSparse + std::string("--backend cpu --global-batch 4 --micro-batch 2 ");
  const Json even = run(words_of(keys + "--routing balanced --ep 2"));
  CHECK(even["num_gpus"] == 2);
  CHECK(even["dropped_tokens"] == 0);
  CHECK(even["max_expert_load"] == 1);
  CHECK(even["active_parameters"] < even["parameters"]);
  CHECK(even["figures"].is_null());
  CHECK(even["breakdown"][0]["bubble_ms"] == 0);

  const Json alone = run(words_of(keys + "--capacity-factor 0.5"));
  CHECK(alone["dropped_tokens"] > 0);
  CHECK(alone["max_expert_load"] > 1);
  for (const char* layout : {"--ep 2 --tp 2", "--ranks 4 --pp 2"}) {
    const Json record = run(words_of(keys + "--capacity-factor 0.5 " + layout));
    for (const char* name : {"dropped_tokens", "max_expert_load"})
      CHECK(record[name] == alone[name]);
  }
  const TempDir dir;
  CHECK(
      says(cli("run " + keys + "--capacity-factor 0.5 --out " + dir / "a").out, "tokens dropped"));
  const Finished dense =
      cli("run --json --model tiny --steps 1 --router-loss 1 --out " + dir / "b");
  CHECK(says(dense.err, "router_loss does nothing"));
  CHECK(dense.json()["max_expert_load"].is_null());
}

TEST_CASE("expert layouts can be dry-run, projected and verified") {
  const CpuProfile profile;
  const TempDir dir;
  const std::string keys = kSparse + std::string("--backend cpu ");
  const Json dry = run(words_of(keys + "--ep 2 --tp 2 --dry-run"));
  CHECK(dry["strategy"] == "megatron_tp2_pp1_ep2");
  CHECK(dry["max_expert_load"] >= 1);

  const Json projected =
      run(words_of(keys + "--ranks 16 --ep 4 --strategy zero3 --project" + profile.flag));
  CHECK(projected["status"] == "ok");
  CHECK(projected["max_expert_load"].is_null());

  const Json verified =
      cli("verify --json --capacity-factor 1 --router-loss 0.1 --ranks 4 --ep 2 --strategy zero1 " +
          keys + "--out " + dir / "v")
          .json();
  CHECK(verified["ok"] == true);
}

TEST_CASE("a sweep's winner is repeated with its routing") {
  const SweepDir sweep(R"({"matrix": {"recompute": ["none", "full"]}, "defaults": {"backend": "cpu",
      "model": "tests/data/reference/mixtral-tiny", "seq": 16, "steps": 2, "ep": 2}})");
  sweep.run();
  CHECK(says(cli("report " + sweep.out).out, "--routing learned"));
}

TEST_CASE("an OOM of experts names ep") {
  const Words flags =
      words_of(kSparse + std::string("--backend cpu --ranks 4 --batch 1 --routing balanced"));
  const std::int64_t bytes = run(flags)["arena_bytes"][0];
  const Json record = run(flags + Words{"--memory-limit", std::to_string(bytes - 1)});
  CHECK(says(record["failure"]["hint"], "--ep "));
}

TEST_CASE("probe writes a profile that plan and run can use") {
  const TempDir dir;
  const Finished probe = cli("probe --backend cpu --seconds 0 --json --out " + dir / "out");
  REQUIRE_MESSAGE(probe.exit_code == 0, probe.err);
  const std::string file = dir / "out/hardware.json";
  CHECK(read_text(file) == probe.out);
  const Hardware hardware = load_hardware(file);
  CHECK(hardware.timings.at("matmul-nt").size() >= 8);
  CHECK(hardware.sources.at("computation") == "probed on 2 model shapes");
  if (hardware.devices_per_node > 1) CHECK(probe.json()["inside_node"].contains("all-to-all"));
  const Json record = run(words_of("--model tiny --backend cpu --hardware " + file));
  CHECK(record["prediction"]["step_error"].get<double>() ==
        doctest::Approx(record["prediction"]["step_ms"].get<double>() /
                            record["step_ms"]["median"].get<double>() -
                        1));
  CHECK(cli("plan --model tiny --ranks 2 --hardware " + file).exit_code == 0);
}

}  // namespace
}  // namespace parorch::test
