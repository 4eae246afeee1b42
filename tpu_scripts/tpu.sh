#!/usr/bin/env bash
# Runs a sweep on a spot Cloud TPU. Every gcloud call of the project is in this file.
set -euo pipefail

usage() {
  cat >&2 <<'TEXT'
usage: TPU_NAME=name TPU_ZONE=zone [TPU_TYPE=v6e-8] [DRY_RUN=1] tpu.sh COMMAND [ARG...]

  create         queue a spot TPU and wait for it
  setup          copy this clone to all workers and install it
  launch ARG...  start `ecjax train ARG...` on all workers
  logs           follow all workers' logs
  keep ARG...    do all of that, again after each preemption, until the sweep ends
  delete         give the TPU back

ARG must hold --out gs://BUCKET/FOLDER, since a worker's disk is lost at preemption.
DRY_RUN=1 prints the commands and runs none.
TEXT
  exit 2
}

[[ $# -gt 0 && -n ${TPU_NAME:-} && -n ${TPU_ZONE:-} ]] || usage
TPU_TYPE=${TPU_TYPE:-v6e-8}
POLL_SECONDS=${POLL_SECONDS:-60}
MAX_RELAUNCHES=3
CLONE=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

run() {
  if [[ -n ${DRY_RUN:-} ]]; then
    printf '%q ' "$@" >&2
    echo >&2
  else
    "$@"
  fi
}

resource() { run gcloud compute tpus queued-resources "$1" "$TPU_NAME" --zone "$TPU_ZONE" "${@:2}"; }
on_workers() { run gcloud compute tpus tpu-vm ssh "$TPU_NAME" --zone "$TPU_ZONE" "--worker=$1" --command "$2"; }
state() { resource describe --format 'value(state.state)' || echo UNKNOWN; }

runtime() {
  case $TPU_TYPE in
    v6e-*) echo v2-alpha-tpuv6e ;;
    v5p-*) echo v2-alpha-tpuv5 ;;
    v5litepod-*) echo v2-alpha-tpuv5-lite ;;
    v4-*) echo tpu-ubuntu2204-base ;;
    *) echo "no runtime is known for $TPU_TYPE; set TPU_RUNTIME" >&2 && return 2 ;;
  esac
}

create() {
  local version=${TPU_RUNTIME:-}
  [[ -n $version ]] || version=$(runtime) || exit 2
  resource create --node-id "$TPU_NAME" --accelerator-type "$TPU_TYPE" --runtime-version "$version" --spot
}

await() {
  while [[ -z ${DRY_RUN:-} ]]; do
    case $(state) in
      ACTIVE) return ;;
      FAILED | SUSPENDED) echo "$TPU_NAME could not be had; delete it and try again" >&2 && exit 1 ;;
      *) sleep "$POLL_SECONDS" ;;
    esac
  done
}

pack() { git -C "$CLONE" ls-files -z -co --exclude-standard | tar -C "$CLONE" --null -T - -czf "$1"; }

setup() {
  local scratch status=0
  scratch=$(mktemp -d)
  run pack "$scratch/ecjax.tgz" &&
    run gcloud compute tpus tpu-vm scp "$scratch/ecjax.tgz" "$TPU_NAME:ecjax.tgz" --zone "$TPU_ZONE" --worker=all &&
    on_workers all 'mkdir -p ecjax && tar -xzf ecjax.tgz -C ecjax && bash ecjax/tpu_scripts/worker.sh install' ||
    status=$?
  rm -r "$scratch"
  return "$status"
}

require_bucket() {
  [[ " $* " == *" --out gs://"* || " $* " == *" --out=gs://"* ]] || usage
}

launch() {
  # The worker's shell reads the command again, so each argument is quoted for it.
  on_workers all "bash ecjax/tpu_scripts/worker.sh start $(printf '%q ' "$@")"
}

delete() { resource delete --force --quiet; }

give_up_unless_preempted() {
  # A preemption takes the workers one by one, and the state may lag behind.
  sleep "$POLL_SECONDS"
  [[ $(state) == ACTIVE ]] || return 0
  echo "The sweep failed, and the TPU is still billed. See why with: $0 logs" >&2
  echo "Give the TPU back with: $0 delete" >&2
  exit 1
}

keep() {
  local started='' crashes=0
  if [[ -n ${DRY_RUN:-} ]]; then
    create && setup && launch "$@"
    return
  fi
  [[ $(state) != UNKNOWN ]] || create
  while true; do
    case $(state) in
      SUSPENDED | FAILED)
        delete
        create
        started='' crashes=0
        ;;
      ACTIVE)
        if [[ -z $started ]]; then
          # Preemption can strike here too, so a failure is tried again.
          if setup && launch "$@"; then started=yes; fi
        else
          case $(on_workers 0 'cat ecjax/exit-status 2>/dev/null' || true) in
            '') ;;
            0) echo "The sweep is finished. Give the TPU back with: $0 delete" && return ;;
            1 | 2) give_up_unless_preempted ;;
            *) if ((++crashes > MAX_RELAUNCHES)); then give_up_unless_preempted; else started=''; fi ;;
          esac
        fi
        ;;
    esac
    sleep "$POLL_SECONDS"
  done
}

case $1 in
  create) create && await ;;
  setup | delete) "$1" ;;
  launch | keep) require_bucket "${@:2}" && "$@" ;;
  # The process that prints need not be on worker 0.
  logs) on_workers all 'tail -n 50 -F ecjax/sweep.log' ;;
  *) usage ;;
esac
