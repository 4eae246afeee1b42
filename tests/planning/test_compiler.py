"""What XLA's compiler makes of the programs for an H100. These are counts, not timings."""

import functools
import math
import re
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from ecjax.compiling import Compiled
from ecjax.config import parse
from ecjax.planning import cards, kernels, layout
from ecjax.planning.plan import make_plan
from ecjax.training.cadence import Bout, Chunk
from tests.helpers import ROOT, finish, start

pytestmark = [pytest.mark.compiler, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
RUNS = 1024


@functools.cache
def card():
    return cards.open_card("h100")[0]


def workload(name):
    return tomllib.loads((ROOT / f"experiments/benchmarks/{name}.toml").read_text("utf-8"))


class OnCard:
    def __init__(self, settings, runs=RUNS):
        given = {"criterion": "baseline", "test_episodes": 0} | settings | {"seeds": 1}
        self.group = layout.find_groups(make_plan(parse.from_table(given)))[0]
        host_replay = settings.get("replay_location") == "host"
        self.part = layout.Part([0], runs, host_replay, False)
        self.calls = [c for c in self.group.calls(runs, host_replay, card()) if c.device == card()]
        self.costs = cards.costs(self.group, self.part, card())
        self.text = "\n".join(call.compile().as_text() for call in self.calls)

    @property
    def step(self):
        """Kernels per step of all environments together."""
        return self.costs.step.kernels * self.group.static.settings.num_envs


def test_the_counts_equal_those_of_xlas_own_list_of_launches():
    call = OnCard(workload("small")).calls[0]
    dump = Path("dump").resolve()
    # The option is not part of the cache's key, and a cached program dumps nothing.
    with jax._src.config.enable_compilation_cache(False):
        compiled = (
            call.function.trace(card(), *call.inputs).lower().compile({"xla_dump_to": str(dump)})
        )
    launches = next(dump.glob("*thunk_sequence.txt")).read_text().splitlines()
    indents = [
        len(line) - len(line.lstrip()) for line in launches if re.search(r"\d: k(?!While)", line)
    ]
    # The loop's one-kernel condition is listed too, but is not run when its length is known.
    outside, inside = indents.count(0), len(indents) - indents.count(0) - 1
    (turns,) = re.findall(r'known_trip_count":{"n":"(\d+)', compiled.as_text())
    assert inside > 50
    assert kernels.count(compiled.as_text()).kernels.total() == outside + int(turns) * inside


def test_each_branch_and_open_loop_is_a_wait():
    def turn(x, turns):
        x = jax.lax.fori_loop(0, turns, lambda _, x: jnp.tanh(x @ x), x)
        return jax.lax.cond(x[0, 0] > 0, lambda: jnp.sin(x @ x), lambda: x)

    program = Compiled(lambda x, turns: jax.lax.fori_loop(0, 7, lambda _, x: turn(x, turns), x))
    compiled = program.prepare(card(), jnp.ones((32, 32)), jnp.int32(1))
    assert kernels.count(compiled.as_text()).waits.total() == 14


PENDULUM = {"env": "gymnax/Pendulum-v1"}
CARTPOLE = {"env": "gymnax/CartPole-v1"}
ADD_ONS = {"n_step": 3, "prioritized": True}
PLAIN_TD3 = PENDULUM | {"agent": "td3", "layer_norm": False}
HOST_REPLAY = {"replay_location": "host"}
# Settings, and the most kernels per step of all environments and per update.
FUSED = {
    "small": (workload("small"), 22, 33),
    "minatar": (workload("minatar"), 36, 39),
    "tabular": (workload("tabular"), 7, 5),
    "two tables": (workload("tabular") | {"criterion": "surrogate"}, 6, 6),
    "ddqn with add-ons": (CARTPOLE | ADD_ONS | {"dueling": True, "max_grad_norm": 10}, 47, 43),
    "noise as a function": (CARTPOLE | {"alpha": lambda obs: jax.nn.sigmoid(obs[:, 0])}, 23, 33),
    "pqn": (CARTPOLE | {"agent": "pqn"}, 33, 60),
    "ddpg": (PENDULUM, 20, 58),
    "expected ddpg": (PENDULUM | {"criterion": "expected"}, 20, 64),
    "td3": (PENDULUM | {"agent": "td3"}, 20, 71),
    "td3 with add-ons": (PLAIN_TD3 | ADD_ONS | {"action_at_input": True}, 22, 49),
    "sac": (PENDULUM | {"agent": "sac"}, 24, 101),
    "an update every fourth step": (CARTPOLE | {"num_envs": 1}, 31, 42),
    "ddpg's, every other step": (PENDULUM | {"rollout": 1, "layer_norm": False}, 20, 45),
    "a delay across cycles": (PLAIN_TD3 | {"rollout": 1}, 20, 51),
    "no short pattern": (CARTPOLE | {"update_every": 3.7}, 26, 74),
    "spring": (
        {"env": "brax/hopper", "backend": "spring", "layer_norm": False, "replay_size": 10**5},
        570,
        46,
    ),
}
# These also give the waits per step of all environments.
STAGED = {
    "atari": (workload("atari") | {"replay_size": 2000}, 66, 95, 1),
    "mujoco with add-ons": (workload("mujoco") | ADD_ONS | {"replay_size": 10**4}, 10, 77, 1),
    "pqn": ({"env": "envpool/CartPole-v1", "agent": "pqn"}, 18, 62, 1),
    "td3, replay on the host": (PLAIN_TD3 | HOST_REPLAY, 21, 45, 0.01),
}


def assert_within(found, step, update):
    assert not found.costs.has_open_loops
    assert found.step <= step
    assert found.costs.update.kernels <= update
    # No array of the replay, or of its priorities, is copied.
    memory = found.group.program(found.part.block_size).abstract_state.memory
    slots = found.group.static.settings.replay_size
    arrays = jax.tree.leaves(memory and memory.replay._replace(latest=None))
    large = {x.size for x in arrays if x.size >= slots * found.part.block_size}
    copied = re.findall(r"\[([\d,]+)\]\S* copy\(", found.text)
    assert not large & {math.prod(map(int, shape.split(","))) for shape in copied}


@pytest.mark.parametrize("name", FUSED)
def test_a_chunk_makes_the_host_wait_for_nothing_and_launches_few_kernels(name):
    settings, step, update = FUSED[name]
    found = OnCard(settings)
    assert_within(found, step, update)
    assert found.costs.step.waits == found.costs.update.waits == 0
    if replay := RUNS * found.group.footprint().replay:
        assert found.calls[0].compile().memory_analysis().temp_size_in_bytes < replay / 4


@pytest.mark.parametrize("name", STAGED)
def test_host_stages_wait_only_for_what_the_host_needs(name):
    settings, step, update, waits = STAGED[name]
    found = OnCard(settings, runs=32)
    assert_within(found, step, update)
    assert found.costs.step.waits * found.group.static.settings.num_envs == pytest.approx(waits)


@pytest.mark.parametrize(
    "chunk", [Chunk(16, (Bout(0),)), Chunk(1, (None,))], ids=["idle", "single"]
)
def test_nor_do_the_chunks_for_warming_up_and_for_cycles_left_over(chunk):
    group = layout.find_groups(make_plan(parse.from_table(PLAIN_TD3 | {"rollout": 4})))[0]
    compiled = group.program(RUNS).chunk_call(card(), chunk).compile()
    assert kernels.count(compiled.as_text()).waits.total() == 0
    assert compiled.memory_analysis().temp_size_in_bytes < RUNS * group.footprint().replay / 4


@pytest.mark.parametrize(
    ("settings", "most", "waits"),
    [
        (CARTPOLE, 17, 1 / 64),
        (PLAIN_TD3 | {"time_limit": 50}, 16, 0),
        ({"env": "grid/t-cliff", "agent": "tabular"}, 9, 1 / 64),
        ({"env": "envpool/CartPole-v1"}, 7, 1),
    ],
    ids=["ddqn", "short episodes", "tabular", "host"],
)
def test_testing_asks_whether_it_is_over_once_in_64_steps(settings, most, waits):
    cost = OnCard(settings | {"test_episodes": 10}).costs.test_step
    assert cost.waits == waits
    assert cost.kernels <= most


def test_mjx_waits_only_in_its_solver_and_many_environments_share_its_kernels():
    many, one = (
        OnCard({"env": "brax/hopper", "layer_norm": False} | n, runs=10)
        for n in ({}, {"num_envs": 1})
    )
    # The solver runs once in each of a step's four frames.
    assert many.costs.step.waits == pytest.approx(4 / 50)
    assert " conditional(" not in many.text
    with_updates = [each.costs.step.kernels + each.costs.update.kernels / 2 for each in (many, one)]
    assert with_updates[0] <= min(with_updates[1] / 10, 76)


@pytest.mark.parametrize(
    ("precision", "products", "convolved"),
    [
        ("float32", "operand_precision={highest,highest}", "f32"),
        ("tensorfloat32", "operand_precision={high,high}", "f32"),
        ("bfloat16", "algorithm=dot_bf16_bf16_f32", "bf16"),
    ],
)
def test_convolutions_use_cudnns_gradients_at_the_precision_asked_for(
    precision, products, convolved
):
    settings = workload("minatar") | {"conv": [[16, 4, 2], [16, 3, 1]], "precision": precision}
    text = OnCard(settings, runs=8).text
    calls = re.findall(r'= \((\w+)\[.*custom_call_target="__cudnn\$(\w+)"', text)
    # For the inputs' gradient of several runs, XLA prefers a forward convolution.
    assert [name for _, name in calls].count("convBackwardFilter") >= 2
    assert {dtype for dtype, _ in calls} == {convolved}
    assert "rhs_dilate" not in text
    assert "opt-barrier" not in text
    dots = [line for line in text.splitlines() if " dot(" in line]
    assert dots and all(products in line for line in dots)


def test_the_command_prints_the_counts_and_lays_out_by_the_compilers_memory():
    wide = [
        "hidden=[256,256]",
        "noise_samples=100",
        "action_at_input=true",
        "layer_norm=false",
        "replay_size=1000",
    ]
    sweep = ["--env=gymnax/Pendulum-v1", "--criterion=expected", "--seeds=4000", "--set", *wide]
    out, err = finish(
        start("train", *sweep, "--dry-run", "--compile-for=h100", env={"JAX_PLATFORMS": ""})
    )
    assert "Traceback" not in err
    assert "1 × NVIDIA H100 80GB HBM3, 57.4GB usable" in out
    assert re.search(r"per environment step +[\d.]+ +0\n +per update +[\d.]+ +0\n", out)
    # The state of all runs would fit.
    assert int(re.search(r"Waves: (\d+)", out)[1]) > 1
    assert not any(Path().iterdir())
