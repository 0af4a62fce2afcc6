// PyTorch's tables and traces.
#include <fmt/format.h>

#include <random>

#include "common/analysis/claims.hpp"
#include "orchestrator/compare/names.hpp"
#include "tests/compare/support.hpp"

namespace parorch::test {
namespace {

constexpr const char* kProfiles = "tests/data/profiles/";

Json compared_samples(const std::string& a, const std::string& b) {
  return compared(kProfiles + a, kProfiles + b);
}

struct Row {
  std::string name;
  double host_ms;
  double device_ms;
  int calls;
};

/// As pasted, with collapsed spaces.
std::string table(const std::vector<Row>& rows, double device_ms) {
  std::string text =
      "------- -------\nName Self CPU % Self CPU CPU total % CPU total CPU time avg Self CUDA Self "
      "CUDA % CUDA total CUDA time avg # of Calls\n------- -------\n";
  for (const Row& row : rows) {
    text += fmt::format(
        "{0} 1.00% {1:.3f}ms 1.00% {1:.3f}ms {2:.3f}us {3:.3f}s {4:.2f}% {3:.3f}s {5:.3f}us {6}\n",
        row.name, row.host_ms, 1e3 * row.host_ms / row.calls, row.device_ms / 1e3,
        100 * row.device_ms / device_ms, 1e3 * row.device_ms / row.calls, row.calls);
  }
  return text + fmt::format(
                    "------- -------\nSelf CPU time total: 9.000s\nSelf CUDA time total: {:.3f}s\n",
                    device_ms / 1e3);
}

std::string volta_table() {
  return table({{"train_step", 0, 7000, 10},
                {"aten::mm", 50, 6000, 2000},
                {"volta_fp16_s884gemm_fp16_128x128_ldg8_f2f_nn", 0, 4000, 1200},
                {"record_param_comms", 30, 1000, 500},
                {"ncclKernel_ReduceScatter_RING_LL_Sum_half(ncclDevCom...", 0, 1000, 500},
                {"cudaLaunchKernel", 900, 400, 9000},
                {"aten::copy_", 20, 500, 100},
                {"void at::native::unrolled_elementwise_kernel<at::nat...", 0, 500, 100}},
               8000);
}

std::string blackwell_table() {
  return table({{"record_param_comms", 30, 15000, 500},
                {"nccl:_reduce_scatter_base", 0, 15000, 500},
                {"ncclDevKernel_ReduceScatter_Sum_f16_RING_LL(ncclDevK...", 0, 15000, 500},
                {"aten::mm", 50, 1000, 2000},
                {"nvjet_sm100_hsh_128x256_64x6_2x1_2cta_v_bz_NNT", 0, 1000, 2000},
                {"aten::copy_", 20, 500, 100}},
               16500);
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (std::size_t at = 0; (at = text.find(from, at)) != text.npos; at += to.size())
    text.replace(at, from.size(), to);
  return text;
}

Json event(const char* category, const std::string& name, double start_ms, double ms,
           int thread = 1, const Json& arguments = Json::object()) {
  return {{"ph", "X"},       {"cat", category},  {"name", name},
          {"pid", 0},        {"tid", thread},    {"ts", 1e12 + 1e3 * start_ms},
          {"dur", 1e3 * ms}, {"args", arguments}};
}

std::string trace(const std::vector<Json>& events, int rank = 0, int ranks = 1) {
  return Json{{"distributedInfo", {{"rank", rank}, {"world_size", ranks}}}, {"traceEvents", events}}
      .dump();
}

/// Each rank computes for its time, and then all reduce.
void write_ranks(const std::string& folder, const std::vector<double>& compute_ms, double wire_ms) {
  std::filesystem::create_directory(folder);
  for (int rank = 0; rank < std::ssize(compute_ms); ++rank) {
    const double own_ms = compute_ms[rank];
    const double wait_ms = std::ranges::max(compute_ms) - own_ms;
    write_text(fmt::format("{}/{}.pt.trace.json", folder, 9 - rank),
               trace({event("kernel", "ampere_sgemm_128x64_nn", 0, own_ms),
                      event("kernel", "ncclDevKernel_Generic_4(ncclDevComm*)", own_ms,
                            wait_ms + wire_ms, 2, {{"Collective name", "allreduce"}})},
                     rank, std::ssize(compute_ms)));
  }
}

TEST_CASE("two servers' pasted tables: all-gather explains the gap") {
  const Json found = compared_samples("fsdp-ampere.txt", "fsdp-hopper.txt");
  CHECK(found["causes"][0]["category"] == "communication");
  CHECK(found["causes"][0]["kernels"][0]["delta_ms"] == about(96'000 - 16'000));
  CHECK(cause(found, "matmul")["delta_ms"] == about(9'000 - 24'000));
  for (const char* words : {"all-gather explains the gap", "20,000 calls take 0.8 ms", "4.8 ms",
                            "80 s more", "matrix products are faster", "between nodes",
                            "Hopper kernels where A runs Ampere", "cannot decide"})
    CHECK_MESSAGE(says(found["verdict"], words), words);
}

TEST_CASE("a table's kernel counts once, under whatever rows it is listed") {
  const Json found = compared_texts(volta_table(), blackwell_table());
  CHECK(column(found["causes"], "/category") == Json{"communication", "matmul"});
  CHECK(column(found["causes"], "/a_ms") == Json{1000, 6000});
  CHECK(column(found["causes"], "/b_ms") == Json{15000, 1000});
  CHECK(found["a"]["explained"] == about(7500.0 / 8000));
  CHECK(found["b"]["explained"] == about(1));
  CHECK(says(found["causes"][0]["detail"], "reduce-scatter: the same 500 calls take 2 ms each"));
  CHECK(says(found["causes"][1]["detail"], "aten::mm: the same 2,000 calls"));
  CHECK(says(found["verdict"], "Blackwell kernels where A runs Volta"));
  CHECK(says(found["confirm"], "--group across_node --collective reducescatter"));
  CHECK(notes(found, "before 2.19 in A"));
  CHECK(says(compared_texts(blackwell_table(), volta_table())["verdict"], "B is faster"));
}

TEST_CASE("a row with a bare 0 counts, and one that cannot be read is counted") {
  const auto on_cpu = [](int ms, const char* more = "") {
    return fmt::format(
        "Name Self CPU % Self CPU CPU total % CPU total CPU time avg # of Calls\n"
        "gloo:all_reduce 0.00% 0.000us 0 {0}.000ms {0}.000ms 1\n"
        "aten::mm 100.00% 100.000ms 100.00% 100.000ms 2.000ms 50\n{1}"
        "------\nSelf CPU time total: 100.000ms\n",
        ms, more);
  };
  const Json found = compared_texts(on_cpu(600), on_cpu(80, "aten::add 1.00% ? 1.00% 4\n"));
  CHECK(found["a"]["total_ms"] == about(700));
  CHECK(cause(found, "communication")["delta_ms"] == about(-520));
  CHECK(notes(found, "B: 1 of its rows cannot be read"));
}

TEST_CASE("only a table's own total counts") {
  const std::string own = volta_table();
  const std::string foreign =
      "The evaluation:\nSelf CPU time total: 1.000s\nSelf CUDA time total: 30.000s\n";
  const std::string late_row = split(blackwell_table(), '\n').at(5) + "\n";
  for (const std::string& text : {own + foreign, foreign + own, own + late_row + foreign,
                                  own.substr(0, own.find("Self CPU time")) + foreign}) {
    const Json found = compared_texts(own, text);
    CHECK(found["b"]["total_ms"] == about(8000));
    CHECK(found["causes"].empty());
  }
}

TEST_CASE("ROCm's, DeepEP's and batched kernels are known, and unknown ones are counted") {
  for (const auto& [types, precision] : {std::pair("B_BS_BH", "bf16"),
                                         {"BBS_BH", "bf16"},
                                         {"BSS_BH", "bf16"},
                                         {"H_HS_BH", "fp16"},
                                         {"HB", "fp16"},
                                         {"F8_BS_BH", "fp8"},
                                         {"B8F8HS", "fp8"},
                                         {"I8II_BH", "int8"},
                                         {"S_MX_B", "tf32"},
                                         {"S_B", "fp32"},
                                         {"SB", "fp32"},
                                         {"DB", "fp64"}}) {
    compare::Profile profile;
    compare::add_kernel_evidence(
        profile, {{fmt::format("Cijk_Alik_Bljk_{}_Bias_S_SAV_MT256x128", types), 1}});
    CHECK(profile.facts.at(0).value == precision);
  }
  for (const char* name : {"void dpsk::ep::internode::dispatch<false, 8>(int4*)",
                           "deep_ep::intranode::combine<4>", "mscclKernel_Sum_half_LL"})
    CHECK(compare::kernel_meaning(name).category == Category::communication);
  for (const char* name :
       {"bmm_Bfloat16_E4m3E4m3_Fp32_t128x8x128", "void dpsk::grouped_gemm::fp8_gemm_kernel<7168>"})
    CHECK(compare::kernel_meaning(name).category == Category::matmul);
  const auto mixed = [](double fp8_ms) {
    return table({{"nvjet_sm90_tst_256x128", 0, 2000, 5}, {"bmm_E4m3", 0, fp8_ms, 5}},
                 2000 + fp8_ms);
  };
  CHECK_FALSE(notes(compared_texts(mixed(1000), mixed(3000)), "precision"));
  const std::string odd = table({{"my_kernel", 0, 3000, 5}, {"your_kernel", 0, 1000, 5}}, 4000);
  CHECK(notes(compared_texts(odd, volta_table()),
              "A: 2 of its kernels, with 4 s, cannot be classified"));
}

TEST_CASE("the cycles of one process add up, and other processes are ranks") {
  const TempDir folder;
  const auto put = [&](const std::string& name, int pid, double start_ms, double ms) {
    Json launch = event("cpu_op", "aten::mm", start_ms, 1);
    launch["pid"] = pid;
    const Json broken = {{"ph", "X"}, {"cat", "kernel"}};
    folder.put(
        name + ".json",
        Json{{"traceEvents", {launch, event("kernel", "sgemm", start_ms, ms), broken}}}.dump());
  };
  for (int i = 0; i < 3; ++i) {
    const std::string number = std::to_string(i);
    put("cycles/" + number, 7, 100 * i, 10);
    put("slow-cycle/" + number, 8, 100 * i, i == 2 ? 40 : 10);
    put("processes/" + number, i, 100 * i, 10);
    put("containers/" + number, 1, i, i == 2 ? 40 : 10);
  }
  const Json cycles = compared(folder / "cycles", folder / "slow-cycle");
  CHECK(cycles["a"]["total_ms"] == about(30));
  CHECK(cycles["b"]["total_ms"] == about(60));
  CHECK(cycles["slow_ranks"].empty());
  CHECK(notes(cycles, "1 events without a start"));
  const Json ranks = compared(folder / "processes", folder / "containers");
  CHECK(ranks["a"]["total_ms"] == about(10));
  CHECK(ranks["slow_ranks"] == Json{2});
}

TEST_CASE("a table reads the same however it was pasted") {
  const std::string clean = volta_table();
  const Json causes = compared_texts(clean, blackwell_table())["causes"];
  std::string wide = "\xff\xfe";
  for (const char letter : clean) wide += {letter, '\0'};
  const std::vector<std::string> forms = {
      replaced(clean, "\n", "\r\n"),
      replaced(clean, "CUDA", "GPU"),
      replaced(clean, " ", "\u00a0 "),
      replaced(replaced(clean, "us ", " \u00b5s | "), "\n", " |\n| "),
      replaced(replaced(replaced(clean, ".0", ",0"), ".5", ",5"), " 2000\n", " 2,000\n"),
      replaced(clean, "\n", "\\n"),
      "step 10 loss 3.2 12ms 14ms\n```\n" + clean + "```\nWhy so slow?",
      replaced("\n" + clean, "\n", "\n[rank0]:"),
      replaced(clean, "% 6.000s", "%\n6.000s"),
      replaced(replaced(clean, "# of Calls", "# of Calls Input Shapes"), "0\n", "0 [[4, 8], []]\n"),
      clean.substr(clean.find("train_step")),
      clean.substr(0, clean.rfind("------- -------")),
      clean + blackwell_table(),
      wide};
  for (const std::string& form : forms) {
    INFO(form);
    const Json found = compared_texts(form, blackwell_table());
    CHECK(found["causes"] == causes);
    CHECK(found["a"]["total_ms"] == about(8000));
  }
  CHECK(notes(compared_texts(clean + clean, clean), "only the first is read"));
  CHECK(notes(compared_texts(replaced(clean, "% 6.000s", "% 6.0?0s"), clean), "aten::mm"));
}

TEST_CASE("what a table leaves out is not taken for a cause") {
  const Row product = {"aten::mm", 50, 1000, 20};
  const Json hidden = compared_texts(table({product}, 2000), table({product}, 9000));
  CHECK(hidden["causes"].empty());
  CHECK(says(hidden["verdict"], "cannot decide"));
  CHECK(says(hidden["confirm"], "row_limit=-1"));
  const Json cut =
      compared_texts(table({product, {"aten::_flash_attention_forward", 5, 300, 4}}, 2000),
                     table({product}, 2000));
  CHECK(cut["causes"].empty());
  CHECK(notes(cut, "attention shows 300 ms less in B"));
}

TEST_CASE("tables with other columns, and of the CPU alone") {
  const auto cpu = [](const char* product, const char* total) {
    return fmt::format(
        "Name  Self CPU %  Self CPU  CPU total %  CPU total  CPU time avg  CPU Mem  Self CPU Mem  "
        "# of Calls\n"
        "aten::linear 1.00% 1.000ms 90.00% 9.000s 3.000ms 1.50 Mb 0 b 30\n"
        "aten::addmm 80.00% {0} 80.00% {0} 2.000ms 1.50 Mb -4 Kb 30\n"
        "aten::gelu 9.00% 9.000ms 9.00% 9.000ms 300.000us 0 b 0 b 30\nSelf CPU time total: {1}\n",
        product, total);
  };
  const Json threads = compared_texts(cpu("90.000ms", "100.000ms"), cpu("1.090s", "1.100s"));
  CHECK(column(threads["causes"], "/category") == Json::array({"matmul"}));
  CHECK(threads["causes"][0]["delta_ms"] == about(1000));

  const auto old = [](const char* time) {
    return fmt::format(
        "Name Self CPU total % Self CPU total CUDA total % CUDA total Number of Calls\n"
        "matmul 1.00% 1.000ms 50.00% {0} 10\nmm 1.00% 1.000ms 50.00% {0} 10\nCUDA time total: 1s\n",
        time);
  };
  CHECK(compared_texts(old("5.000ms"), old("8.000ms"))["causes"][0]["delta_ms"] == about(3));

  const auto loading = [](double step_ms) {
    return table({{"ProfilerStep*", step_ms, 0, 4},
                  {"enumerate(DataLoader)#_MultiProcessingDataLoaderIter...", step_ms - 1000, 0, 4},
                  {"aten::mm", 5, 1000, 20}},
                 1000);
  };
  const Json starved = compared_texts(loading(1010), loading(3010));
  CHECK(cause(starved, "idle")["delta_ms"] == about(2000));
  CHECK(says(starved["verdict"], "num_workers"));
}

TEST_CASE("fp32 is found as the precision of matmul, and not as another GPU") {
  for (const auto& forms :
       {std::pair(".txt", ".txt"), {".json.gz", ".json.gz"}, {".txt", ".json.gz"}}) {
    const Json found =
        compared_samples(std::string("base") + forms.first, std::string("fp32") + forms.second);
    INFO(found.dump());
    CHECK(column(found["causes"], "/category") == Json::array({"matmul"}));
    CHECK(found["causes"][0]["delta_ms"] == about(234.73 - 14.6));
    CHECK(says(found["verdict"], "B computes in fp32 where A uses bf16"));
    CHECK_FALSE(says(found.dump(), "Ampere"));
    CHECK_FALSE(says(found.dump(), "generation"));
  }
}

TEST_CASE("a wait for input is idle time, which only a trace shows") {
  const Json found = compared_samples("base.json.gz", "input-stall.json.gz");
  CHECK(column(found["causes"], "/category") == Json::array({"idle"}));
  CHECK(found["causes"][0]["operators"][0]["name"] == "outside any operator");
  CHECK(found["causes"][0]["operators"][0]["delta_ms"] > 80);
  const Json tables = compared_samples("base.txt", "input-stall.txt");
  CHECK(tables["causes"].empty());
  CHECK(says(tables["verdict"], "compare traces"));
}

TEST_CASE("a file against itself shows no cause, and --fail-above is a check") {
  for (const char* file : {"base.txt", "fp32.txt", "input-stall.json.gz"})
    CHECK(compared_samples(file, file)["causes"].empty());
  const auto exit_code = [](const std::string& a, const std::string& b, const char* limit) {
    return parorch_cli({"compare", kProfiles + a, kProfiles + b, "--fail-above", limit}).exit_code;
  };
  CHECK(exit_code("base.txt", "fp32.txt", "5%") == 1);
  CHECK(exit_code("base.txt", "fp32.txt", "2000%") == 0);
  CHECK(exit_code("fp32.txt", "base.txt", "5%") == 0);
  CHECK(exit_code("base.txt", "base.txt", "0%") == 0);
  CHECK(exit_code("base.txt", "base.txt", "much") == 2);
  CHECK(exit_code("base.txt", "README.md", "5%") == 2);
}

TEST_CASE("every rank's trace tells a slow rank from a slow link") {
  const TempDir folder;
  write_ranks(folder / "good", {10, 10, 10, 10}, 2);
  write_ranks(folder / "rank", {10, 10, 18, 10}, 2);
  write_ranks(folder / "link", {10, 10, 10, 10}, 10);
  const Json rank = compared(folder / "good", folder / "rank");
  CHECK(rank["slow_ranks"] == Json::array({2}));
  CHECK(column(rank["causes"], "/category") == Json::array({"matmul"}));
  CHECK(rank["causes"][0]["delta_ms"] == about(8));
  const Json link = compared(folder / "good", folder / "link");
  CHECK(link["slow_ranks"].empty());
  CHECK(says(link["verdict"], "all-reduce explains the gap"));
  CHECK(says(link["verdict"], "points to the links"));
  CHECK(says(compared(folder / "good/9.pt.trace.json", folder / "rank/9.pt.trace.json")["verdict"],
             "cannot decide between a slow link and a wait for a slow rank"));
}

TEST_CASE("a trace counts each moment once, and the same work against the same") {
  const auto overlapped = [](double wire_ms) {
    return trace({event("kernel", "sgemm", 0, 10), event("gpu_user_annotation", "forward", 0, 10),
                  event("kernel", "ncclKernel_AllReduce", 4, wire_ms, 2)});
  };
  CHECK(compared_texts(overlapped(1), overlapped(5))["causes"].empty());
  CHECK(compared_texts(overlapped(1), overlapped(9))["causes"][0]["delta_ms"] == about(3));

  const auto on_cpu = [](int steps, double loading_ms) {
    std::vector<Json> events;
    for (int step = 0; step < steps; ++step) {
      const double start_ms = step * (10 + loading_ms);
      events.insert(events.end(),
                    {event("user_annotation", fmt::format("ProfilerStep#{}", step), start_ms,
                           10 + loading_ms),
                     event("user_annotation", "enumerate(DataLoader)#next", start_ms, loading_ms),
                     event("cpu_op", "aten::stack", start_ms, loading_ms / 2),
                     event("cpu_op", "aten::linear", start_ms + loading_ms, 10),
                     event("cpu_op", "aten::addmm", start_ms + loading_ms + 1, 8)});
    }
    return trace(events);
  };
  const Json loading = compared_texts(on_cpu(2, 1), on_cpu(2, 6));
  CHECK(column(loading["causes"], "/category") == Json::array({"idle"}));
  CHECK(says(loading["causes"][0]["detail"], "in the data loader: 2 ms in A and 12 ms in B"));
  const Json longer = compared_texts(on_cpu(2, 1), on_cpu(6, 1));
  CHECK(longer["change"] == about(0));
  CHECK(says(longer["verdict"], "6 steps against 2"));
}

TEST_CASE("a damaged trace is refused, not half read") {
  const std::string whole = trace({event("kernel", "sgemm", 0, 1), event("kernel", "sgemm", 1, 1)});
  const std::string packed = read_text(kProfiles + std::string("base.json.gz"));
  for (const std::string& text : {whole.substr(0, whole.size() - 9), packed.substr(0, 20'000),
                                  "{\"traceEvents\": " + std::string(9999, '[')})
    CHECK_THROWS_WITH(compared_texts(whole, text), doctest::Contains("again"));
  CHECK_THROWS_WITH(compared_texts(whole, trace({})), doctest::Contains("no operators or kernels"));
  // The last is a character cut short, just before the closing quote.
  for (const char* name : {"sgemm\xff\t", "sgemm\xed\xa0\x80", "sgemm\xe5\x89"})
    CHECK(compared_texts(whole, replaced(whole, "sgemm", name))["causes"].empty());
  CHECK(
      compared_texts(whole, replaced(whole, "{}", R"({"GB/s": inf, "x":-nan})"))["causes"].empty());
  CHECK(says(compared_texts(whole, trace({event("kernel", "\u524d\u5411", 0, 9)}))["verdict"],
             "\u524d\u5411"));
}

TEST_CASE("kernels' names give their category and precision") {
  const std::vector<std::array<const char*, 3>> kernels = {
      {"turing_fp16_s1688gemm_fp16_256x128_ldg8_f2f_tn", "matmul", "fp16"},
      {"sm90_xmma_gemm_f32f32_tf32f32_f32_nt_n_tilesize128x128x32", "matmul", "tf32"},
      {"void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_128x128_16x5_nn_align4>", "matmul",
       "tf32"},
      {"sm89_xmma_gemm_e4m3bf16_e4m3f32_f32_tn_n", "matmul", "fp8"},
      {"Cijk_Alik_Bljk_BBS_BH_MT256x256x64_MI16x16x1", "matmul", "bf16"},
      {"void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64, cutlass::bfloat16_t>>",
       "attention", ""},
      {"fmha_cutlassF_f32_aligned_64x64_rf_sm80(Params)", "attention", ""},
      {"void split_embedding_forward_kernel<float>(fbgemm_gpu::FixedDivisor)", "other_compute", ""},
      {"triton_poi_fused_addmm_gelu_3", "other_compute", ""},
      {"void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float>>", "other_compute", ""},
      {"void multi_tensor_apply_kernel<TensorListMetadata<4>, AdamFunctor<float>>", "optimizer",
       ""},
      {"ncclAllReduceRingLLKernel_sum_f32(ncclColl)", "communication", ""},
      {"void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>", "communication", ""},
      {"Memcpy DtoD (Device -> Device)", "copy", ""}};
  for (const auto& kernel : kernels) {
    INFO(std::string(kernel[0]));
    CHECK(std::string(name_of(compare::kernel_meaning(kernel[0]).category)) == kernel[1]);
    compare::Profile profile;
    compare::add_kernel_evidence(profile, {{kernel[0], 1}});
    CHECK((profile.facts.empty() ? "" : profile.facts[0].value) == kernel[2]);
  }
}

TEST_CASE("claims on a timeline agree with counting tick by tick") {
  std::mt19937 random(1);
  for (int round = 0; round < 50; ++round) {
    std::vector<Claimant> claimants(12);
    for (Claimant& one : claimants) {
      one.start = static_cast<double>(random() % 20);
      one.end = one.start + static_cast<double>(random() % 8);
      one.level = random() % 3;
    }
    std::vector<double> expected(claimants.size());
    for (int tick = 0; tick < 28; ++tick) {
      std::map<int, std::vector<std::size_t>> running;
      for (std::size_t i = 0; i < claimants.size(); ++i) {
        if (claimants[i].start <= tick && tick < claimants[i].end)
          running[claimants[i].level].push_back(i);
      }
      if (running.empty()) continue;
      const std::vector<std::size_t>& first = running.begin()->second;
      for (const std::size_t i : first) expected[i] += 1 / static_cast<double>(first.size());
    }
    const std::vector<double> claimed = claimed_times(claimants);
    CHECK(std::ranges::equal(claimed, expected, [](double a, double b) { return a == about(b); }));
  }
}

}  // namespace
}  // namespace parorch::test
