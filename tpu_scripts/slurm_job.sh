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
((${SLURM_NTASKS:-1} == 1)) || command+=(--distributed)
[[ -z ${DRY_RUN:-} ]] || { printf '%q ' "${command[@]}" && echo && exit; }

status=0
"${command[@]}" || status=$?
# 143 is a stop by SIGTERM. `scancel` ends this script as well, so it never gets here.
((status != 143)) || scontrol requeue "$SLURM_JOB_ID"
exit "$status"
