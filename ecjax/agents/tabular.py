"""Tabular Q-learning, and the paper's Algorithms 1 and 2."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ecjax import exploration, losses, platforms
from ecjax.agents import base
from ecjax.agents.base import Agent, Criterion, Metrics, PerState, Transition
from ecjax.agents.definition import Definition, Setup
from ecjax.config.declaring import Setting
from ecjax.config.values import Share
from ecjax.exploration import Action


class TabularState(NamedTuple):
    q: Array
    """The table that actions are chosen by, `[S, A]`."""
    q_alpha: Array | None
    """Algorithm 2's surrogate table. Under another criterion it is a copy of `q`, or absent."""
    visits: Array | None
    """Updates of each entry of `q`, if the step size decays."""

    @property
    def result(self) -> Array:
        """The table whose greedy policy is the learner's answer."""
        return self.q if self.q_alpha is None else self.q_alpha


def tabular(
    num_states: int,
    num_actions: int,
    *,
    criterion: Criterion,
    alpha: PerState,
    base_policy: PerState | None = None,
    gamma: ArrayLike = 0.99,
    step_size: ArrayLike = 0.1,
    step_decay: ArrayLike | None = None,
    naive: bool = False,
) -> Agent:
    """A table of action values under α-mixture noise. Observations are state numbers, `[B]`.

    `BASELINE` is Q-learning and `EXPECTED` is Expected α-Q-learning. `SURROGATE` is Surrogate
    α-Q-learning, which learns the expected table and a surrogate table beside it. `update` takes
    the batch's transitions in order. Ties are broken at random.

    Args:
        num_states: Rows of the table, which starts at zero.
        num_actions: Its columns.
        criterion: `BASELINE`, `EXPECTED` or `SURROGATE`.
        alpha: The noise level, or a function of the states.
        base_policy: π0 as probabilities `[A]`, or a function of the states. Uniform if None.
        gamma: The discount.
        step_size: The step size, or with `step_decay` its first value.
        step_decay: If given, the n-th update of an entry has size `step_size / n**step_decay`.
        naive: Make `SURROGATE` plain Q-learning on the chosen action. That converges only while
            every action keeps being chosen, so keep `explore` above zero.
    """
    two_tables = not naive and criterion.labels_chosen is not False
    # Algorithm 2 learns its first table as Algorithm 1 does.
    first = criterion
    if two_tables:
        first = Criterion(False, jnp.logical_or(criterion.values_noise, criterion.labels_chosen))

    def init(key: Array, obs: Array) -> TabularState:
        shape = (num_states, num_actions)
        return TabularState(
            jnp.zeros(shape, jnp.float32),
            jnp.zeros(shape, jnp.float32) if two_tables else None,
            None if step_decay is None else jnp.zeros(shape, jnp.uint32),
        )

    def policy(state: TabularState, obs: Array, key: Array | None = None) -> Array:
        if key is None:
            return jnp.argmax(state.result[obs], axis=-1).astype(jnp.int32)
        return exploration.greedy_action(key, state.result[obs])

    def act(state: TabularState, obs: Array, key: Array, explore: ArrayLike = 0.0) -> Action:
        tie_key, key = jax.random.split(key)
        greedy = exploration.greedy_action(tie_key, state.q[obs])
        action = base.act_discrete(key, obs, greedy, num_actions, alpha, base_policy, explore)
        # Drawing is most of a step's work, so XLA must not repeat it wherever the action is used.
        return platforms.computed_once(action)

    def rate(visits: Array) -> Array:
        assert step_decay is not None
        return jnp.divide(step_size, jnp.maximum(visits.astype(jnp.float32), 1) ** step_decay)

    def learn(state: TabularState, step: Transition) -> tuple[TabularState, Metrics]:
        """Learn from a batch of one."""
        q, q_alpha, visits = state
        label, discount = first.label(step.action), step.discount(gamma)
        taken = jax.nn.one_hot(label, num_actions, dtype=bool)
        entry_rate = row_rate = jnp.asarray(step_size, jnp.float32)
        if visits is not None:
            counts = visits[step.obs] + taken
            visits = visits.at[step.obs].set(counts)
            # The surrogate row's rate must not depend on the coin or on the executed action.
            entry_rate, row_rate = rate(counts), rate(counts.sum(axis=-1, keepdims=True))

        row, next_row = q[step.obs], q[step.next_obs]
        noise = first.target_noise(base.at(alpha, step.next_obs))
        prior = base.at(base_policy, step.next_obs)
        error = losses.expected_q_learning(
            row, label, step.reward, discount, next_row, next_row, noise, prior
        )
        new_row = jnp.where(taken, row + entry_rate * error[:, None], row)

        if q_alpha is not None:
            assert step.action.perturbed is not None
            sample = step.reward + discount * jnp.max(q_alpha[step.next_obs], axis=-1)
            chosen = jax.nn.one_hot(step.action.chosen, num_actions, dtype=bool)
            goal = jnp.where(chosen | step.action.perturbed[:, None], sample[:, None], row)
            moved = q_alpha[step.obs] + row_rate * (goal - q_alpha[step.obs])
            q_alpha = q_alpha.at[step.obs].set(jnp.where(criterion.labels_chosen, moved, new_row))

        metrics = {"loss": error[0] ** 2, "mean_q": jnp.mean(row)}
        return TabularState(q.at[step.obs].set(new_row), q_alpha, visits), metrics

    def update(state: TabularState, batch: Transition, key: Array) -> tuple[TabularState, Metrics]:
        steps = jax.tree.map(lambda x: x.reshape(-1, 1), batch)
        state, metrics = jax.lax.scan(learn, state, steps)
        return state, jax.tree.map(jnp.mean, metrics)

    def q(state: TabularState, obs: Array) -> Array:
        return state.result[obs]

    def probabilities(state: TabularState, obs: Array) -> Array:
        return exploration.greedy_policy(q(state, obs))

    return Agent(init, act, update, policy, q=q, probabilities=probabilities)


def build(setup: Setup, **changes: Any) -> Agent:
    settings = setup.settings
    arguments = {
        "num_states": setup.spec.num_states,
        "num_actions": setup.spec.num_actions,
        "criterion": setup.criterion,
        "alpha": setup.noise,
        "base_policy": setup.base_policy,
        "gamma": settings.gamma,
        "step_size": settings.learning_rate,
        "step_decay": settings.step_decay,
        "naive": settings.surrogate_form == "naive",
    }
    return tabular(**arguments | changes)


TABULAR = Definition(
    "tabular",
    build,
    actions="discrete",
    learns_from="rollouts",
    settings={
        "step_decay": Setting(
            "An entry's n-th step is learning_rate / n^step_decay.", 0.0, Share, off_at_zero=True
        ),
        "surrogate_form": Setting(
            "The paper's Algorithm 2, or plain Q-learning on the chosen action.",
            "two-table",
            Literal["two-table", "naive"],
            criterion="surrogate",
        ),
    },
    defaults={"learning_rate": 0.1},
    weights=("q", "q_alpha"),
    is_tabular=True,
    costly_criterion="surrogate",
    unroll=8,
)
