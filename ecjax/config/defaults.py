"""Defaults that depend on the agent, the kind of task or the length of the run."""

from typing import Any

from ecjax.config.settings import SETTINGS

BY_AGENT: dict[str, dict[str, Any]] = {
    "ddqn": {"steps": 500_000, "num_envs": 4, "learning_starts": 1000},
    # The paper's settings.
    "ddpg": {
        "steps": 1_000_000,
        "rollout": 100,
        "update_every": 2.0,
        "batch_size": 64,
        "replay_size": 1_000_000,
        "layer_norm": True,
        "normalize_obs": True,
    },
    # ddpg's small networks, with the update rate, actor's rate and tau that are usual for TD3.
    "td3": {
        "steps": 1_000_000,
        "rollout": 100,
        "update_every": 1.0,
        "batch_size": 64,
        "replay_size": 1_000_000,
        "layer_norm": True,
        "normalize_obs": True,
        "actor_learning_rate": 3e-4,
        "tau": 0.005,
        "weight_penalty": 0.0,
        "warmup_steps": 10_000,
        "learning_starts": 1000,
        "twin_critics": True,
        "actor_period": 2,
        "smoothing": 0.2,
    },
    "pqn": {
        "steps": 500_000,
        "num_envs": 32,
        "rollout": 16,
        "batch_size": 64,
        "layer_norm": True,
        "max_grad_norm": 10.0,
        "trace_decay": 0.9,
    },
    "tabular": {"steps": 500_000, "learning_rate": 0.1},
}

BY_AGENT_AND_FAMILY: dict[tuple[str, str], dict[str, Any]] = {
    ("ddqn", "image"): {
        "steps": 1_000_000,
        "hidden": (128,),
        "learning_rate": 5e-4,
        "learning_starts": 5000,
        "target_every": 1000,
        "replay_size": 100_000,
    },
    # The paper's settings, but for the length, the loss and four environments in place of one.
    ("ddqn", "atari"): {
        "steps": 10_000_000,
        "hidden": (256,),
        "learning_rate": 1e-4,
        "max_grad_norm": 10.0,
        "learning_starts": 10_000,
        "target_every": 1000,
        "replay_size": 10_000,
        "test_alpha": 0.001,
        "train_episodes": 100,
        "test_episodes": 5,
    },
    ("ddpg", "vector"): {
        "steps": 50_000,
        "actor_learning_rate": 1e-3,
        "weight_penalty": 0.0,
        "warmup_steps": 1000,
        "replay_size": 100_000,
    },
    ("ddpg", "image"): {"replay_size": 100_000, "normalize_obs": False},
    ("td3", "vector"): {"steps": 50_000, "warmup_steps": 1000, "replay_size": 100_000},
    ("td3", "image"): {"replay_size": 100_000, "normalize_obs": False},
    ("pqn", "image"): {
        "steps": 2_000_000,
        "hidden": (128,),
        "batch_size": 128,
        "learning_rate": 5e-4,
        "trace_decay": 0.65,
    },
    # As in purejaxql, PQN's own code, but for the optimiser.
    ("pqn", "atari"): {
        "steps": 10_000_000,
        "num_envs": 128,
        "rollout": 32,
        "batch_size": 128,
        "hidden": (512,),
        "learning_rate": 2.5e-4,
        "trace_decay": 0.65,
        "test_alpha": 0.001,
        "train_episodes": 100,
        "test_episodes": 5,
    },
}


# A step of Brax's physics is many small kernels, whose number does not grow with the environments.
BRAX_ENVS = 50


def fill(
    given: dict[str, Any], family: str, image_side: int | None, time_limit: int, is_brax: bool
) -> dict[str, Any]:
    """All of a run's sweepable settings. `given` must name the agent."""
    agent = given["agent"]
    values = {name: s.default for name, s in SETTINGS.items() if s.sweepable and not s.add_on}
    values |= BY_AGENT[agent] | BY_AGENT_AND_FAMILY.get((agent, family), {})
    if is_brax:
        # The steps between two bouts of updates stay as they are, also if one factor is given.
        cycle = values["num_envs"] * values["rollout"]
        count = given.get("num_envs", min(max(cycle // given.get("rollout", 1), 1), BRAX_ENVS))
        values |= {"num_envs": count, "rollout": max(cycle // count, 1)}
    values |= {"time_limit": time_limit, "conv": _convolutions(image_side)} | given

    steps = values["steps"]
    log_every = given.get("log_every", max(steps // 50, 1))
    # Tests play at most a fifth as many steps as training does.
    test_steps = values["test_episodes"] * values["time_limit"]
    between_tests = max(steps // 10, min(5 * test_steps, steps), 1)
    derived = {"log_every": log_every, "test_every": -(-between_tests // log_every) * log_every}
    if agent == "ddqn":
        derived["explore_steps"] = min(steps // 5, 1_000_000)
    if agent == "pqn":
        derived["explore_steps"] = min(steps // 10, 2 * 10**9)
    return values | derived | given


def _convolutions(side: int | None) -> tuple[tuple[int, int, int], ...]:
    if side is None:
        return ()
    if side >= 36:
        return ((32, 8, 4), (64, 4, 2), (64, 3, 1))
    return ((16, 4, 2), (32, 3, 2)) if side > 16 else ((16, 3, 1),)
