"""The settings that agents share. Validation, help and the reference page come from here."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ecjax.config.declaring import Rule, Setting
from ecjax.config.values import (
    Alpha,
    Convolutions,
    Count,
    Delay,
    Envs,
    Episodes,
    Few,
    Keys,
    Lapse,
    Name,
    Period,
    Probabilities,
    Rate,
    Ratio,
    Seed,
    Shard,
    Share,
    Sigma,
    Size,
    Slots,
    Span,
    Steps,
    Switch,
    Widths,
)

ENV_PARAMS = "env_params."
"""Each of a task's own parameters is a setting whose name begins so."""

# Rules see a run's settings, and the facts about its task and agent that `plan` adds.
DISCRETE = Rule("discrete actions", lambda run: run["its actions"] == "discrete")
CONTINUOUS = Rule("continuous actions", lambda run: run["its actions"] == "continuous")
REPLAY = Rule("agents with replay", lambda run: run["has replay"])
NETWORKS = Rule("agents with networks", lambda run: run["has networks"])
BATCHES = Rule("agents with networks or replay", lambda run: NETWORKS.of(run) or REPLAY.of(run))
BRAX = Rule("Brax", lambda run: run["its library"] == "brax")
ATARI = Rule("Atari", lambda run: run["its family"] == "atari")
ARRAYS = Rule("vectors and images", lambda run: run["its family"] in ("image", "vector"))
MULTI_STEP = Rule("multi-step returns", lambda run: run["is multi-step"])
ADAM = Rule("Adam", lambda run: run["optimizer"] == "adam")
SCHEDULED = Rule("a rate schedule", lambda run: run["rate_schedule"] != "constant")
JITTERED = Rule("explore_sigma", lambda run: run["explore_sigma"] > 0)
PRIORITIZED = Rule("prioritized replay", lambda run: run["prioritized"])


def setting(text: str, default: Any = None, *when: Rule, **options: Any) -> Any:
    """A field whose annotation says what it allows."""
    declared = Setting(text, default, when=when, **options)
    return dataclasses.field(default=default, metadata={"setting": declared})


@dataclass(frozen=True)
class Task:
    """What is learned, and by which agent."""

    env: Name = setting("Environment id; `ecjax envs` lists them.")
    agent: Name = setting(
        "A built-in agent, or yours as `package.module:name`. By default, ddqn or ddpg by action "
        "space."
    )
    init_from: Name = setting(
        "A finished sweep's folder, whose weights and normaliser each run starts from, by seed.",
        add_on=True,
    )
    time_limit: Period = setting(
        "Steps after which an episode is truncated; the task's own by default."
    )
    backend: Literal["mjx", "generalized", "positional", "spring"] = setting(
        "Brax's physics back end.", None, BRAX
    )
    channels: Literal["first", "last"] = setting(
        "The channels' axis in a picture. Needed only where the shape does not show it.",
        None,
        ARRAYS,
        add_on=True,
    )
    sticky_actions: Share = setting(
        "Chance that the emulator repeats the last action at a frame.", 0.0, ATARI
    )


