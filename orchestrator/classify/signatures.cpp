#include "orchestrator/classify/signatures.hpp"

#include <array>

#include "orchestrator/classify/pattern_index.hpp"

namespace parorch {
namespace {

constexpr std::string_view kLessDeviceMemory =
    "GPU memory ran out: lower the batch size (micro_batch) or seq, recompute activations, or "
    "shard more (zero3, a larger tp or pp)";
constexpr std::string_view kLessHostMemory =
    "host memory ran out, not the GPU's: ask for more (sbatch --mem), or use less offload, or "
    "fewer ranks or data loader workers per node";
constexpr std::string_view kLowerRate =
    "lower lr, set clip, or train in bf16 or fp32 instead of fp16";
constexpr std::string_view kNcclDebug = "rerun with NCCL_DEBUG=INFO, and read the rank's log";
constexpr std::string_view kMoreFiles =
    "it reached the limit on open files: raise ulimit -n (nofile) in the job script, or look for a "
    "leak of file descriptors";

constexpr auto kSignatures = std::to_array<Signature>({
    // Before the warnings, since PyTorch's destructors report these as such.
    {Clue::hardware_fault,
     "fallen off the bus|gpu is lost|xid*): 79,|unable to determine the device handle|"
     "gpu requires reset",
     "a hardware fault: the GPU has fallen off the bus (Xid 79). Drain and reboot that host, and "
     "have its power, cooling and PCIe seating checked"},
    {Clue::hardware_fault,
     "uncorrectable ecc|ecc_uncorrectable|uncontained ecc|contained ecc error|xid*): 48,|"
     "xid*): 64,|xid*): 94,|xid*): 95,|xid*): 140,",
     "a hardware fault in GPU memory: drain that host, read nvidia-smi -q -d ECC,ROW_REMAPPER and "
     "the Xid in dmesg, and have the GPU reset or replaced"},
    {Clue::hardware_fault,
     "uncorrectable nvlink|nvlink_uncorrectable|xid*): 74,|xid*): 62,|xid*): 119,|xid*): 120,|"
     "xid*): 149,|sxid*, fatal,|hw exception by gpu",
     "a hardware fault: drain that host, read the Xid in dmesg and nvidia-smi nvlink -e, and have "
     "the GPU reset or the host rebooted"},
    {Clue::device_fault, "device-side assert triggered|block: [*thread: [*assertion",
     "a kernel's assertion failed, often on a token id or position past its table: rerun with "
     "CUDA_LAUNCH_BLOCKING=1"},
    {Clue::device_fault,
     "driver version is insufficient|no kernel image is available|unsupported display driver|"
     "compiled with an unsupported toolchain|forward compatibility was attempted|"
     "error*nvidia driver on your system is too old",
     "the program was built for another GPU or a newer driver: compare with nvidia-smi, and "
     "install a build that matches"},
    {Clue::device_fault,
     "illegal memory access|illegal_address|misaligned address|an illegal instruction was|"
     "the launch timed out|memory access fault by gpu|xid*): 13,|xid*): 31,",
     "a kernel fault, not a lack of memory: rerun with CUDA_LAUNCH_BLOCKING=1 or under "
     "compute-sanitizer"},
    {Clue::device_fault,
     "unspecified launch failure|error_launch_failed|invalid access of peer gpu memory|nvrm: xid",
     "a kernel or the hardware failed: look for an Xid in dmesg on that host, and drain it if the "
     "fault stays with it; else rerun with CUDA_LAUNCH_BLOCKING=1 or under compute-sanitizer"},

    {Clue::harmless,
     "^[w#|^[w |^w#### |^frame *: |nccl info|userwarning:|futurewarning:|this is not a failure|"
     "nan*skipping|non-finite*skipping|^for debugging consider passing|"
     "^compile with `torch_use_cuda_dsa|select_algorithm.py:|resource busy: *.nfs",
     ""},
    {Clue::oom_retried,
     "out of memory*retry|out of memory*skipping|out of memory*attempting to recover|"
     "out of memory*reducing|out of memory*halving|out of memory*falling back|"
     "retrying*out of memory|skipping*out of memory",
     kLessDeviceMemory},

    // These mention memory, and no smaller model would help.
    {Clue::comm_own,
     "failed to bind nvlink sharp|transport/nvls*nccl warn cuda failure 1 |"
     "transport/nvls*nccl warn cuda failure 401|transport/nvls*nccl warn cuda failure 'invalid",
     "NVLink multicast failed: set NCCL_NVLS_ENABLE=0, or have the Fabric Manager restarted"},
    {Clue::comm_own, "attaching to shared memory segment*(size 0)",
     "the ranks chose different kinds of host memory, as with uneven NUMA support: set "
     "NCCL_CUMEM_HOST_ENABLE=0"},
    {Clue::comm_own,
     "shared memory segment /dev/shm/nccl|failed to extend /dev/shm|posix_fallocate failed",
     "/dev/shm is too small for NCCL: enlarge it (docker --shm-size), or set NCCL_SHM_DISABLE=1"},
    {Clue::comm_own,
     "nccl warn*too many open files|accept failed: too many open files|call to *too many open "
     "files",
     kMoreFiles},
    {Clue::comm_own, "ibv_reg_mr*bad address|ibv_reg_dmabuf_mr*failed",
     "GPU memory could not be registered with the NIC: load nvidia_peermem, or turn GPUDirect RDMA "
     "off with NCCL_NET_GDR_LEVEL=LOC"},
    {Clue::comm_own, "ibv_reg_mr*failed|ibv_create_*failed|register memory*fi_",
     "InfiniBand could not pin memory: raise ulimit -l (memlock), or set NCCL_IB_DISABLE=1"},
    {Clue::exception, "out of resource*hardware limit|uses too much shared data",
     "a kernel needs more on-chip shared memory than this GPU has, and no GPU memory ran out: "
     "lower its block size or num_stages, or leave that part uncompiled"},
    {Clue::exception, "tried to allocate more than 1eb",
     "no lack of memory: the size is garbage, as after mismatched collectives. Every rank must "
     "make the same collective calls in the same order, each on its own device "
     "(torch.cuda.set_device)"},
    {Clue::exception,
     "can't start new thread|pthread_create*resource temporarily unavailable|"
     "thread creation failed|fork: retry: resource temporarily",
     "it reached the limit on threads and processes: raise ulimit -u, or lower OMP_NUM_THREADS and "
     "the data loader's workers"},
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
     "memory allocation of * bytes failed|memory allocation still failed|"
     "node running low on memory|exceeds the memory usage threshold|killed due to memory pressure|"
     "rayoutofmemoryerror",
     kLessHostMemory},
    {Clue::oom, "failed to cuda calloc|failed to cuda malloc|cuda failure*out of memory",
     "GPU memory ran out in NCCL, whose buffers come from what the framework has not reserved: "
     "leave headroom with a smaller batch size, or empty the allocator's cache first"},
    {Clue::oom,
     "out of memory|out_of_memory|outofmemoryerror|cudaerrormemoryallocation|status_alloc_failed|"
     "device_allocation_failed|"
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
    {Clue::taken_away, "cancelled at*due to node failure|srun: error: node failure",
     "a node failed, and the program is not at fault: sinfo -R names it. Resume with it excluded "
     "(sbatch --exclude)",
     false},
    {Clue::taken_away, "cancelled at*due to preemption|cancelled at*due to job requeue",
     "Slurm preempted or requeued the job, and the program is not at fault: resume from a "
     "checkpoint with sbatch --requeue, or use a partition or QOS that is not preempted",
     false},
    {Clue::cancelled, "step #* on * cancelled at|job #* on * cancelled at",
     "the job was cancelled, as by scancel: sacct gives the reason and the user", false},

    {Clue::exception,
     "triton*stale file handle|torchinductor*stale file handle|errno 116|stale file handle|"
     "filenotfounderror*triton/cache|filenotfounderror*torchinductor|triton/cache*file too short|"
     "triton/cache*cannot open shared object",
     "probably another host replaced a file on a network file system (NFS), as ranks that share a "
     "compiler's cache do: put TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR on a node-local disk"},
    {Clue::exception,
     "driver/library version mismatch|nvml_error_lib_rm_version|nvml_success == *nvmlinit",
     "the driver's libraries do not match the loaded kernel module, as after an update: reboot "
     "that host, or have the module reloaded"},
    {Clue::exception,
     "error*cuda unknown error|error*cuda driver initialization failed|cuda failure 999|"
     "cuda error: unknown error",
     "the driver on that host is in a bad state: check nvidia-smi and dmesg, and reload the "
     "nvidia_uvm kernel module or reboot"},
    {Clue::exception, "error*system not yet initialized|cuda failure*system not yet initialized",
     "the Fabric Manager is not running on that host, or is not of the driver's version: have "
     "nvidia-fabricmanager started"},
    {Clue::exception, "cannot re-initialize cuda in forked|cuda error: initialization error",
     "CUDA was used in a forked process: start workers with spawn, or keep them off the GPU"},
    {Clue::exception, "glibc_*not found|glibcxx_*not found|error*undefined symbol",
     "a library was built against another version than the one that is loaded: reinstall it for "
     "this PyTorch, CUDA and NCCL, and check LD_LIBRARY_PATH"},
    {Clue::exception,
     "^importerror|^modulenotfounderror|^oserror*cannot open shared object|symbol lookup error|"
     "error while loading shared libraries",
     "the installation is broken or incomplete on that host: check the environment and "
     "LD_LIBRARY_PATH"},
    {Clue::exception, "eaddrinuse|error*address already in use",
     "a port is taken: end what a former run left behind, or use a free MASTER_PORT, not a fixed "
     "one"},
    {Clue::exception, "invalid device ordinal",
     "there are fewer GPUs than ranks: to share them, choose device LOCAL_RANK % device_count"},
    {Clue::exception,
     "error*no cuda gpus are available|error*no cuda-capable device|"
     "found no nvidia driver|only supported with gpus, no gpus found",
     "no usable GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES on that host"},
    {Clue::exception, "error*busy or unavailable",
     "if nvidia-smi shows the GPU in exclusive-process mode, it takes one process: give each rank "
     "a GPU that nothing else uses"},
    {Clue::exception,
     "error*no space left on device|disk quota exceeded|pytorchstreamwriter failed writing|"
     "enforce fail*unexpected pos|error while serializing*i/o error|error while "
     "serializing*ioerror",
     "a write failed, most often on a full disk: check df and your quota, and free some space or "
     "write elsewhere"},
    {Clue::exception,
     "pytorchstreamreader failed reading|error while deserializing header|pickle data was "
     "truncated",
     "a checkpoint is cut short or damaged, as when a job ends while it saves: load an earlier "
     "one, or copy it again"},
    {Clue::exception, "error building extension|cudamismatchexception",
     "an extension did not compile: nvcc must match PyTorch's CUDA version, and a stale build must "
     "be deleted from TORCH_EXTENSIONS_DIR"},
    {Clue::exception, "429 client error|error*too many requests for url",
     "a server limits its requests, and every rank makes them: download once before the job, and "
     "set HF_HUB_OFFLINE=1"},
    {Clue::exception, "error*too many open files|received 0 items of ancdata", kMoreFiles},
    {Clue::exception,
     "errno 5] input/output error|transport endpoint is not connected: |"
     "cannot send after transport endpoint shutdown",
     "a file system failed on that host: check its mounts and dmesg, and retry"},
    {Clue::exception, "expected to have finished reduction in the prior iteration",
     "some parameters got no gradient: freeze the unused parameters, or pass "
     "find_unused_parameters=True to DDP"},
    {Clue::exception, "expected to mark a variable ready only once",
     "DDP saw a gradient twice: checkpoint with use_reentrant=False, or pass static_graph=True"},
    {Clue::exception, "fatal python error: bus error|dataloader worker*killed by signal: bus error",
     "/dev/shm may be full: enlarge it (docker --shm-size), or use fewer workers. Else a mapped "
     "file has changed"},
    {Clue::exception, "dataloader worker*killed by signal: killed",
     "a data loader worker got SIGKILL, which is often the host's OOM killer: check dmesg"},
    {Clue::vague_crash, "received signals.sighup death|received 1 death signal",
     "the terminal closed and sent SIGHUP, which torchrun obeys even under nohup: use tmux, setsid "
     "or sbatch",
     false},
    {Clue::vague_crash,
     "signalexception*got signal|^keyboardinterrupt|dataloader worker*killed by signal: terminated",
     "a person or a scheduler sent a signal, and the log does not say which: sacct or the pod's "
     "events show a cancellation or preemption",
     false},
    {Clue::vague_crash,
     "dataloader worker*exited unexpectedly|worker died or was killed|worker process has died",
     "a worker process died without an error message. Most often host memory ran out: check dmesg "
     "on that host"},
    // Python's own sockets, and launchers that repeat a child's failure.
    {Clue::vague_crash,
     "^connectionreseterror|^connectionrefusederror|^brokenpipeerror|^eoferror|^requests.|^urllib|"
     "childfailederror|calledprocesserror|processexitedexception|processraisedexception|"
     "actordiederror|rayactorerror|trainingfailederror|"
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
    {Clue::comm_own, "peer access is not supported|p2p is disabled between nvlink",
     "the GPUs cannot reach each other: check the Fabric Manager, or set NCCL_P2P_DISABLE=1"},
    {Clue::comm_own, "mnnvl is available but not working|mnnvl*not supported on this system",
     "NVLink between hosts needs IMEX: check nvidia-imex-ctl and its channels, or set "
     "NCCL_MNNVL_ENABLE=0"},
    {Clue::comm_own, "net/ib*incompatible devices|net/ib*device is incompatible",
     "the NICs mix InfiniBand and RoCE: choose those of one kind with NCCL_IB_HCA"},
    {Clue::comm_own, "vni_not_found|vni not found",
     "Slingshot gives each job step its own network: start all ranks with one srun, or pass "
     "--network=job_vni, and single_node_vni on one node",
     false},
    {Clue::comm_own,
     "warn net/ofi unable to register memory|warn net/ofi couldn't open|warn "
     "net/ofi*endpoint*failed",
     "libfabric refused a request: check fi_info and ulimit -l on that host, and that its version "
     "suits the NCCL plugin; FI_LOG_LEVEL=warn says more"},
    {Clue::comm_own, "mismatched nccl version|nccl warn*wrong type # != #|wrong magic",
     "the ranks do not run the same NCCL, or something else connects to its port: load the same "
     "environment on every host",
     false},
    {Clue::comm_own,
     "got completion*status=4 |got completion*with error 4,|got completion*loc_prot_err|"
     "got completion*status=2 |got completion*loc_qp_op_err",
     "this host's NIC could not reach GPU memory: turn PCIe ACS or the IOMMU off, or set "
     "NCCL_NET_GDR_LEVEL=LOC"},
    {Clue::mismatch,
     "message truncated : receiv|op.preamble.length <= op.nbytes|mismatch between collectives|"
     "collective mismatch|mismatch in collective|mismatch in rank count|"
     "ddp expects same model across all ranks|not to match sizes of the same param|"
     "disagreement between rank0|forward order differs across ranks|"
     "received data size doesn't match expected size",
     kMismatchHint, false},
    {Clue::link_down,
     "async event*port error|async event*catastrophic error|async fatal event: |"
     "ibv_event_port_err|ibv_event_device_fatal|mlx5*link down",
     "that host's network port went down: check ibstat and ibqueryerrors there, and its cable, "
     "transceiver and switch port; exclude the host until the link stops flapping"},
    {Clue::link_changed, "net/ib*gid table change|async event*lid change",
     "that host's port changed its address while in use, as when the link flaps: check ibstat, "
     "show_gids and dmesg there"},
    {Clue::comm_link,
     "net/ib*got completion|ibv_wc_retry_exc_err|ibv_modify_qp failed|net/ofi*completed with error|"
     "net/ib*async fatal|net/ib*got cqe with error",
     "the fabric failed, and the end that reports it is often the healthy one: check ibstat, the "
     "cable and the switch port at both hosts, raise NCCL_IB_TIMEOUT, or set NCCL_IB_DISABLE=1"},
    {Clue::comm_link,
     "connect to*failed*no route to host|connect to*failed*network is unreachable|"
     "connect to*failed*timed out|connectfullmesh failed",
     "the ranks cannot reach each other: set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME, and check "
     "the firewall"},

    {Clue::hung, "watchdog got stuck|heartbeat monitor timed out",
     "a CUDA or NCCL call never returned on that rank: check its GPU with nvidia-smi"},
    {Clue::waited, "deepep*timeout",
     "DeepEP waited for a rank's tokens: if no rank is late, check RDMA and NVSHMEM between the "
     "hosts"},
    {Clue::waited,
     "waiting for clients. #|client socket has timed out|timed out initializing process group|"
     "rendezvoustimeouterror",
     "not every rank joined: check that all were started, with the same MASTER_ADDR, port and "
     "world size, and that no firewall is between them"},
    {Clue::waited,
     "watchdog caught collective operation timeout|milliseconds before timing out|"
     "timed out waiting*for*operation|socket timeout|wait timeout after|"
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
     "rendezvousconnectionerror|rendezvousclosederror|distributed service detected fatal "
     "errors|stopped sending heartbeats",
     ""},
    {Clue::comm_vague,
     "nccl error|ncclsystemerror|ncclinternalerror|ncclunhandledcudaerror|ncclinvalidusage|"
     "ncclinvalidargument|nccl operation*failed:|nccl failure|failed, nccl|nccl_error|"
     "error*gloo/transport|gloo::ioexception",
     kNcclDebug},
});

}  // namespace

std::span<const Signature> signatures() { return kSignatures; }

const Signature* match_signature(std::string_view lower_case_line) {
  static const PatternIndex index(kSignatures);
  const auto row = index.match(lower_case_line);
  return row ? &kSignatures.at(*row) : nullptr;
}

}  // namespace parorch
