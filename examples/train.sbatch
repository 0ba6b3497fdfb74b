#!/bin/bash
# From the checkout, with the package installed: sbatch examples/train.sbatch
# It needs neither root nor a deployed daemon: the job starts its own on each node.
#SBATCH --job-name=p2pd-ddp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=10
set -euo pipefail

# A key in a home folder that the nodes share keeps out even someone who can write to torch's store.
export P2PD_KEY_FILE=$HOME/.p2pd-key
[[ -e $P2PD_KEY_FILE ]] || p2pd keygen "$P2PD_KEY_FILE"

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node 2 \
  --rdzv-backend c10d --rdzv-endpoint "$first" --rdzv-id "$SLURM_JOB_ID" examples/ddp.py "$@"
