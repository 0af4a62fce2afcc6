#include "orchestrator/classify/signatures.hpp"

#include <array>

namespace parorch {
namespace {

constexpr std::string_view kLessDeviceMemory =
    "lower micro_batch or seq, set recompute to full, or shard more (zero3, a larger tp or pp)";
constexpr std::string_view kLessHostMemory =
    "the host ran out of memory: ask for more (sbatch --mem), or use fewer ranks or data loader "
    "workers per node";
constexpr std::string_view kLowerRate =
    "lower lr, set clip, or train in bf16 or fp32 instead of fp16";
constexpr std::string_view kNcclDebug = "rerun with NCCL_DEBUG=INFO, and read the rank's log";

constexpr auto kSignatures = std::to_array<Signature>({
    // Before the warnings, since PyTorch's destructors report these as such.
    {Clue::device_fault,
     "uncorrectable ecc|uncorrectable nvlink|ecc_uncorrectable|fallen off the bus|gpu is lost|"
     "nvrm: xid|invalid access of peer gpu memory",
     "a hardware fault: check nvidia-smi -q and dmesg on that host, and avoid the GPU"},
    {Clue::device_fault, "device-side assert triggered|block: [*thread: [*assertion",
     "a kernel's assertion failed, often on a token id or position past its table: rerun with "
     "CUDA_LAUNCH_BLOCKING=1"},
    {Clue::device_fault,
     "illegal memory access|illegal_address|misaligned address|an illegal instruction was|"
     "unspecified launch failure|error_launch_failed|the launch timed out|memory access fault by "
     "gpu",
     "a kernel fault, not a lack of memory: rerun with CUDA_LAUNCH_BLOCKING=1 or under "
     "compute-sanitizer"},
    {Clue::device_fault,
     "driver version is insufficient|no kernel image is available|unsupported display driver|"
     "compiled with an unsupported toolchain",
     "the program was built for another GPU or a newer driver: compare with nvidia-smi"},

    {Clue::harmless,
     "^[w#|^[w |^w#### |^frame *: |nccl info|userwarning:|futurewarning:|this is not a failure|"
     "nan*skipping|non-finite*skipping|^for debugging consider passing|"
     "^compile with `torch_use_cuda_dsa",
     ""},
    {Clue::oom_retried,
     "out of memory*retry|out of memory*skipping|out of memory*attempting to recover|"
     "out of memory*reducing|out of memory*halving|out of memory*falling back|"
     "retrying*out of memory|skipping*out of memory",
     kLessDeviceMemory},

    // These mention memory, and no smaller model would help.
    {Clue::comm_own,
     "failed to bind nvlink sharp|transport/nvls*nccl warn cuda failure 1 |"
     "transport/nvls*nccl warn cuda failure 401",
     "NVLink multicast failed: set NCCL_NVLS_ENABLE=0, or have the Fabric Manager restarted"},
    {Clue::comm_own,
     "shared memory segment /dev/shm/nccl|failed to extend /dev/shm|posix_fallocate failed",
     "/dev/shm is too small for NCCL: enlarge it (docker --shm-size), or set NCCL_SHM_DISABLE=1"},
    {Clue::comm_own, "ibv_reg_mr*failed|ibv_create_*failed|register memory*fi_",
     "InfiniBand could not pin memory: raise ulimit -l, or set NCCL_IB_DISABLE=1"},
    {Clue::exception,
     "out of shared memory|insufficient shared memory|unable to write to file </torch_|"
     "unable to allocate shared memory",
     "/dev/shm is too small for the data loader: enlarge it (docker --shm-size), or use fewer "
     "workers"},

    {Clue::oom_killer,
     "oom_kill event|oom-kill event|out of memory: kill|srun: error:*out of memory|"
     "exceeded job memory limit|exceeded step memory limit|exceeded memory limit*being killed",
     kLessHostMemory},
    {Clue::oom,
     "^memoryerror|arraymemoryerror|std::bad_alloc|cannot allocate memory|can't allocate memory|"
     "defaultcpuallocator: not enough memory|failed to cuda host alloc|"
     "memory allocation of * bytes failed|memory allocation still failed",
     kLessHostMemory},
    {Clue::oom,
     "out of memory|out_of_memory|outofmemoryerror|cudaerrormemoryallocation|status_alloc_failed|"
     "device_allocation_failed|failed to cuda calloc|failed to cuda malloc|"
     "resource_exhausted*alloc|resourceexhaustederror|oom when allocating|"
     "cufft_alloc_failed|status_allocation_failed|cublas_status_not_initialized*cublascreate",
     kLessDeviceMemory},

    {Clue::diverged, "loss scale already at minimum|minimum loss scale reached", kLowerRate, false},
    {Clue::diverged,
     "found nan in|found inf in|unexpected result nan|unexpected result inf|returned nan values|"
     "gradients*is non-finite|floatingpointerror*nan|floatingpointerror*inf|"
     "error*loss is nan|error*loss is inf|error*loss is not finite|error*nan loss|"
     "error*non-finite loss|error*loss became|error*nan detected|error*nan in loss",
     kLowerRate},

    {Clue::time_limit, "cancelled at*due to time limit",
     "the job reached Slurm's time limit: ask for more with --time", false},
    {Clue::cancelled,
     "step #* on * cancelled at|job #* on * cancelled at|srun: error: node failure",
     "Slurm ended the job: sacct gives the reason", false},

    {Clue::exception,
     "^importerror|^modulenotfounderror|^oserror*cannot open shared object|symbol lookup error|"
     "error while loading shared libraries",
     "the installation is broken or incomplete on that host: check the environment and "
     "LD_LIBRARY_PATH"},
    {Clue::exception, "eaddrinuse|error*address already in use",
     "a port is taken: use the MASTER_PORT that parorch sets, not a fixed one"},
    {Clue::exception, "invalid device ordinal",
     "there are fewer GPUs than ranks: to share them, choose device LOCAL_RANK % device_count"},
    {Clue::exception,
     "error*no cuda gpus are available|error*no cuda-capable device|"
     "found no nvidia driver",
     "no usable GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES on that host"},
    {Clue::exception, "error*busy or unavailable",
     "if nvidia-smi shows the GPU in exclusive-process mode, it takes one process: give each rank "
     "a GPU that nothing else uses"},
    {Clue::exception, "^oserror*no space left on device|disk quota exceeded",
     "a disk is full: free some space, or write elsewhere"},
    {Clue::exception, "dataloader worker*killed by signal: killed",
     "a data loader worker got SIGKILL, which is often the host's OOM killer: check dmesg"},
    // Python's own sockets, and launchers that repeat a child's failure.
    {Clue::vague_crash,
     "^connectionreseterror|^connectionrefusederror|^brokenpipeerror|^eoferror|^requests.|^urllib|"
     "childfailederror|calledprocesserror|processexitedexception|"
     "cudnn_status_internal_error|cudnn_status_not_initialized",
     ""},

    {Clue::comm_own, "duplicate gpu detected|multiple ranks are using the same gpu",
     "two ranks chose one GPU: pick the device by LOCAL_RANK, or set share_gpus; MIG slices of a "
     "card count as one",
     false},
    {Clue::comm_own,
     "no socket interface found|unable to find address for|"
     "nccl warn*network * not found|failed to initialize any net plugin",
     "no usable network: set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME to one that `ip link` lists"},
    {Clue::comm_own, "peer access is not supported|nccl warn*system not yet initialized",
     "the GPUs cannot reach each other: check the Fabric Manager, or set NCCL_P2P_DISABLE=1"},
    {Clue::comm_own,
     "message truncated : receiv|op.preamble.length <= op.nbytes|mismatch between collectives|"
     "collective mismatch",
     "the ranks disagree on a collective or its size: rerun with TORCH_DISTRIBUTED_DEBUG=DETAIL",
     false},
    {Clue::comm_link,
     "net/ib*got completion|ibv_wc_retry_exc_err|ibv_modify_qp failed|net/ofi*completed with error|"
     "net/ib*async*fatal",
     "the fabric failed: check ibstat on both hosts, raise NCCL_IB_TIMEOUT, or set "
     "NCCL_IB_DISABLE=1"},
    {Clue::comm_link,
     "connect to*failed*no route to host|connect to*failed*network is unreachable|"
     "connect to*failed*timed out|connectfullmesh failed",
     "the ranks cannot reach each other: set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME, and check "
     "the firewall"},

    {Clue::hung, "watchdog got stuck|heartbeat monitor timed out",
     "a CUDA or NCCL call never returned on that rank: check its GPU with nvidia-smi"},
    {Clue::waited,
     "watchdog caught collective operation timeout|milliseconds before timing out|"
     "timed out waiting*for*operation|waiting for clients. #|socket timeout|wait timeout after|"
     "client socket has timed out|timed out initializing process group|"
     "application timeout caused pair closure|"
     "failed to pass monitoredbarrier|termination timeout for|deadline_exceeded|"
     "successfully reached monitoredbarrier|nccl timeout in|timed out in blocking wait",
     ""},
    {Clue::alerted,
     "flight recorder dump signal|received a dump signal|"
     "terminating the process after attempting to dump debug info",
     ""},
    {Clue::peer_lost,
     "connection closed by peer|connection closed by remote peer|connection reset by peer|"
     "remote process exited|ncclremoteerror|communicator was aborted|connection was likely closed|"
     "distnetworkerror*broken pipe|runtimeerror*broken pipe|nccl warn*broken pipe|"
     "distbackenderror*broken pipe|diststoreerror*broken pipe|"
     "connect*software caused connection abort|socketstartconnect*connection refused|"
     "socketpollconnect*connection refused|gloo*connection refused|gloo*socket closed|"
     "failed to recv, got 0 bytes|connection closed by localrank|"
     "distributed service detected fatal errors|stopped sending heartbeats",
     ""},
    {Clue::comm_vague,
     "nccl error|ncclsystemerror|ncclinternalerror|ncclunhandledcudaerror|ncclinvalidusage|"
     "ncclinvalidargument|nccl operation*failed:|nccl failure|failed, nccl|nccl_error|"
     "error*gloo/transport|gloo::ioexception",
     kNcclDebug},
});

}  // namespace

std::span<const Signature> signatures() { return kSignatures; }

}  // namespace parorch
