#!/usr/bin/env bash
# One sweep on all tasks of a Slurm job. It saves before the time limit and queues itself again.
#
#   sbatch [--nodes 2 --gpus-per-node 4 --ntasks-per-node 4 ...] slurm_job.sh ARG... --out DIR
#
# ARG goes to `ecjax train`. DRY_RUN=1 prints the command and runs nothing.
#SBATCH --job-name=ecjax
#SBATCH --requeue
#SBATCH --signal=TERM@300
#SBATCH --open-mode=append
set -euo pipefail

command=(srun ecjax train "$@")
# Unless tasks are asked for, srun starts one on each node.
tasks=${SLURM_NTASKS:-${SLURM_JOB_NUM_NODES:-${SLURM_NNODES:-1}}}
((tasks == 1)) || command+=(--distributed)
# Under Slurm, JAX gives a task one GPU, even if it has the node to itself.
if ((tasks == ${SLURM_JOB_NUM_NODES:-1} && ${SLURM_GPUS_ON_NODE:-0} > 1)); then
  JAX_LOCAL_DEVICE_IDS=${JAX_LOCAL_DEVICE_IDS:-$(seq -s, 0 $((SLURM_GPUS_ON_NODE - 1)))}
  export JAX_LOCAL_DEVICE_IDS
fi
[[ -z ${DRY_RUN:-} ]] || { printf '%q ' "${command[@]}" && echo && exit; }

status=0
"${command[@]}" || status=$?
# 143 is a stop by SIGTERM. `scancel` ends this script as well, so it never gets here.
((status != 143)) || scontrol requeue "$SLURM_JOB_ID"
exit "$status"
