#!/bin/bash
# A sweep as an array that you size yourself; `parorch submit` writes such a script for you.
#
#   sbatch --partition gpu slurm/array.sbatch sweeps/full.json [KEYS...]
#
# Each task takes its share of the configs, and all write to one results folder. Do not edit the
# sweep file while tasks wait: that would shift their shares. Submit again to run what is left.
#
#SBATCH --job-name=parorch
# Any number of tasks, counted from 0 with no gaps. "0-4%2" runs two at a time.
#SBATCH --array=0-4
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
# A GPU, two cores and 4 GB for each rank.
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=45
#SBATCH --output=parorch-%A_%a.log
#SBATCH --open-mode=append
set -eu
PATH=$PWD/build/bin:$PATH

# module load cuda nccl cudnn

# With exec, Slurm's signals reach parorch, which then stops without recording a failure.
exec "${PARORCH:-parorch}" sweep "$@" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
