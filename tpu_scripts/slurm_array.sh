#!/usr/bin/env bash
# One sweep as N independent shards, each a task of a job array with a folder of its own.
#
#   sbatch --array=0-7 slurm_array.sh 8 DIR ARG...
#
# ARG goes to `ecjax train`. DRY_RUN=1 prints the command and runs nothing.
#SBATCH --job-name=ecjax
#SBATCH --requeue
#SBATCH --signal=TERM@300
#SBATCH --open-mode=append
set -euo pipefail

if [[ $# -lt 3 || -z ${SLURM_ARRAY_TASK_ID:-} ]]; then
  echo 'usage: sbatch --array=0-7 slurm_array.sh 8 DIR ARG...' >&2
  exit 2
fi
index=$SLURM_ARRAY_TASK_ID
command=(srun ecjax train "${@:3}" --shard "$index/$1" --out "$2/shard-$index")
[[ -z ${DRY_RUN:-} ]] || { printf '%q ' "${command[@]}" && echo && exit; }

status=0
"${command[@]}" || status=$?
((status != 143)) || scontrol requeue "${SLURM_ARRAY_JOB_ID}_$index"
exit "$status"