@dataclass(frozen=True)
class Traced:
    """Vmapped: sweeping these costs no compilation."""

    criterion: Literal["baseline", "expected", "surrogate"] = setting("All three by default.")
    alpha: Alpha = setting(
        'Chance that the base policy acts. "map" takes it from a grid\'s map.', 0.1, DISCRETE
    )
    sigma: Sigma = setting(
        "Deviation of the noise, for actions in [−1, 1]. One vector is written [[0.1, 0.2]].",
        0.2,
        CONTINUOUS,
    )
    base_policy: Probabilities = setting("π0; uniform by default.", None, DISCRETE, depth=1)
    test_alpha: Share = setting("The noise in testing.", 0.0, DISCRETE)
    test_sigma: Size = setting("The noise in testing.", 0.0, CONTINUOUS)
    gamma: Share = setting("The discount.", 0.99)
    learning_rate: Rate = setting("The rate for the Q network or critic; a table's step.", 1e-3)
    adam_eps: Rate = setting("Adam's ε.", 1e-8, NETWORKS, ADAM)
    decay_steps: Lapse = setting(
        "Steps over which the learning rates fall.", 1, NETWORKS, SCHEDULED
    )
    decay_final: Share = setting(
        "The share of each rate that is left then.", 0.0, NETWORKS, SCHEDULED
    )
    max_grad_norm: Size = setting(
        "Limit on each gradient tensor's norm; 0: none.", 0.0, NETWORKS, off_at_zero=True
    )
    cut_returns: Switch = setting(
        "Stop returns where a step leaves the policy being valued; false is the published form.",
        True,
        DISCRETE,
        MULTI_STEP,
    )
    priority_exponent: Share = setting(
        "Steps are drawn in proportion to this power of their error.", 0.6, REPLAY, PRIORITIZED
    )
    importance_exponent: Share = setting(
        "How fully the loss corrects for that. Below 1, rare outcomes count too much.",
        1.0,
        REPLAY,
        PRIORITIZED,
    )
    warmup_steps: Span = setting("Steps during which every choice is random.", 0)
    explore_steps: Span = setting("Steps over which the chance of a random choice falls from 1.", 0)
    explore_final: Share = setting("The chance of a random choice after that.", 0.0)
    explore_sigma: Size = setting(
        "Deviation of extra Gaussian noise on the choice, at first. No criterion values it.",
        0.0,
        CONTINUOUS,
        add_on=True,
        off_at_zero=True,
    )
    explore_sigma_steps: Span = setting(
        "Steps over which it falls linearly.", 0, CONTINUOUS, JITTERED
    )
    explore_sigma_final: Size = setting("Its deviation after that.", 0.0, CONTINUOUS, JITTERED)


@dataclass(frozen=True)
class Static:
    """Runs that share these, their task and their agent share one compiled program."""

    num_envs: Envs = setting("Environments per run.", 1)
    rollout: Count = setting("Steps that each environment takes between updates.", 1)
    update_every: Ratio = setting("Environment steps per update.", 4.0, REPLAY)
    learning_starts: Delay = setting("Steps before updates begin.", 0, REPLAY)
    batch_size: Count = setting("Transitions per update.", 32, BATCHES)
    replay_size: Slots = setting("Replay slots per run.", 50_000, REPLAY)
    n_step: Few = setting("Rewards summed before the bootstrap.", 1, REPLAY, add_on=True)
    prioritized: Switch = setting("Draw steps by their TD error.", False, REPLAY, add_on=True)
    optimizer: Name = setting(
        "A name from optax, or `package.module:function` from the learning rate to an optimiser.",
        "adam",
        NETWORKS,
        add_on=True,
    )
    rate_schedule: Literal["constant", "linear", "cosine"] = setting(
        "How the learning rates fall.", "constant", NETWORKS, add_on=True
    )
    hidden: Widths = setting("Widths of the dense layers.", (64, 64), NETWORKS, depth=1)
    conv: Convolutions = setting("Convolutions before them.", (), NETWORKS, depth=2)
    layer_norm: Switch = setting(
        "Layer norm before each dense layer's ReLU; for pqn, each convolution's too.",
        False,
        NETWORKS,
    )
    normalize_obs: Switch = setting("Standardise by running moments.", False, NETWORKS)
    network: Name = setting(
        "Your Q network, as `package.module:factory`.", None, NETWORKS, DISCRETE
    )
    actor_network: Name = setting("Your actor, likewise.", None, NETWORKS, CONTINUOUS)
    critic_network: Name = setting("Your critic, likewise.", None, NETWORKS, CONTINUOUS)
    precision: Literal["float32", "tensorfloat32", "bfloat16"] = setting(
        "Precision of the networks' products and convolutions on an accelerator.",
        "float32",
        NETWORKS,
    )
    train_episodes: Envs = setting("K: `train_return` is the mean of the last K episodes.", 20)
    test_episodes: Episodes = setting("N: episodes per test; 0 turns testing off.", 10)
    track: Keys = setting(
        "Keys of the task's `info`, or of Brax's `metrics`, to count per episode and in total.",
        (),
        depth=1,
        add_on=True,
    )


