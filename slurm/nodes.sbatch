#!/bin/bash
# A sweep whose groups span all the nodes of the job.
#
#   sbatch --partition gpu --nodes 2 slurm/nodes.sbatch sweeps/full.json [KEYS...]
#
# Do not put srun before parorch: it runs once, here, and starts its ranks on each node with srun.
#
#SBATCH --job-name=parorch
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
# These three are for each node.
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=60
#SBATCH --output=parorch-%j.log
#SBATCH --open-mode=append
set -eu
PATH=$PWD/build/bin:$PATH

# module load cuda nccl cudnn
# export NCCL_SOCKET_IFNAME=ib0  # If NCCL picks a network that does not connect the nodes.

exec "${PARORCH:-parorch}" sweep --nodes "$SLURM_JOB_NUM_NODES" \
  --ranks $((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE)) "$@"
