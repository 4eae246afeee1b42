"""The public contract suite passes every built-in agent, and fails agents that are wrong."""

import itertools

import flax.linen as nn
import jax.numpy as jnp
import optax
import pytest

import ecjax
from ecjax import agents, contract

# SAC's entropy bonus is meant to change its values.
OWN = {"sac": {"first_temperature": 1e-3}}
SLOW = "ddpg", "td3", "sac", "pqn"
ADD_ONS = {"n_step": 3, "prioritized": True}
# Continuous returns cannot be cut, so their baseline is partly conscious.
UNCUT = {"skip": ["each_criterion_learns_its_own_values"]}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, OWN.get(name, {})) for name in agents.BUILT_IN if name not in SLOW),
        *(pytest.param(name, OWN.get(name, {}), marks=pytest.mark.slow) for name in SLOW),
        pytest.param("ddqn", ADD_ONS | {"dueling": True}, marks=pytest.mark.slow),
        pytest.param("td3", ADD_ONS | UNCUT, marks=pytest.mark.slow),
        pytest.param("sac", ADD_ONS | UNCUT | OWN["sac"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_built_in_agents_pass(name, settings):
    contract.check(name, **settings)


def failures(build, *names, **fields):
    agent = agents.Definition(**vars(agents.TABULAR.derive("wrong", build)) | fields)
    with pytest.raises(AssertionError) as error:
        contract.check(agent, skip=contract.CHECKS.keys() - names)
    return [line.partition(":")[0] for line in str(error.value).splitlines()]


def test_wrong_values_are_found():
    def build(setup):
        agent = agents.TABULAR.build(setup, criterion=agents.BASELINE)

        def update(state, batch, key):
            timed_out = batch.ended & ~batch.terminated
            reward = jnp.where(batch.obs == 3, -batch.reward, batch.reward)
            return agent.update(state, batch._replace(terminated=timed_out, reward=reward), key)

        return agent._replace(update=update)

    names = list(contract.CHECKS)[:4]
    assert failures(build, *names) == names


@pytest.mark.slow
def test_hidden_state_is_found():
    calls = itertools.count(1)

    def build(setup):
        """Each trace gives another agent."""
        offset = next(calls) * 1e-3 + 0.3 * setup.criterion.values_noise
        agent = agents.TABULAR.build(setup, step_size=0.1 + offset)

        def update(state, batch, key):
            state, metrics = agent.update(state, batch, key)
            return state, metrics | {"ratio": jnp.nan}

        def policy(state, obs, key=None):
            return jnp.full(obs.shape, is_odd, jnp.int32)

        is_odd = next(calls) % 3 % 2
        return agent._replace(update=update, policy=policy)

    names = ["criteria_coincide_without_noise", "runs_are_independent", "resuming_is_exact"]
    names += ["metrics_are_reported", "weights_can_start_a_sweep"]
    assert failures(build, *names, weights=(), metrics=("loss", "mean_q", "ratio")) == names


def test_divergence_is_a_failure_like_any_other():
    def build(setup):
        return agents.TABULAR.build(setup, step_size=jnp.inf)

    assert failures(build, "resuming_is_exact", "runs_are_independent")[0] == "runs_are_independent"


def test_an_agent_need_not_use_the_settings_that_the_checks_change():
    def build(setup):
        network, optimizer = setup.network(nn.Dense(2)), optax.sgd(0.1)
        own = {"criterion": setup.criterion, "alpha": setup.noise, "gamma": setup.settings.gamma}
        return agents.ddqn(network, optimizer, **own)

    agent = agents.Definition("linear", build, actions="discrete")
    contract.check(agent, skip=list(contract.CHECKS)[4:])


def test_an_unknown_check_is_refused():
    with pytest.raises(ecjax.InputError, match="did you mean policies_improve"):
        contract.check("ddqn", skip=["policy_improves"])
