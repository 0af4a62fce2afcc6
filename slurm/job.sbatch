#!/bin/bash
# A whole sweep in one job on one node, so that every config sees the same hardware.
#
#   sbatch --partition gpu slurm/job.sbatch sweeps/full.json [KEYS...]
#
# If the time runs out, submit it again: finished configs are not run twice. With more GPUs than a
# config has ranks, add --jobs N to run configs side by side.
#
#SBATCH --job-name=parorch
#SBATCH --nodes=1
# One task: parorch starts the ranks itself.
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=60
#SBATCH --output=parorch-%j.log
#SBATCH --open-mode=append
set -eu
PATH=$PWD/build/bin:$PATH

# module load cuda nccl cudnn

exec "${PARORCH:-parorch}" sweep "$@"
