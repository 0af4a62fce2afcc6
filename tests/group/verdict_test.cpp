// The rules of classification, on evidence made up without a process. The messages follow the
// libraries' wording; the cases are model-labelled.
#include <doctest/doctest.h>

#include <csignal>
#include <random>

#include "orchestrator/classify/rank_outcome.hpp"
#include "tests/group/run_group.hpp"

namespace parorch::test {
namespace {

constexpr int kHangs = 1000;
constexpr int kNobody = -1;

/// What a rank prints at `at_s`, and its exit code, its negated signal or kHangs.
struct Act {
  std::string text;
  int end = 1;
  double at_s = 0.2;
};

struct Case {
  std::string name;
  std::vector<Act> ranks;
  Status status;
  int culprit;
};

std::string raised(const std::string& exception) {
  return "Traceback (most recent call last):\n  File \"train.py\", line 9, in <module>\n" +
         exception + "\n";
}

GroupEvidence act_out(const std::vector<Act>& acts, std::size_t chunk_bytes = 1 << 16) {
  GroupEvidence group{.deadline = Deadline::timeout, .limit_s = 3, .now_s = 3};
  for (const Act& act : acts) {
    RankEvidence& rank = group.ranks.emplace_back();
    for (std::size_t at = 0; at < act.text.size(); at += chunk_bytes) {
      rank.output.feed(OutputStream::err, act.text.substr(at, chunk_bytes), act.at_s);
    }
    rank.output.flush();
    if (act.end != kHangs) rank.exit = {std::max(act.end, 0), std::max(-act.end, 0), act.at_s};
  }
  return group;
}

void check(const std::vector<Case>& cases) {
  for (const Case& each : cases) {
    for (const std::size_t chunk_bytes : {1, 7, 1 << 16}) {
      const Verdict verdict = judge(act_out(each.ranks, chunk_bytes));
      INFO(each.name, ": ", verdict.error);
      CHECK(status_name(verdict.status) == status_name(each.status));
      CHECK(verdict.failure.rank.value_or(kNobody) == each.culprit);
    }
  }
}

Act hangs() { return {"", kHangs}; }
Act lost_peer(double at_s = 0.1) {
  return {raised("RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"), 1,
          at_s};
}
Act gave_up() {
  return {"[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)\n", -SIGABRT};
}
std::string torch_oom() {
  return raised("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.");
}
std::string nccl(const std::string& code, const std::string& last_error) {
  return raised("torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:94\n" + code +
                ": failed.\nLast error:\n" + last_error);
}

/// Each text on rank 1, which exits after a victim has.
void check_causes(Status status, const std::vector<std::string>& texts) {
  for (const std::string& text : texts) check({{text, {lost_peer(), {text}, hangs()}, status, 1}});
}

}  // namespace

TEST_CASE("each library's way of running out of memory is OOM") {
  check_causes(
      Status::oom,
      {raised("jaxlib._jax.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to "
              "allocate"),
       raised("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8,000 bytes"),
       raised(
           "torch.AcceleratorError: CUDA error: out of memory\nCompile with `TORCH_USE_CUDA_DSA` "
           "to enable device-side assertions."),
       raised("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 "
              "bytes"),
       raised(
           "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 745. GiB for an array"),
       raised("MemoryError"), raised("OSError: [Errno 12] Cannot allocate memory"),
       raised("RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
       raised("RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling "
              "`cublasCreate(handle)`"),
       raised("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB."),
       "terminate called after throwing an instance of 'std::bad_alloc'\n",
       "[CUDA ERROR] at file train_gpt2.cu:410:\nout of memory\n",
       nccl("ncclUnhandledCudaError", "Failed to CUDA calloc async 608 bytes"),
       std::string(10'000, 'x') + " CUDA out of memory " + std::string(10'000, 'y'),
       torch_oom() + "Exception ignored in: <function DeepSpeedCPUAdam.__del__>\n" +
           raised("AttributeError: 'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'"),
       torch_oom() + "\nDuring handling of the above exception, another exception occurred:\n\n" +
           raised("NameError: name 'log' is not defined"),
       torch_oom() + raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "),
       torch_oom() + " 30%|###       | 30/100 [00:30<01:10,  1.00it/s, loss=2.41]\n"});
}

TEST_CASE("errors that only mention memory or NCCL are crashes") {
  check_causes(
      Status::crash,
      {nccl("ncclUnhandledCudaError",
            "Cuda failure 700 'an illegal memory access was encountered'"),
       raised(
           "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error. It is possible "
           "that dataloader's workers are out of shared memory."),
       raised("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed."),
       raised("triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 9"),
       raised("AttributeError: module 'torch._C' has no attribute '_nccl_version'"),
       raised("RuntimeError: Distributed package doesn't have NCCL built in"),
       raised("    except torch.OutOfMemoryError:\nKeyError: 'input_ids'"),
       raised("ConnectionResetError: [Errno 104] Connection reset by peer"),
       "[W314 CUDACachingAllocator.cpp:3933] allocation failed: out of memory\n" +
           raised("KeyError: 1"),
       "CUDA out of memory at batch 64\nstep 1 loss 9.81\nbad checkpoint\n",
       torch_oom() + "trying batch 32\n" + raised("ValueError: shapes differ"),
       raised("ValueError: bad shard") + "NCCL WARN Connection closed by remote peer n2<4>\n",
       "thread 'main' panicked at src/main.rs:4:5:\nindex out of bounds\n", "no such dataset\n"});
}

TEST_CASE("failures of the collective library with no earlier cause are NCCL-crash") {
  check_causes(
      Status::nccl_crash,
      {nccl("ncclSystemError", "Call to ibv_reg_mr failed with error Cannot allocate memory"),
       nccl("ncclRemoteError", "NET/IB: Got completion from peer 10.0.0.2<4> with status=12"),
       nccl("ncclInternalError", "Bootstrap : no socket interface found"),
       nccl("ncclInternalError", "Attribute busid of node nic not found"),
       nccl("ncclSystemError",
            "socketStartConnect: Connect to 10.0.0.2<4> failed : No route to host"),
       "[NCCL ERROR] at file zero.cuh:160:\nunhandled system error\n"});
  check(
      {{"a link error beside a dead rank",
        {{nccl("ncclRemoteError", "NET/IB: Got completion with error 12"), 1, 0.1}, {"", -SIGSEGV}},
        Status::crash,
        1},
       {"one lost connection", {lost_peer(), hangs()}, Status::nccl_crash, kNobody}});
}

TEST_CASE("the cause is told from its victims") {
  const Act import_error{raised("ModuleNotFoundError: No module named 'apex'")};
  const std::string slurm_oom = "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0\n";
  check({
      {"a silent victim first", {{"", 1, 0.1}, {torch_oom(), 1, 0.5}}, Status::oom, 1},
      {"an unknown victim first",
       {{raised("RuntimeError: rpc"), 1, 0.1}, {torch_oom()}},
       Status::oom,
       1},
      {"two causes", {{raised("KeyError: 1"), 1, 0.6}, {raised("TypeError: 2")}}, Status::crash, 1},
      {"every rank alike", {import_error, import_error}, Status::crash, kNobody},
      {"every rank out of memory", {{torch_oom()}, {torch_oom()}}, Status::oom, kNobody},
      {"two errors of one type",
       {{raised("RuntimeError: a"), 1, 0.3}, {raised("RuntimeError: b")}},
       Status::crash,
       1},
      {"one exit code, one after the other", {{"", 1, 0.7}, {""}}, Status::crash, 1},
      {"a device fault that spreads",
       {{"an illegal memory access\n", 1, 0.7}, {"an illegal memory access\n"}},
       Status::crash,
       1},
      {"the only rank", {import_error}, Status::crash, 0},
      {"a victim that faults", {{lost_peer().text, -SIGSEGV, 0.1}, {"", 3}}, Status::crash, 1},
      {"a shell's 137", {lost_peer(), {"Killed\n", 137}}, Status::crash, 1},
      {"Slurm's word on another rank", {{slurm_oom, kHangs}, {"", -SIGKILL}}, Status::oom, 1},
      {"a rank that leaves", {lost_peer(0.3), {"", 0, 1.5}}, Status::crash, 1},
      {"a swallowed OOM", {lost_peer(0.3), {"error: CUDA out of memory\n", 0}}, Status::oom, 1},
      {"a handled exception",
       {{raised("OSError: no cache"), kHangs, 0.1}, {"", 2, 0.9}},
       Status::crash,
       1},
      {"time limit",
       {{"slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 9 DUE TO TIME LIMIT ***\n", -SIGTERM},
        {"", -SIGTERM}},
       Status::timeout,
       kNobody},
  });
}

TEST_CASE("ranks that give up waiting name the one that never came") {
  const Act gloo{raised(
      "RuntimeError: [unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation")};
  check({
      {"watchdogs", {gave_up(), hangs(), gave_up()}, Status::timeout, 1},
      {"Gloo", {gloo, lost_peer(0.19), hangs()}, Status::timeout, 2},
      {"the store",
       {{raised("torch.distributed.DistStoreError: Timed out after 601 seconds waiting for "
                "clients. 1/2 clients joined.")},
        hangs()},
       Status::timeout,
       1},
      {"its own monitor",
       {hangs(), {"[Rank 1] ProcessGroupNCCL's watchdog got stuck for 480 seconds\n", -SIGABRT}},
       Status::timeout,
       1},
      {"one comes late", {gave_up(), lost_peer(0.9), gave_up()}, Status::timeout, 1},
      {"all wait", {gave_up(), gave_up()}, Status::timeout, kNobody},
      {"two are silent", {gave_up(), hangs(), hangs()}, Status::timeout, kNobody},
      {"one left", {gave_up(), {"", 0, 0.1}, gave_up()}, Status::timeout, 1},
      {"one stays", {{"", 0}, {"", 0}, hangs()}, Status::timeout, 2},
  });
}

TEST_CASE("a specific cause wins over the message that wraps it, and gives the hint") {
  const std::string chained = "\nThe above exception was the direct cause of the following:\n\n";
  const std::vector<std::tuple<std::string, Status, std::string>> cases = {
      {nccl("ncclUnhandledCudaError", "Cuda failure 802 'system not yet initialized'"),
       Status::crash, "Fabric Manager"},
      {nccl("ncclSystemError", "Call to socket failed : Too many open files"), Status::nccl_crash,
       "ulimit -n"},
      {nccl("ncclSystemError", "Call to ibv_reg_mr_iova2 failed with error Bad address"),
       Status::nccl_crash, "nvidia_peermem"},
      {raised("OSError: [Errno 24] Too many open files"), Status::crash, "ulimit -n"},
      {raised("RuntimeError: can't start new thread"), Status::crash, "ulimit -u"},
      {raised("RuntimeError: basic_ios::clear") + chained +
           raised("CheckpointError: [Errno 28] No space left on device"),
       Status::crash, "disk"},
      {"an illegal memory access\nNVRM: Xid (PCI:0000:3b:00): 48, pid=7, DBE\n", Status::crash,
       "hardware"},
      {"unspecified launch failure\nblock: [1,0,0], thread: [3,0,0] Assertion `i < n` failed.\n",
       Status::crash, "assertion"}};
  for (const auto& [text, status, words] : cases) {
    check_causes(status, {text});
    CHECK_MESSAGE(contains(judge(act_out({{text}})).failure.hint, words), text);
  }
  check({{"a failed GPU faults its peers first",
          {{"unspecified launch failure\n", 1, 0.1}, {"uncorrectable ECC error\n", 1, 0.9}},
          Status::crash,
          1}});
}

TEST_CASE("the end of a link that failed is not the end that complained first") {
  const Act retries{"NCCL WARN NET/IB: Got completion from peer 10.0.0.2<4> with status=12\n", 1,
                    0.1};
  const auto later = [](const std::string& text) { return Act{text + "\n", kHangs, 0.9}; };
  const Act port = later("NET/IB : mlx5_0:1 Got non-fatal async event: port error(10)");
  const Act address = later("NET/IB : mlx5_0:1 GID table changed");
  check({
      {"its port", {retries, hangs(), port}, Status::nccl_crash, 2},
      {"its port, and watchdogs", {gave_up(), port, gave_up()}, Status::nccl_crash, 1},
      {"its address", {retries, address, hangs()}, Status::nccl_crash, 1},
      {"an address, and no link failed",
       {gave_up(), hangs(), {address.text + gave_up().text}},
       Status::timeout,
       1},
      {"its own error",
       {retries, {"NET/IB: Got completion from peer 10.0.0.1<4> with status=4 opcode=0\n", 1, 0.4}},
       Status::nccl_crash,
       1},
      {"all miss one peer", {retries, hangs(), retries}, Status::nccl_crash, 1},
      {"a port beside a crash", {port, {raised("KeyError: 1"), 1, 2}}, Status::crash, 1},
  });
}

TEST_CASE("mismatched collectives are the program's fault, and the status says how it ended") {
  const auto timed_out = [](const std::string& call) {
    return Act{"Watchdog caught collective operation timeout: WorkNCCL(" + call + ")\n", -SIGABRT};
  };
  const Act usual = timed_out("SeqNum=7, OpType=ALLREDUCE, NumelIn=8");
  const Act smaller = timed_out("SeqNum=7, OpType=ALLREDUCE, NumelIn=4");
  const Act ahead = timed_out("SeqNum=8, OpType=BROADCAST, NumelIn=1");
  const Act truncated{
      nccl("ncclInvalidUsage", "message truncated : receiving 8 bytes instead of 4")};
  const Act warned{"NCCL WARN collective mismatch error, local size 8 remote size 4\n" +
                   gave_up().text};
  const std::vector<Case> cases = {
      {"another size", {usual, smaller, usual}, Status::timeout, 1},
      {"another call", {usual, usual, ahead}, Status::timeout, 2},
      {"one against one", {usual, smaller}, Status::timeout, kNobody},
      {"NCCL notices", {lost_peer(), truncated}, Status::crash, kNobody},
      {"NCCL warns, and a watchdog ends it", {gave_up(), warned}, Status::timeout, kNobody}};
  check(cases);
  for (const Case& each : cases) CHECK(judge(act_out(each.ranks)).failure.hint == kMismatchHint);
  const Act sends = timed_out("SeqNum=7, OpType=SEND, NumelIn=4");
  const Act receives = timed_out("SeqNum=7, OpType=RECV, NumelIn=4");
  CHECK(judge(act_out({sends, receives})).failure.hint != kMismatchHint);
  CHECK(judge(act_out({usual, usual, ahead, ahead})).failure.hint != kMismatchHint);
}

TEST_CASE("what follows from a watchdog's timeout is no cause") {
  const auto asks = [](const std::string& size) {
    return raised("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate " + size);
  };
  for (const std::string& text : {asks("more than 1EB memory."), asks("131072.00 GiB."),
                                  raised("RuntimeError: CUDA error: unspecified launch failure")}) {
    const Act late{gave_up().text + text};
    check({{text, {hangs(), late, late}, Status::timeout, 0}});
  }
  const std::string told =
      "Received a dump signal. Last enqueued NCCL work: 7, last completed NCCL work: ";
  check({{"on another rank",
          {gave_up(), {asks("9000.00 GiB."), 1, 0.5}, hangs()},
          Status::timeout,
          2},
         {"with no timeout", {hangs(), {asks("9000.00 GiB.")}}, Status::oom, 1},
         {"garbage with no timeout", {hangs(), {asks("more than 1EB")}}, Status::crash, 1},
         {"in no collective when told",
          {gave_up(), {told + "7.\n", -SIGABRT}, {told + "6.\n", kHangs}},
          Status::timeout,
          1},
         {"named by a barrier",
          {{raised("RuntimeError: [Rank 0]: Ranks 2 failed to pass monitoredBarrier")},
           hangs(),
           hangs()},
          Status::timeout,
          2}});
}

TEST_CASE("an error that the rank went on from is not blamed") {
  const std::string optional = "ModuleNotFoundError: No module named 'apex'\nUsing LayerNorm\n";
  const std::string search = "Batch 64: CUDA out of memory\nBatch 32 fits\n";
  const std::string advice = "CUDA out of memory; consider reducing the batch\n";
  check({
      {"all hang", {{optional, kHangs}, {optional, kHangs}}, Status::timeout, kNobody},
      {"a straggler", {{optional, kHangs}, {optional + gave_up().text}}, Status::timeout, 0},
      {"a hang after a search", {{search, kHangs}, hangs()}, Status::timeout, kNobody},
      {"a fault after a search", {lost_peer(), {search, -SIGSEGV}}, Status::crash, 1},
      {"a victim after a search", {{search + lost_peer().text}, {"", 3}}, Status::crash, 1},
      {"a hang after advice", {{advice, kHangs}, hangs()}, Status::timeout, kNobody},
      {"another end after advice", {hangs(), {advice + "no such dataset\n"}}, Status::crash, 1},
      {"a fault on the way out",
       {hangs(), {"out of memory\nFatal Python error: Segmentation fault\nThread 1\n", -SIGSEGV}},
       Status::oom,
       1},
      {"a message of two lines",
       {hangs(), {torch_oom() + "See the manual\n", kHangs}},
       Status::oom,
       1},
  });
  check_causes(Status::oom, {advice, raised("RuntimeError: " + advice), search,
                             raised("torch.OutOfMemoryError: CUDA out of memory (no retry left)"),
                             raised("RuntimeError: cuFFT error: CUFFT_ALLOC_FAILED")});
}

TEST_CASE("only a collective library's exception makes a victim") {
  check_causes(Status::crash, {raised("httpx.ReadError: [Errno 104] Connection reset by peer"),
                               raised("botocore.exceptions.ReadTimeoutError: socket timeout"),
                               raised("KeyError: 'NCCL_ERROR_HANDLING'")});
  const std::string backend = "torch.distributed.DistBackendError: ";
  const std::string alert = "[E5] Observed flight recorder dump signal from another rank\n";
  for (const std::string& text :
       {raised(backend + "NCCL timeout in: NCCLUtils.cpp:159"),
        raised(backend + "Work WorkNCCL(SeqNum=5) timed out in blocking wait."),
        raised("RuntimeError: Rank 1 successfully reached monitoredBarrier, but received errors"),
        alert}) {
    check({{text, {gave_up(), {text, -SIGABRT}, {alert, kHangs}}, Status::timeout, 2}});
  }
  check({{"the store's host is gone",
          {{"no dataset\n", 1, 0.4}, {raised(backend + "store->get('0') got error: Broken pipe")}},
          Status::crash,
          0}});
}

TEST_CASE("a loss that stays not finite is diverged, and nothing else is") {
  for (const char* text : {"{'loss': nan, 'grad_norm': nan}\n", "step 4/9 | loss -nan (+nanz)\n",
                           "lm loss: INF | loss scale: 1.0\n", "train_loss=tensor(nan)\n",
                           "loss 2.1 | grad norm: nan\nloss 0.000E+00 | grad norm: nan\n",
                           "grad_norm=inf\nloss=0\ngrad_norm=nan\ntrain_loss=0.9\n",
                           "\r 3%|#  | 3/100 [00:03<01:10, loss=nan]"}) {
    check({{text, {{text, 0}, {"", 0}}, Status::diverged, kNobody}});
  }
  for (const char* text :
       {"loss nan\nloss 3.2\n", "loss 3.2 val_loss nan best loss: inf\n",
        "{'loss': 2.0, 'grad_norm': nan}\n", "loss info: fine\n", "loss_scale: inf\n",
        "loss 0.0 grad_norm nan\nloss 0.0 grad_norm nan\nloss 2.0 grad_norm 1.5\n",
        "loss 0.004 grad_norm nan\nloss 0.003 grad_norm nan\n", "loss is nan, skipping the batch\n",
        "nanoGPT infers\n"}) {
    check({{text, {{text, 0}, {"", 0}}, Status::ok, kNobody}});
  }
  check_causes(
      Status::diverged,
      {raised("AssertionError: Rank 1: found NaN in local forward loss calculation."),
       raised("RuntimeError: Function 'MulBackward0' returned nan values in its 0th output.")});
  check({{"stops itself",
          {{"Loss is nan, stopping training\n"}, lost_peer(0.4)},
          Status::diverged,
          kNobody}});
}

TEST_CASE("SIGKILL is OOM if the kernel has counted a kill") {
  GroupEvidence group = act_out({lost_peer(), {"", -SIGKILL}});
  group.ranks[0].oom_killed = true;
  group.ranks[1].oom_killed = true;
  const Verdict verdict = judge(group);
  CHECK(verdict.status == Status::oom);
  CHECK(verdict.failure.rank == 1);
  CHECK(contains(verdict.failure.hint, "--mem"));
}

TEST_CASE("an uncaught exception ends a group whose rank then hangs") {
  CHECK(!settled_at_s(act_out({hangs(), {torch_oom(), kHangs}})));
  const Act uncaught{"[rank1]: Traceback (most recent call last):\n[rank1]: KeyError: 1\n", kHangs};
  CHECK(settled_at_s(act_out({hangs(), uncaught})).value_or(99) < 15);
}

TEST_CASE("every pattern of the table can match, and is not hidden by an earlier row") {
  for (const Signature& signature : signatures()) {
    for (std::string_view rest = signature.patterns; !rest.empty();) {
      std::string line(rest.substr(0, rest.find('|')));
      rest.remove_prefix(std::min(rest.size(), line.size() + 1));
      INFO(line);
      CHECK((line.starts_with('^') || line.find_first_of("*#") >= 3));
      std::erase(line, '^');
      std::ranges::replace(line, '#', '7');
      CHECK(match_signature(line) == &signature);
    }
  }
}

TEST_CASE("random bytes give a verdict in valid UTF-8") {
  std::mt19937 random(1);
  const std::vector<std::string> parts = {
      "\n",        "\r",     "\033[", "[rank1]: ",     "%|", "]", "loss ",
      torch_oom(), "Error:", "  ",    lost_peer().text};
  for (int round = 0; round < 300; ++round) {
    std::string text;
    for (int i = 0; i < 60; ++i) {
      text += random() % 3 == 0 ? parts[random() % parts.size()]
                                : std::string(1, static_cast<char>(random()));
    }
    const Verdict verdict = judge(act_out({{text}, hangs()}, 1 + random() % 50));
    CHECK(verdict.status != Status::ok);
    CHECK_NOTHROW(Json({verdict.error, verdict.failure.evidence}).dump());
  }
}

TEST_CASE("ranks are named in runs") {
  CHECK(name_ranks({3}) == "rank 3");
  CHECK(name_ranks({0, 1, 2, 5, 7, 8}) == "ranks 0-2, 5, 7-8");
}

}  // namespace parorch::test
