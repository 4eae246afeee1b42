"""A user's agent in a sweep, and the slips that are refused before anything is written."""

import dataclasses
import re
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ecjax
from ecjax import agents, cli
from ecjax.config import parse
from ecjax.planning import layout
from ecjax.planning.plan import make_plan
from tests.helpers import ROOT, SMALL, assert_same_sweep, flags, train, train_small, weights


def build_scaled(setup):
    def objective(terms):
        scale = setup.settings.scale * (2 if setup.settings.doubled else 1)
        return scale * terms.error**2, {"used_scale": scale}

    return agents.DDQN.build(setup, objective=objective)


SCALED = agents.DDQN.derive(
    "scaled",
    build_scaled,
    settings={
        "scale": agents.Setting("A factor.", 1.0),
        "doubled": agents.Setting("Twice.", False),
    },
    metrics=("used_scale",),
)
NAME = f"{__name__}:SCALED"


def test_its_floats_are_vmapped_and_its_other_settings_are_compiled_apart():
    def programs(**settings):
        plan = make_plan(parse.from_table(SMALL | {"agent": SCALED} | settings))
        return len(set(layout.find_groups(plan).values()))

    assert programs(scale=[1, 2, 3]) == 1
    assert programs(doubled=[False, True]) == 2


@pytest.mark.reports
def test_by_name_every_command_works_and_an_unchanged_loss_changes_nothing(capsys):
    settings = flags(SMALL | {"scale": [1, 0.5], "steps": 400})
    assert cli.run(["train", "--agent", NAME, "--out", "out", *settings]) == 0
    for command in (["resume", "--steps", "1200"], ["eval"], ["export", "--run", "5"], ["report"]):
        assert cli.run([command[0], "out", *command[1:]]) == 0
    assert "scale" in Path("out/report/table.csv").read_text()
    rows = ecjax.Results("out").metrics
    np.testing.assert_array_equal(rows["used_scale"], rows["scale"])

    train_small("built in")
    np.testing.assert_array_equal(weights("out")[:4], weights("built in"))
    assert not np.array_equal(weights("out")[4:], weights("built in"))


def test_as_an_object_it_is_asked_for_again_and_can_be_swept_beside_a_built_in_one():
    settings = SMALL | {"agent": ["ddqn", SCALED], "scale": [1, 2], "seeds": 2, "hidden": [7]}
    rows = train("out", **settings).metrics.groupby("run").tail(1)[::2]
    assert rows["agent"].tolist() == ["ddqn", "python/scaled", "python/scaled"]
    np.testing.assert_array_equal(rows["used_scale"], [np.nan, 1, 2])
    with pytest.raises(ecjax.InputError, match="pass it again"):
        ecjax.load_policy("out", 2)
    assert ecjax.load_policy("out", 2, agent=SCALED).q(np.zeros(4)).shape == (2,)

    edited = dataclasses.replace(SCALED, build=lambda setup: build_scaled(setup))
    with pytest.raises(ecjax.InputError, match="python/scaled has changed"):
        ecjax.load_policy("out", 2, agent=edited)


def test_a_built_in_agent_comes_through_the_same_door():
    train_small("named", agent="ecjax.agents:DDQN")
    train_small("built in")
    assert_same_sweep("named", "built in")


def test_a_swept_setting_that_shares_a_metrics_name_gets_a_column_of_its_own():
    results = train_small("out", loss=["squared", "huber"], seeds=2, hidden=[7], steps=200)
    assert results.metrics["loss_setting"].tolist() == ["squared"] * 2 + ["huber"] * 2
    assert results.metrics["loss"].dtype == float
    assert len(results.summary()) == 2


def changed(**functions):
    """DDQN, with functions that are given its own."""

    def build(setup):
        agent = agents.DDQN.build(setup)
        return agent._replace(**{name: make(agent) for name, make in functions.items()})

    return agents.DDQN.derive("changed", build)


def updating(change):
    return changed(update=lambda agent: lambda *inputs: change(*agent.update(*inputs)))


def with_objective(objective, **options):
    def build(setup):
        return agents.DDQN.build(setup, objective=lambda terms: objective(terms, setup.settings))

    return agents.DDQN.derive("changed", build, **options)


