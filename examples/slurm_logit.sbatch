#!/bin/bash
#SBATCH --job-name=mlejax-logit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=00:10:00

# One task for each GPU. For CPUs, ask for no GPUs and for one task a node with all of its cores.
srun --kill-on-bad-exit python examples/slurm_logit.py
