"""Tables 1 and 2 of Shani, Efroni and Mannor (2019), and how a run differs from theirs."""

import re
from typing import Any, NamedTuple

from ecjax.analysis.study import Declared, Settings
from ecjax.config import differences

CRITERIA = ("baseline", "expected", "surrogate")
# Train, then test, each in the order of CRITERIA.
ATARI = {
    "Breakout": "350±4 356±6 357±4 402±14 390±5 392±5",
    "FishingDerby": "-45±9 -35±27 -8±8 -37±15 -19±34 -3±19",
    "Frostbite": "1191±171 794±158 1908±162 1720±191 1638±292 2686±278",
    "Qbert": "13221±565 13431±178 14240±225 15627±497 15780±206 16082±338",
    "Riverraid": "8602±205 8811±645 11476±79 9049±443 9491±802 12846±241",
}
MUJOCO = {
    "Ant": "809±47 1013±49 993±110 1611±120 1924±126 1754±184",
    "HalfCheetah": "2255±804 2634±828 3848±248 2729±936 3147±986 4579±298",
    "Hopper": "1864±139 1866±132 2566±155 3099±113 3071±50 3037±78",
    "Humanoid": "1281±142 1416±155 1703±272 1688±223 1994±389 2154±408",
    "InvertedPendulum": "694±109 882±33 998±3 999±2 1000±0 1000±0",
    "Walker2d": "1722±170 2144±145 2587±214 3031±298 3315±147 3501±240",
}
# Scores of random play and of a human tester, as DeepMind's dqn_zoo lists them.
RANDOM_AND_HUMAN = {
    "envpool/Breakout-v5": (1.7, 30.5),
    "envpool/FishingDerby-v5": (-91.7, -38.7),
    "envpool/Frostbite-v5": (65.2, 4334.7),
    "envpool/Qbert-v5": (163.9, 13455.0),
    "envpool/Riverraid-v5": (1338.5, 17118.0),
}
CREDIT = (
    "The paper's rows are from Shani, Efroni and Mannor (ICML 2019), Tables 1 and 2. On Atari "
    "its ± is a 90% interval. It does not say whether a score is the final or the best one."
)

_SHARED = {"gamma": 0.99, "num_envs": 1, "warmup_steps": 0, "explore_final": 0.0, "adam_eps": 1e-8}
ATARI_SETTINGS: dict[str, Any] = _SHARED | {
    "agent": "ddqn",
    "steps": 50_000_000,
    "alpha": 0.01,
    "test_alpha": 0.001,
    "sticky_actions": 0.0,
    "learning_rate": 1e-4,
    "max_grad_norm": 10.0,
    "explore_steps": 1_000_000,
    "surrogate_label": "greedy",
    "rollout": 4,
    "update_every": 4.0,
    "learning_starts": 10_000,
    "target_every": 1000,
    "batch_size": 32,
    "replay_size": 10_000,
    "hidden": [256],
    "conv": [[32, 8, 4], [64, 4, 2], [64, 3, 1]],
    "layer_norm": False,
    "loss": "huber",
    "train_episodes": 100,
    "test_episodes": 50,
}
MUJOCO_SETTINGS: dict[str, Any] = _SHARED | {
    "agent": "ddpg",
    "steps": 2_000_000,
    "time_limit": 1000,
    "sigma": 0.2,
    "test_sigma": 0.0,
    "learning_rate": 1e-3,
    "actor_learning_rate": 1e-4,
    "max_grad_norm": 0.0,
    "tau": 0.01,
    "weight_penalty": 0.01,
    "explore_steps": 0,
    "rollout": 100,
    "update_every": 2.0,
    "learning_starts": 0,
    "batch_size": 64,
    "replay_size": 1_000_000,
    "hidden": [64, 64],
    "layer_norm": True,
    "normalize_obs": True,
    "noise_samples": 10,
}
MUJOCO_SEEDS = 10
# The paper leaves these as they are by default, and every add-on off.
_PLAIN = (*differences.OPTIONAL, "precision")


class Task(NamedTuple):
    name: str
    version: str

    @property
    def is_atari(self) -> bool:
        return self.name in ATARI

    def score(self, phase: str, criterion: str) -> str:
        if phase not in ("train", "test"):
            return ""
        place = len(CRITERIA) * (phase == "test") + CRITERIA.index(criterion)
        return (ATARI | MUJOCO)[self.name].split()[place].replace("±", " ± ")


def task_of(variant: Settings) -> Task | None:
    """Only envpool's tasks are close enough to the paper's. Brax's differ in their physics."""
    found = re.fullmatch(r"envpool/(\w+)-(v\d+)", variant["env"])
    return Task(*found.groups()) if found and found[1] in ATARI | MUJOCO else None


def deviations(
    task: Task, declared: Declared, variant: Settings, step: int, seeds: int
) -> list[str]:
    wanted = ATARI_SETTINGS if task.is_atari else MUJOCO_SETTINGS
    version = "the ALE through Gym" if task.is_atari else "v2"
    count = (
        f"the paper used {MUJOCO_SEEDS}" if not task.is_atari else "compare with the paper's count"
    )
    found = [
        f"task version: envpool's {task.version}, not {version}",
        f"time limits: truncation at {variant['time_limit']:,} steps does not end the bootstrap",
    ]
    if step != wanted["steps"]:
        found.append(f"length: {step:,} steps, not {wanted['steps']:,}")
    if task.is_atari or seeds != MUJOCO_SEEDS:
        found.append(f"seeds: {seeds} ({count})")
    if not task.is_atari:
        found.append("observation moments are updated per rollout, not per step")
    plain = {name: s.default for name, s in declared.items() if s.add_on or name in _PLAIN}
    return found + [
        f"{name} = {variant[name]}, not {'unset' if value is None else value}"
        for name, value in (wanted | plain).items()
        if name != "steps" and variant.get(name, value) != value
    ]
