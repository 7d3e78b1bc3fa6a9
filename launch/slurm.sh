#!/usr/bin/env bash
# Several trn1.32xlarge over EFA, one task a node:
#   sbatch --nodes 2 --exclusive --wrap "srun launch/slurm.sh JOB [key=value ...]"
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

export FI_PROVIDER=efa FI_EFA_USE_DEVICE_RDMA=1 FI_EFA_FORK_SAFE=1
ulimit -n 65535 2>/dev/null || ulimit -n "$(ulimit -Hn)"
hosts=$(scontrol show hostnames "${SLURM_JOB_NODELIST:?run this with srun}")
torchrun_options=(
  --nproc_per_node 32 --nnodes "$SLURM_NNODES" --node_rank "$SLURM_NODEID"
  --master_addr "${hosts%%$'\n'*}" --master_port "${MASTER_PORT:-29500}"
)
defaults=(target=trn1 world_size=auto)
launch "$@"
