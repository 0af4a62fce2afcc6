"""parsers.py FORMAT [FOLDER RANKS]...: prints each export as its stack reads it, in our keys.

There is no GPU and there are no peers here, so what a parser asks of those is answered for it.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock


def deepspeed(folder, ranks):
    from deepspeed.runtime.config import DeepSpeedConfig

    settings = json.loads((folder / "ds_config.json").read_text())
    with (
        mock.patch("deepspeed.comm.get_world_size", return_value=ranks),
        mock.patch("deepspeed.comm.get_rank", return_value=0),
    ):
        config = DeepSpeedConfig(settings)
    tp = config.tensor_parallel_config.autotp_size or 1
    experts = config.expert_parallel_config
    return {
        "strategy": f"zero{int(config.zero_optimization_stage)}",
        "global_batch": config.train_batch_size // tp,
        "micro_batch": config.train_micro_batch_size_per_gpu,
        "tp": tp,
        "cp": ranks // config.world_size,
        "ep": experts.autoep_size if experts.enabled else 1,
    }


def fsdp(folder, ranks):
    from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
    from accelerate.commands import launch

    words = ["--config_file", str(folder / "accelerate.yaml"), "--main_process_ip", "127.0.0.1"]
    args = launch.launch_command_parser().parse_args([*words, "train.py"])
    args, *_ = launch._validate_launch_command(args)
    parsed = {"ranks": args.num_processes, "nodes": args.num_machines, "strategy": "zero0"}
    if not args.use_fsdp:
        return parsed
    with mock.patch.dict(os.environ, launch.prepare_multi_gpu_env(args)):
        plugin, mesh = FullyShardedDataParallelPlugin(), ParallelismConfig()
    assert plugin.fsdp_version == 2 and mesh.total_size in (1, ranks)
    return parsed | {
        "strategy": "zero3" if plugin.reshard_after_forward else "zero2",
        "recompute": "full" if plugin.activation_checkpointing else "none",
        "tp": mesh.tp_size,
        "cp": mesh.cp_size,
        "shard_ranks": mesh.dp_shard_size * mesh.cp_size if mesh.dp_replicate_size > 1 else None,
    }


def torchtitan(folder, ranks):
    from torchtitan.config.loader import ConfigLoader
    from torchtitan.distributed import ParallelismContext

    sys.modules.pop("titan_recipe", None)
    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        config = ConfigLoader().load(["--module", "titan_recipe", "--config", "planned"])
    layout, training = config.parallelism, config.training
    mesh = ParallelismContext.from_config(layout, mock.Mock(world_size=ranks), dump_folder=".")
    stages = layout.pipeline_parallel_module_fqns_per_model_part or [[]]
    assert mesh.pp == 1 or sum(map(len, stages)) == len(config.model.layers) + 3
    remat = type(config.activation_remat).__name__[:4]
    return {
        "tp": mesh.tp,
        "pp": mesh.pp,
        "cp": mesh.cp,
        "ep": mesh.ep,
        "virtual_stages": len(stages) // mesh.pp,
        "sequence_parallel": layout.enable_sequence_parallel,
        "recompute": {"None": "none", "Full": "full", "Defa": "selective"}[remat],
        "global_batch": training.num_tokens_per_train_step // training.max_context_length,
    }


def megatron(folder, ranks):
    sys.path.insert(0, os.environ["MEGATRON_LM"])
    from megatron.core.transformer import transformer_config
    from megatron.training import arguments

    words = (folder / "megatron_args.txt").read_text().split()
    env = {"WORLD_SIZE": str(ranks)}
    if "CUDA_DEVICE_MAX_CONNECTIONS=1" in (folder / "job.sbatch").read_text():
        env["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    with (
        mock.patch.dict(os.environ, env),
        mock.patch.object(sys, "argv", ["pretrain_gpt.py", *words]),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.object(arguments, "get_device_arch_version", return_value=9),
        mock.patch.object(arguments, "is_te_min_version", return_value=True),
        mock.patch.object(transformer_config, "is_te_min_version", return_value=True),
    ):
        args = arguments.validate_args(arguments.parse_args())
        args.apply_rope_fusion = False  # It would look for Transformer Engine's kernel.
        config = arguments.core_transformer_config_from_args(args)
    stage = int(args.use_distributed_optimizer)
    if args.use_megatron_fsdp:
        stage = {"optim_grads": 2, "optim_grads_params": 3}[args.data_parallel_sharding_strategy]
    groups = args.num_distributed_optimizer_instances
    holders = args.data_parallel_size * config.context_parallel_size
    return {
        "strategy": f"zero{stage}",
        "tp": config.tensor_model_parallel_size,
        "pp": config.pipeline_model_parallel_size,
        "cp": config.context_parallel_size,
        "ep": config.expert_model_parallel_size,
        "virtual_stages": config.virtual_pipeline_model_parallel_size or 1,
        "sequence_parallel": config.sequence_parallel,
        "shard_ranks": holders // groups if groups > 1 else None,
        "recompute": config.recompute_granularity or "none",
        "global_batch": args.global_batch_size,
        "seq": args.seq_length,
    }


def nanotron(folder, _ranks):
    sys.path.insert(0, os.environ["NANOTRON"] + "/src")
    for name in ("", ".flash_attn_interface", ".modules.mha", ".layers.rotary", ".bert_padding"):
        sys.modules["flash_attn" + name] = mock.MagicMock(__spec__=mock.Mock(), __version__="2.7")
    from nanotron.config import get_config_from_file

    config = get_config_from_file(str(folder / "nanotron.yaml"))
    layout = config.parallelism
    return {
        "ranks": layout.dp * layout.tp * layout.pp * layout.context_parallel_size,
        "strategy": f"zero{config.optimizer.zero_stage}",
        "tp": layout.tp,
        "pp": layout.pp,
        "cp": layout.context_parallel_size,
        "sequence_parallel": layout.tp_mode.name == "REDUCE_SCATTER",
        "recompute": "full" if layout.recompute_layer else "none",
        "global_batch": config.global_batch_size,
    }


if __name__ == "__main__":
    parser, pairs = globals()[sys.argv[1].removesuffix("-unfused")], sys.argv[2:]
    for name, count in zip(pairs[::2], pairs[1::2], strict=True):
        print("parsed", json.dumps(parser(Path(name), int(count))), flush=True)
