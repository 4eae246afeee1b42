"""Time ecjax by itself on this device: python experiments/benchmarks/alone.py [SECTION...]

It needs no network and no peer. Each sweep takes the layout that ecjax picks for the device. A case
whose library is not installed is named and skipped.
"""

import argparse
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp
import measures
import numpy as np
import pandas as pd

import ecjax
from ecjax import agents, losses

HERE = Path(__file__).resolve().parent
ACCELERATED = jax.default_backend() != "cpu"
Lines = Iterator[tuple[str, str]]


def sweep(file: Path | None = None, **settings: Any) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as out:
        return ecjax.train(file, out=out, progress=False, **settings).metrics


def rate(workload: str, steps: int, **changes: Any) -> str:
    """`steps` should give a CPU a few seconds of work."""
    steps *= 4 if ACCELERATED else 1
    try:
        rows = sweep(HERE / f"{workload}.toml", steps=steps, log_every=steps // 4, **changes)
    except ecjax.InputError as error:
        return f"skipped: {error}"
    return f"{measures.steady_rate(rows):,.0f} steps/s"


def runs() -> Lines:
    cases = [("small", 1_000_000, [1, 10, 100, 1000]), ("minatar", 32_000, [1, 10, 100])]
    cases.append(("tabular", 30_000_000, [1, 10, 100, 1000]))
    for workload, budget, counts in cases:
        for count in [1, 10, 100, 1000, 4000] if ACCELERATED else counts:
            steps = max(
                budget // (100 if ACCELERATED else max(count, 8 * (workload != "minatar"), 2)), 1600
            )
            options = {"seeds": count, "criterion": "expected"}
            replay_size = {} if workload == "tabular" else {"replay_size": 10_000}
            yield f"{workload}, {count} run(s)", rate(workload, steps, **options, **replay_size)


def other_tasks() -> Lines:
    yield "small on Acrobot", rate("small", 24_000, env="gymnax/Acrobot-v1")
    yield "small, 256 wide", rate("small", 4000, hidden=[256, 256])
    yield "minatar on Freeway", rate("minatar", 2400, env="gymnax/Freeway-MinAtar")
    yield "mujoco on Ant", rate("mujoco", 1600, env="envpool/Ant-v5")
    yield "mujoco, 256 wide", rate("mujoco", 1200, hidden=[256, 256])


def parts() -> Lines:
    """Each beside the agent without it."""
    for change in [
        {},
        {"criterion": "expected"},
        {"replay_size": 1000},
        {"replay_size": 1_000_000},
        {"dueling": True},
        {"n_step": 3},
        {"prioritized": True},
        {"alpha": lambda obs: jax.nn.sigmoid(obs[:, 0]) / 5},
    ]:
        shown = {name: "a function" if callable(v) else v for name, v in change.items()}
        yield f"small {shown}", rate("small", 32_000, **change)
    for change in [
        {},
        {"criterion": "expected"},
        {"agent": "td3"},
        {"n_step": 3, "prioritized": True},
    ]:
        yield (
            f"mujoco on Pendulum {change}",
            rate("mujoco", 6000, env="gymnax/Pendulum-v1", **change),
        )


def logging() -> Lines:
    """A default sweep beside one that logs once and never tests, both already compiled."""
    for task in [
        {"env": "gymnax/CartPole-v1", "seeds": 2},
        {"env": "gymnax/Pendulum-v1", "seeds": 2, "criterion": "surrogate"},
        {"env": "grid/t-cliff", "agent": "tabular", "seeds": 100},
    ]:
        bare = {"test_episodes": 0, "log_every": 10**9}
        seconds = []
        for changes in ({}, bare):
            sweep(**task, **changes, steps=100)
            seconds.append(sweep(**task, **changes)["seconds"].max())
        yield (
            f"logging and testing on {task['env']}",
            f"{1 - seconds[1] / seconds[0]:.0%} of {seconds[0]:.0f} s",
        )


def tracking() -> Lines:
    """Time per step with two tracked keys, against none: the best of five readings each."""
    flags, body = ["terminated", "truncated"], ["x_position", "x_velocity"]
    for workload, keys, changes in [
        ("small", flags, {"steps": 32_000}),
        ("tabular", flags, {"steps": 100_000, "seeds": 100, "env": "gymnax/FrozenLake-misc"}),
        ("mujoco", body, {"steps": 3000}),
        ("td3", body, {"steps": 8000}),
    ]:
        run = functools.partial(
            sweep, HERE / f"{workload}.toml", log_every=changes["steps"] // 4, **changes
        )
        rates = [[measures.steady_rate(run(track=each)) for each in (None, keys)] for _ in range(5)]
        without, tracked = np.max(rates, axis=0)
        yield f"{workload} with {keys}", f"{without / tracked:.3f}×"


def start_up() -> Lines:
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/cache"}

        def seconds(*arguments: str, until: str = "never") -> str:
            began, command = time.perf_counter(), [sys.executable, "-m", "ecjax", *arguments]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            with subprocess.Popen(command, cwd=scratch, env=environment, **quiet) as process:
                while process.poll() is None and not Path(scratch, until).exists():
                    time.sleep(0.01)
                taken = time.perf_counter() - began
            reached = until == "never" or Path(scratch, until).exists()
            return f"{taken:.2f} s" if reached else "failed"

        yield "--help", seconds("--help")
        yield "refusing a bad setting", seconds("train", "--env=gymnax/CartPole-v1", "--alpha=2")
        # A sweep of one step saves right after it, which is the first sign of it from outside.
        one_step = ["train", str(HERE / "small.toml"), "--steps=4"]
        for name, out in [("first step, compiling", "a"), ("first step, repeated", "b")]:
            yield name, seconds(*one_step, f"--out={out}", until=f"{out}/checkpoints")
        saved_again = "b/checkpoints/part-0000/000002"
        yield "first step of a resume", seconds("resume", "b", "--steps=8", until=saved_again)


def microseconds(function: Callable[..., Any], *inputs: Any) -> float:
    def call() -> None:
        jax.block_until_ready(function(*inputs))

    call()
    return min(timeit.repeat(call, number=20, repeat=10)) / 20 * 1e6


def own_loop() -> Lines:
    """The value and gradient of a loss under a user's `jit`, beside rlax's if it is installed."""
    errors = {
        "surrogate": losses.surrogate_q_learning,
        "expected": functools.partial(losses.expected_q_learning, alpha=0.1),
    }
    if importlib.util.find_spec("rlax"):
        errors["rlax"] = jax.vmap(importlib.import_module("rlax").double_q_learning)
    rng = np.random.default_rng(0)
    for batch, actions in [(32, 4), (4096, 18), (262_144, 6)]:
        q, value, selector = rng.random((3, batch, actions), np.float32)
        steps = rng.integers(actions, size=batch), *rng.random((2, batch), np.float32)
        inputs = jax.device_put((q, *steps, value, selector))
        for name, error in errors.items():
            loss = jax.jit(jax.value_and_grad(lambda *x, error=error: jnp.mean(error(*x) ** 2)))
            yield f"{name}, {batch} × {actions}", f"{microseconds(loss, *inputs):,.0f} µs"


def mjx() -> Lines:
    yield (
        "Table 2's shape on hopper",
        rate("mjx", 8000, seeds=10, criterion=list(agents.CRITERIA), num_envs=50, rollout=2),
    )


SECTIONS = {
    f.__name__: f for f in (runs, other_tasks, parts, logging, tracking, start_up, own_loop, mjx)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SECTION", help=f"Of {', '.join(SECTIONS)}.")
    names = parser.parse_args().names
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"no section is called {', '.join(unknown)}")
    print(f"{jax.devices()[0].device_kind}, {measures.matrix_ceiling() / 1e9:,.0f} GFLOP/s")
    for name in names or SECTIONS:
        print(f"\n{name}")
        for case, result in SECTIONS[name]():
            print(f"  {case:60}{result}", flush=True)


if __name__ == "__main__":
    main()