OWN = {"settings": {"weight": agents.Setting("A weight.", 1.0)}}
SLIPS = {
    "does not describe an agent": (agents.ddqn, {}),
    "`act` gives no Action": (changed(act=lambda a: lambda s, obs, *_: a.policy(s, obs)), {}),
    r"it chooses float32\[1\]": (changed(policy=lambda a: lambda s, o, *_: a.q(s, o)[:, 0]), {}),
    "changes the structure": (updating(lambda s, m: (s._replace(opt_state=()), m)), {}),
    r"state.target_phase from int32\[\] into float32": (
        updating(lambda s, m: (s._replace(target_phase=s.target_phase / 2), m)),
        {},
    ),
    r"reports \['extra', 'loss', 'mean_q'\]": (updating(lambda s, m: (s, m | {"extra": 1.0})), {}),
    r"loss has shape \(3,\)": (updating(lambda s, m: (s, m | {"loss": jnp.ones(3)})), {}),
    r"the loss .*\(32, 32\)": (with_objective(lambda t, _: (t.error - t.error[:, None], {})), {}),
    "a traced value, such as a float setting": (
        with_objective(lambda t, s: (t.error if s.weight else 0, {}), **OWN),
        {},
    ),
    "has no setting wieght; did you mean weight": (
        with_objective(lambda t, s: (s.wieght * t.error, {}), **OWN),
        {},
    ),
    "never uses weight": (with_objective(lambda t, _: (t.error, {}), **OWN), {"weight": 2}),
    "never uses weight, so": (
        with_objective(lambda t, s: ([t.error, s.weight][0], {}), **OWN),
        {"weight": [1, 2]},
    ),
    "never uses hidden or normalize_obs": (
        agents.DDQN.derive(
            "changed",
            lambda setup: agents.ddqn(
                nn.Dense(2), optax.sgd(0.1), criterion=setup.criterion, alpha=setup.noise
            ),
        ),
        {"normalize_obs": True},
    ),
    "never uses loss": (SCALED, {"loss": "huber"}),
    "never uses gamma": (
        agents.DDQN.derive("changed", lambda setup: agents.DDQN.build(setup, gamma=0.9)),
        {"gamma": [0.9, 0.99]},
    ),
    "unknown setting 'scael'; did you mean scale": (SCALED, {"scael": 2}),
    "scale = 'big' is not allowed": (SCALED, {"scale": "big"}),
    "can be called 'gamma'": (
        dataclasses.replace(SCALED, settings={"gamma": agents.Setting("Again.", 0.5)}),
        {},
    ),
    "cannot play gymnax/Pendulum-v1": (SCALED, {"env": "gymnax/Pendulum-v1"}),
}


@pytest.mark.parametrize("message", SLIPS)
def test_a_slip_is_refused_in_one_line(message):
    agent, settings = SLIPS[message]
    with pytest.raises(ecjax.InputError, match=message) as refusal:
        train_small("out", agent=agent, **settings)
    assert "\n" not in str(refusal.value)
    assert not Path("out").exists()


def test_a_setting_may_matter_in_only_some_runs():
    own = OWN["settings"] | {"weighted": agents.Setting("Use the weight.", False)}
    agent = with_objective(
        lambda t, s: (t.error * (s.weight if s.weighted else 1), {}), settings=own
    )
    sweep = SMALL | {"agent": agent, "weighted": [False, True], "weight": [1, 2]}
    assert len(set(layout.find_groups(make_plan(parse.from_table(sweep))).values())) == 2


CONTINUOUS = {"env": "gymnax/Pendulum-v1", "tau": 0.1, "actor_learning_rate": 0.1}
ALL_CHANGED = {
    "ddqn": {"loss": "huber", "target_every": 7, "dueling": True, "surrogate_label": "greedy"},
    "pqn": {"loss": "huber", "trace_decay": 0.1, "epochs": 3, "rate_schedule": "linear"},
    "td3": CONTINUOUS | {"smoothing_clip": 0.1, "weight_penalty": 0.1, "optimizer": "sgd"},
    "sac": CONTINUOUS | {"first_temperature": 0.1, "target_entropy": 0.1, "max_grad_norm": 1},
    "tabular": {"env": "grid/cliff", "learning_rate": 0.3},
}


@pytest.mark.parametrize("name", ALL_CHANGED)
def test_settings_that_are_used_are_not_refused(name):
    built_in = agents.BUILT_IN[name]
    sweep = {"env": "gymnax/CartPole-v1", "criterion": "surrogate", "seeds": 1, "gamma": 0.5}
    sweep |= ALL_CHANGED[name] | {"agent": built_in.derive("same", built_in.build)}
    assert len(layout.find_groups(make_plan(parse.from_table(sweep)))) == 1


@pytest.mark.parametrize(
    "definition", [pytest.param(agents.TD3, marks=pytest.mark.slow), agents.SAC], ids=repr
)
@pytest.mark.slow
def test_the_objectives_of_actor_and_critics_are_what_they_descend(definition):
    def build(setup):
        return definition.build(
            setup,
            critic_objective=lambda terms: ((terms.q_fn(terms.batch.action.chosen) - 7) ** 2, {}),
            actor_objective=lambda terms: (terms.action[:, 0] - 0.5) ** 2,
        )

    settings = {"env": "gymnax/Pendulum-v1", "agent": definition.derive("own", build), "seeds": 1}
    settings |= {"criterion": "baseline", "hidden": [8], "actor_learning_rate": 0.01, "rollout": 10}
    settings |= {"learning_rate": 0.01, "learning_starts": 0, "warmup_steps": 0, "steps": 2000}
    policy = train("out", **settings, test_episodes=0).policy(0)
    obs = jnp.array([-1.0, 0.0, 0.0])
    # Pendulum's actions span ±2.
    assert policy(obs) == pytest.approx(1, abs=0.1)
    assert policy.q(obs, policy(obs)) == pytest.approx(7, abs=0.2)


def test_no_code_outside_the_agents_names_one():
    quoted = re.compile(rf"""["']({"|".join(agents.BUILT_IN)})["']|agents\.[A-Z0-9]{{3,7}}\b""")
    own = {f"agents.{name.upper()}" for name in agents.BUILT_IN}
    found = {
        file.relative_to(ROOT).as_posix()
        for file in (ROOT / "ecjax").rglob("*.py")
        for match in quoted.finditer(file.read_text(encoding="utf-8"))
        if file.parent.name != "agents" and (match[1] or match[0] in own)
    }
    # The paper's settings are quoted there, to be compared with a sweep's.
    assert found == {"ecjax/analysis/paper.py"}
