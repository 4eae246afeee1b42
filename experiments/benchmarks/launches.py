"""Count kernels and host waits on an H100, beside peers: python experiments/benchmarks/launches.py

It needs XLA's GPU compiler, and no card.
"""

import contextlib
import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "float32"

import environments
from sides import HERE, PEERS, Side

from ecjax.config import parse
from ecjax.planning import cards, layout
from ecjax.planning.plan import make_plan

RUNS = 256


def main() -> None:
    device = cards.open_card("h100")[0]
    print("| Workload | ecjax, kernels | Waits | Peer, kernels | Waits |\n|---|--:|--:|--:|--:|")
    for name in ("small", "minatar", "tabular", "td3", "mjx"):
        environments.install(PEERS[name][0])
        changes = {"replay_size": 2000} if name != "tabular" else {}
        with contextlib.closing(Side(*PEERS[name], name, RUNS, changes | {"card": "h100"})) as peer:
            plan = make_plan(parse.combine(HERE / f"{name}.toml", changes | {"seeds": 1}))
            # The tabular workload's last learner is its costliest.
            group = layout.find_groups(plan)[plan.runs[-1]]
            costs = cards.costs(group, layout.Part([0], RUNS, False, False), device)
            theirs = peer.answer()
        count, per_update = group.static.settings.num_envs, float(group.static.steps_per_update)
        ours = [step + update / per_update for step, update in zip(*costs[:2], strict=True)]
        cells = (f"{count * cost:,.1f}" for cost in (*ours, theirs["kernels"], theirs["waits"]))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
