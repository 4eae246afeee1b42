"""Every setting, declared once. Validation, help and the reference page come from here."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, get_type_hints

from pydantic import AfterValidator, BeforeValidator, Field

MAX_RUNS = 1_000_000
# The name of a Python object that was passed in, or of one to import.
REFERENCE = r"^(python/.+|[\w.]+:[\w.]+)$"


def _as_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a truth value is not a number")
    return float(value) if isinstance(value, str) else value


def _sums_to_one(values: tuple[float, ...]) -> tuple[float, ...]:
    if abs(sum(values) - 1) > 1e-4:
        raise ValueError("the sum is not 1")
    return values


def _names_a_part(text: str) -> str:
    index, count = map(int, text.split("/"))
    if not 0 <= index < count:
        raise ValueError("no such part")
    return f"{index}/{count}"


# Each type's `description` completes the sentence "... must be".
_number = BeforeValidator(_as_number)
Share = Annotated[float, Field(ge=0, le=1, description="a number from 0 to 1"), _number]
Size = Annotated[float, Field(ge=0, le=1e30, description="a finite number, 0 or more"), _number]
Rate = Annotated[float, Field(gt=0, le=1e30, description="a finite number above 0"), _number]
Ratio = Annotated[
    float, Field(ge=1 / 64, le=1e6, description="a number from 1/64 to 1,000,000"), _number
]
Switch = Annotated[bool, Field(description="true or false")]
Name = Annotated[str, Field(min_length=1, description="a name")]


def _whole(low: int, high: int) -> Any:
    return Field(ge=low, le=high, description=f"a whole number from {low:,} to {high:,}")


Count = Annotated[int, _whole(1, MAX_RUNS), _number]
Episodes = Annotated[int, _whole(0, 4096), _number]
Envs = Annotated[int, _whole(1, 4096), _number]
Few = Annotated[int, _whole(1, 64), _number]
Seed = Annotated[int, _whole(0, 2**31 - MAX_RUNS), _number]
Period = Annotated[int, _whole(1, 10**7), _number]
Delay = Annotated[int, _whole(0, 10**7), _number]
Slots = Annotated[int, _whole(1, 10**9), _number]
Span = Annotated[int, _whole(0, 2 * 10**9), _number]
Steps = Annotated[int, _whole(1, 10**15), _number]
Widths = Annotated[tuple[Count, ...], Field(description="a list of widths, such as [64, 64]")]
Convolutions = Annotated[
    tuple[tuple[Count, Count, Count], ...],
    Field(description="a list of [features, size, stride], such as [[16, 3, 1]]"),
]
Reference = Annotated[str, Field(pattern=REFERENCE)]
Probabilities = Annotated[
    Annotated[tuple[Share, ...], AfterValidator(_sums_to_one)] | Reference,
    Field(description="a list of probabilities that sum to 1, or package.module:function"),
]
Alpha = Annotated[
    Share | Literal["map"] | Reference,
    Field(description='a number from 0 to 1, "map", or package.module:function'),
]
Sigma = Annotated[
    Size | tuple[Size, ...] | Reference,
    Field(description="a finite number, 0 or more, a vector of them, or package.module:function"),
]
Shard = Annotated[
    str, AfterValidator(_names_a_part), Field(description="I/N with I from 0 to N − 1, such as 0/4")
]

DISCRETE = ("ddqn", "pqn", "tabular")
CONTINUOUS = ("ddpg", "td3")
Q_NETWORK = ("ddqn", "pqn")
REPLAYING = ("ddqn", *CONTINUOUS)
DEEP = (*Q_NETWORK, *CONTINUOUS)


class Condition(NamedTuple):
    text: str
    holds: Callable[[dict[str, Any]], Any]


MULTI_STEP = Condition(
    "multi-step returns",
    lambda given: (
        value_of("trace_decay", given) > 0
        if given["agent"] == "pqn"
        else value_of("n_step", given) > 1
    ),
)
PRIORITIZED = Condition("prioritized replay", lambda given: value_of("prioritized", given))
SMOOTHED = Condition("smoothing", lambda given: value_of("smoothing", given))


def setting(
    text: str,
    default: Any = None,
    *,
    depth: int = 0,
    add_on: bool = False,
    needs: Condition | None = None,
    **only: tuple[str, ...],
) -> Any:
    """Declare a setting.

    `depth` is how deeply one value nests lists. `only` limits the setting to some values of
    `agent`, `criterion` or `family`, and `needs` to runs with some feature. An `add_on` is off by
    default, and then not recorded. `ecjax.config.defaults` overrides `default` by task.
    """
    details = {"text": text, "depth": depth, "add_on": add_on, "needs": needs, "only": only}
    return dataclasses.field(default=default, metadata=details)


@dataclass(frozen=True)
class Task:
    """What is learned. Runs that differ here get programs of their own."""

    env: Name = setting("Environment id; `ecjax envs` lists them.")
    agent: Literal["ddqn", "pqn", "ddpg", "td3", "tabular"] = setting(
        "By default, ddqn or ddpg by action space."
    )
    time_limit: Period = setting(
        "Steps after which an episode is truncated; the task's own by default."
    )
    backend: Literal["mjx", "generalized", "positional", "spring"] = setting(
        "Brax's physics back end.", library=("brax",)
    )
    channels: Literal["first", "last"] = setting(
        "The channels' axis in a picture. Needed only where the shape does not show it.",
        add_on=True,
        family=("image", "vector"),
    )
    sticky_actions: Share = setting(
        "Chance that the emulator repeats the last action at a frame.", 0.0, family=("atari",)
    )


@dataclass(frozen=True)
class Traced:
    """Traced and vmapped: sweeping these costs no compilation."""

    criterion: Literal["baseline", "expected", "surrogate"] = setting("All three by default.")
    alpha: Alpha = setting(
        'Chance that the base policy acts. "map" takes it from a grid\'s map.', 0.1, agent=DISCRETE
    )
    sigma: Sigma = setting(
        "Deviation of the noise, for actions in [−1, 1]. One vector is written [[0.1, 0.2]].",
        0.2,
        agent=CONTINUOUS,
    )
    base_policy: Probabilities = setting("π0; uniform by default.", depth=1, agent=DISCRETE)
    test_alpha: Share = setting("The noise in testing.", 0.0, agent=DISCRETE)
    test_sigma: Size = setting("The noise in testing.", 0.0, agent=CONTINUOUS)
    gamma: Share = setting("The discount.", 0.99)
    learning_rate: Rate = setting("Adam's rate for the Q network or critic; a table's step.", 1e-3)
    actor_learning_rate: Rate = setting("Adam's rate for the actor.", 1e-4, agent=CONTINUOUS)
    adam_eps: Rate = setting("Adam's ε.", 1e-8, agent=DEEP)
    max_grad_norm: Size = setting("Limit on each gradient tensor's norm; 0: none.", 0.0, agent=DEEP)
    tau: Share = setting("Share by which the targets follow per update.", 0.01, agent=CONTINUOUS)
    weight_penalty: Size = setting("Weight of Σw²/2 in the critic's loss.", 0.01, agent=CONTINUOUS)
    step_decay: Share = setting(
        "An entry's n-th step is learning_rate / n^step_decay.", 0.0, agent=("tabular",)
    )
    smoothing: Size = setting(
        "Deviation of the regularising noise on the target's action.",
        0.0,
        add_on=True,
        agent=CONTINUOUS,
    )
    smoothing_clip: Size = setting("The limit on it.", 0.5, needs=SMOOTHED, agent=CONTINUOUS)
    trace_decay: Share = setting("λ of Q(λ).", 0.65, agent=("pqn",))
    cut_returns: Switch = setting(
        "Stop returns where a step leaves the policy being valued; false is the published form.",
        True,
        needs=MULTI_STEP,
        agent=Q_NETWORK,
    )
    priority_exponent: Share = setting(
        "Steps are drawn in proportion to this power of their error.",
        0.6,
        needs=PRIORITIZED,
        agent=REPLAYING,
    )
    importance_exponent: Share = setting(
        "How fully the loss corrects for that. Below 1, rare outcomes count too much.",
        1.0,
        needs=PRIORITIZED,
        agent=REPLAYING,
    )
    warmup_steps: Span = setting("Steps during which every choice is random.", 0)
    explore_steps: Span = setting("Steps over which the chance of a random choice falls from 1.", 0)
    explore_final: Share = setting("The chance of a random choice after that.", 0.0)
    surrogate_label: Literal["chosen", "greedy"] = setting(
        "The label of a random choice: the choice itself, or the authors' greedy action.",
        "chosen",
        agent=Q_NETWORK,
        criterion=("surrogate",),
    )


@dataclass(frozen=True)
class Static:
    """Static: runs that share these form a group with one compiled program."""

    num_envs: Envs = setting("Environments per run.", 1)
    rollout: Count = setting("Steps that each environment takes between bouts of learning.", 1)
    update_every: Ratio = setting("Environment steps per update.", 4.0, agent=REPLAYING)
    learning_starts: Delay = setting("Steps before updates begin.", 0, agent=REPLAYING)
    target_every: Period = setting("Environment steps per target copy.", 500, agent=("ddqn",))
    batch_size: Count = setting("Transitions per update.", 32, agent=DEEP)
    replay_size: Slots = setting("Replay slots per run.", 50_000, agent=REPLAYING)
    n_step: Few = setting("Rewards summed before the bootstrap.", 1, add_on=True, agent=REPLAYING)
    prioritized: Switch = setting(
        "Draw steps by their TD error.", False, add_on=True, agent=REPLAYING
    )
    epochs: Few = setting("Passes over each rollout.", 2, agent=("pqn",))
    dueling: Switch = setting("Value and advantage heads.", False, add_on=True, agent=Q_NETWORK)
    twin_critics: Switch = setting(
        "Two critics, of which the target takes the lower.", False, add_on=True, agent=CONTINUOUS
    )
    actor_period: Few = setting(
        "Critic updates per update of the actor and the targets.", 1, add_on=True, agent=CONTINUOUS
    )
    action_at_input: Switch = setting(
        "The critic takes the action at its first dense layer, not its second.",
        False,
        add_on=True,
        agent=CONTINUOUS,
    )
    hidden: Widths = setting("Widths of the dense layers.", (64, 64), depth=1, agent=DEEP)
    conv: Convolutions = setting("Convolutions before them.", (), depth=2, agent=DEEP)
    layer_norm: Switch = setting(
        "Layer norm before each dense layer's ReLU; for pqn, each convolution's too.",
        False,
        agent=DEEP,
    )
    normalize_obs: Switch = setting("Standardise by running moments.", False, agent=DEEP)
    network: Name = setting("Your Q network, as `package.module:factory`.", agent=Q_NETWORK)
    actor_network: Name = setting("Your actor, likewise.", agent=CONTINUOUS)
    critic_network: Name = setting("Your critic, likewise.", agent=CONTINUOUS)
    loss: Literal["squared", "huber"] = setting("Loss on TD errors.", "squared", agent=Q_NETWORK)
    noise_samples: Count = setting(
        "Draws per average over the noise.", 10, agent=CONTINUOUS, criterion=("expected",)
    )
    surrogate_form: Literal["two-table", "naive"] = setting(
        "The paper's Algorithm 2, or plain Q-learning on the chosen action.",
        "two-table",
        agent=("tabular",),
        criterion=("surrogate",),
    )
    precision: Literal["float32", "tensorfloat32", "bfloat16"] = setting(
        "Precision of the networks' products and convolutions on an accelerator.",
        "float32",
        agent=DEEP,
    )
    train_episodes: Envs = setting("K: `train_return` is the mean of the last K episodes.", 20)
    test_episodes: Episodes = setting("N: episodes per test; 0 turns testing off.", 10)


@dataclass(frozen=True)
class Schedule:
    """How long a run is and when it is measured, in its environment steps."""

    steps: Steps = setting("Length of a run, rounded up to whole rollouts.")
    log_every: Steps = setting("Steps between rows of metrics.csv; a fiftieth of the run.")
    test_every: Steps = setting("Steps between tests; a tenth of the run, more if tests are long.")


@dataclass(frozen=True)
class Seeds:
    """Which runs a sweep holds. These cannot be swept."""

    seeds: Count = setting("Number of seeds.", 5)
    seed_start: Seed = setting("The first seed.", 0)
    shard: Shard = setting("Run only the I-th of N independent parts, counting from 0.")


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
    """These belong to one start of a sweep, may differ on resume, and cannot be swept."""

    checkpoint_seconds: Rate = setting(
        "Time between checkpoints. By default 600, or longer if saving would cost over 3%."
    )
    memory_gb: Rate = setting(
        "Memory per device; by default what is free, or what JAX grants on a card."
    )
    tensorboard: Switch = setting("Write live curves to the folder's tensorboard/.", False)
    accept_changed_code: Switch = setting(
        "Go on although your task, network or noise function has changed. Reports then say so.",
        False,
    )
    retrain_lost: Switch = setting(
        "Train runs from their start if their checkpoints are gone or all damaged.", False
    )


@dataclass(frozen=True)
class Setting:
    name: str
    section: type
    annotation: Any
    default: Any
    text: str
    depth: int
    add_on: bool
    needs: Condition | None
    only: dict[str, tuple[str, ...]]

    @property
    def sweepable(self) -> bool:
        return self.section not in (Seeds, LayoutOptions, LaunchOptions)

    @property
    def scope(self) -> str:
        """The runs that it applies to, in words. Empty for all."""
        kinds = " and ".join(f"{k} {' or '.join(v)}" for k, v in self.only.items())
        return kinds + (f" with {self.needs.text}" if self.needs else "")

    def applies(self, context: dict[str, Any]) -> bool:
        """`context` holds a run's settings, and its task's `family` and `library`."""
        fits = all(context[aspect] in allowed for aspect, allowed in self.only.items())
        return fits and (self.needs is None or bool(self.needs.holds(context)))


SECTIONS = (Task, Traced, Static, Schedule, Seeds, LayoutOptions, LaunchOptions)
SETTINGS = {
    field.name: Setting(field.name, section, hints[field.name], field.default, **field.metadata)
    for section in SECTIONS
    for hints in [get_type_hints(section, include_extras=True)]
    for field in dataclasses.fields(section)
}


def value_of(name: str, settings: dict[str, Any]) -> Any:
    return settings.get(name, SETTINGS[name].default)


def section_of(section: type, values: dict[str, Any]) -> Any:
    """One section's settings out of a flat mapping. Missing ones take their declared default."""
    return section(**{k: v for k, v in values.items() if SETTINGS[k].section is section})