@dataclass(frozen=True)
class Schedule:
    """How long a run is and when it is measured, in its environment steps."""

    steps: Steps = setting("Length of a run, rounded up to whole rollouts.", 500_000)
    log_every: Steps = setting("Steps between rows of metrics.csv; a fiftieth of the run.")
    test_every: Steps = setting("Steps between tests; a tenth of the run, more if tests are long.")
    noisy_episodes: Count = setting(
        "Episodes of the final test at the training noise, rounded up to whole tests. By default "
        "100; fewer, down to three tests, if they could outlast a quarter of the run.",
        add_on=True,
    )


@dataclass(frozen=True)
class Seeds:
    """Which runs a sweep holds. These cannot be swept."""

    seeds: Count = setting("Number of seeds.", 5)
    seed_start: Seed = setting("The first seed.", 0)
    shard: Shard = setting("Run only the I-th of N independent shards, counting from 0.")

    def variant_of(self, run: Any) -> Any:
        """Run numbers count through the seeds of each variant in turn."""
        return run // self.seeds

    def run_of(self, variant: int, seed: int) -> int:
        return variant * self.seeds + seed - self.seed_start

    def seed_of(self, run: Any) -> Any:
        return self.seed_start + run % self.seeds


@dataclass(frozen=True)
class LayoutOptions:
    """Chosen for the hardware unless given, and kept on resume. These cannot be swept."""

    block_size: Count = setting("Runs vmapped together; by default chosen for the device.")
    replay_location: Literal["device", "host"] = setting("By default, the device if replay fits.")
    overlap: Switch = setting(
        "Learn while the host emulates and samples, one rollout behind. Off by default."
    )


@dataclass(frozen=True)
class LaunchOptions:
    """These belong to one launch of a sweep, may differ on resume, and cannot be swept."""

    checkpoint_seconds: Rate = setting(
        "Time between checkpoints. By default 600, or longer if saving would cost over 3%."
    )
    memory_gb: Rate = setting(
        "Memory per device; by default what is free, or what JAX grants on a card."
    )
    tensorboard: Switch = setting("Write live curves to the folder's tensorboard/.", False)
    accept_changed_code: Switch = setting(
        "Go on although your own code has changed. Reports then say so.",
        False,
    )
    retrain_lost: Switch = setting(
        "Train runs from their start if their checkpoints are gone or all damaged.", False
    )


SWEPT = (Task, Traced, Static, Schedule)
SECTIONS: dict[type, dict[str, Setting]] = {
    section: {
        field.name: dataclasses.replace(
            field.metadata["setting"],
            allowed=field.type,
            traced=section is Traced,
            sweepable=section in SWEPT,
        )
        for field in dataclasses.fields(section)
    }
    for section in (*SWEPT, Seeds, LayoutOptions, LaunchOptions)
}
SETTINGS = {name: each for section in SECTIONS.values() for name, each in section.items()}


def task_parameters(names: Iterable[str]) -> dict[str, Setting]:
    """Those of these settings that are a task's own. The task checks their values."""
    declared = Setting("A parameter of the task.", add_on=True)
    return dict.fromkeys(sorted(name for name in names if name.startswith(ENV_PARAMS)), declared)


def section_of(section: type, values: Mapping[str, Any]) -> Any:
    """One section's settings out of a flat mapping. Missing ones take their declared default."""
    return section(**{name: values[name] for name in SECTIONS[section] if name in values})
