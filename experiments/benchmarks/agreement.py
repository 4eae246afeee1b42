"""Checks that an accelerator computes what the CPU does. Each gives a line, or raises."""

import contextlib
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import ecjax
from ecjax import envs, platforms
from ecjax.config import parse
from ecjax.errors import Stopped
from ecjax.planning import layout
from ecjax.planning.plan import make_plan
from ecjax.runtime.block import Block, Placement

OnDevice = Callable[[], contextlib.AbstractContextManager[Any]]
"""Gives the accelerator to compute on."""

# TensorFloat-32 would be off by about a thousandth.
UPDATE_TOLERANCE = 3e-4
PHYSICS_TOLERANCE = 2e-3
# With a small ε, Adam's first step is the gradient's sign, which rounding can flip.
DEEP = {"adam_eps": 1e-3, "num_envs": 4, "rollout": 1, "steps": 4, "batch_size": 4}
REPLAYING = DEEP | {"learning_starts": 0, "replay_size": 64, "update_every": 4}
ONE_UPDATE = {
    "ddqn": REPLAYING | {"env": "gymnax/Breakout-MinAtar"},
    "pqn": DEEP | {"env": "gymnax/CartPole-v1", "epochs": 1},
    "ddpg": REPLAYING | {"env": "gymnax/Pendulum-v1"},
    # Two, so that the actor moves.
    "td3": REPLAYING | {"env": "gymnax/Pendulum-v1", "update_every": 2},
    "sac": REPLAYING | {"env": "gymnax/Pendulum-v1"},
    # Enough steps to meet a reward.
    "tabular": {"env": "grid/cliff", "steps": 64},
}


class DisagreementError(Exception):
    pass


def _compare(what: str, found: Any, wanted: Any, tolerance: float) -> str:
    pairs = zip(*(jax.tree.leaves(jax.device_get(tree)) for tree in (found, wanted)), strict=True)
    worst = np.max([np.abs(1.0 * a - b).max() / (np.abs(b).max() + 1e-3) for a, b in pairs])
    line = f"{what} differs from the CPU's by {worst:.1e} of an array's largest value"
    if not worst <= tolerance:
        raise DisagreementError(f"{line}, and {tolerance} is allowed")
    return line


def one_update(agent: str, on_device: OnDevice) -> str:
    common = {"agent": agent, "criterion": "expected", "seeds": 2, "test_episodes": 0}
    plan = make_plan(parse.from_table(common | ONE_UPDATE[agent] | {"log_every": 10**6}))
    group, runs = layout.find_groups(plan)[0], list(plan.runs)

    def trained(device: Any) -> Any:
        part = layout.Part(runs, len(runs), False, False)
        block = Block(plan, group, part, runs, Placement(device, device, 1))
        while not block.finished:
            block.advance(lambda: False, lambda: 0.0)
        if not block.rows[-1]["updates"].all():
            raise DisagreementError(f"{agent} made no update")
        return block.state.learner.agent

    wanted = trained(platforms.host_device())
    with on_device() as device:
        return _compare(f"An update of {agent}", trained(device), wanted, UPDATE_TOLERANCE)


def one_physics_step(task: str, on_device: OnDevice) -> str:
    env, keys = envs.make(task), jax.random.split(jax.random.key(0), 8)
    pushes = np.random.default_rng(0).uniform(-1, 1, (8, *env.spec.action_shape)).astype("f4")

    def stepped(device: Any) -> Any:
        def step(keys: jax.Array) -> Any:
            outcome = env.step(env.reset(keys)[0], pushes, keys, restart=False)[1]
            return outcome.final_obs, outcome.reward

        with (
            platforms.accelerated(platforms.is_accelerator(device)),
            jax.default_matmul_precision("highest"),
        ):
            return jax.jit(step)(jax.device_put(keys, device))

    wanted = stepped(platforms.host_device())
    with on_device() as device:
        return _compare(f"A step of {task}", stepped(device), wanted, PHYSICS_TOLERANCE)


def stop_and_resume(on_device: OnDevice) -> str:
    sweep = {"env": "gymnax/CartPole-v1", "criterion": "expected", "seeds": 4, "steps": 40_000}
    sweep |= {"log_every": 1024, "progress": False}
    with tempfile.TemporaryDirectory() as scratch, on_device():
        with contextlib.suppress(Stopped):
            ecjax.train(out=f"{scratch}/a", callback=_signal_once(), **sweep)
        stopped_at = ecjax.Results(f"{scratch}/a").metrics["step"].max()
        resumed = ecjax.resume(f"{scratch}/a", progress=False).metrics.drop(columns="seconds")
        unbroken = ecjax.train(out=f"{scratch}/b", **sweep).metrics.drop(columns="seconds")
    score, counts = resumed.groupby("run")["test_return"].last().mean(), ["run", "step", "updates"]
    line = f"Stopped after step {stopped_at:,} and resumed, CartPole tests at {score:.0f}"
    # Random play scores 22.
    if stopped_at >= sweep["steps"] or score < 60 or not resumed[counts].equals(unbroken[counts]):
        raise DisagreementError(line)
    return f"{line}, {'' if resumed.equals(unbroken) else 'not '}bit-identical to an unbroken sweep"


def _signal_once() -> Callable[[Any], None]:
    def signals() -> Iterator[None]:
        yield os.kill(os.getpid(), signal.SIGTERM)

    once = signals()
    return lambda row: next(once, None)
