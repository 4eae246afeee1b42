#!/usr/bin/env bash
# What tpu.sh runs on each worker: `install`, or `start ARG...`. DRY_RUN=1 only prints.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

run() { if [[ -n ${DRY_RUN:-} ]]; then printf '%q ' "$@" && echo; else "$@"; fi; }

train() {
  # A sweep that is still running holds this lock, and is left to go on.
  flock -n 9 || return 0
  rm -f exit-status
  local status=0
  .venv/bin/ecjax train "$@" --distributed || status=$?
  echo "$status" >exit-status
}

start() {
  trap '' HUP
  train "$@" 9>worker.lock >>sweep.log 2>&1 </dev/null &
}

case ${1:-} in
  install)
    # The images carry an old Python, so uv brings a new one.
    run python3 -m pip install --user --quiet uv
    run python3 -m uv venv --allow-existing --python 3.12 .venv
    run python3 -m uv pip install --python .venv '.[tpu,all]'
    ;;
  start) run "$@" ;;
  *) echo 'usage: worker.sh install | start ARG...' >&2 && exit 2 ;;
esac
