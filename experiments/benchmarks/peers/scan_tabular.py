"""Figure 1's three learners as one would plainly write them: a scan over steps, under vmap."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import timing

STEPS = 1000
GAMMA = 0.99
CELLS = np.array(
    [list(row) for row in ["....#####...", "....#####...", ".ggg........", "SCCCCCCCCCCG"]]
)

settings, runs = timing.workload()
alpha, rate = settings["alpha"], settings["learning_rate"]
states = [tuple(cell) for cell in np.argwhere(np.isin(CELLS, list(".Sg")))]
start = states.index((3, 0))


def move(y: int, x: int, down: int, right: int) -> tuple[int, float, bool]:
    to = (min(max(y + down, 0), 3), min(max(x + right, 0), 11))
    to = (y, x) if CELLS[to] == "#" else to
    reward = {"C": -1.0, "G": 1.0, "g": 0.01 * (1 - GAMMA)}.get(CELLS[to], 0.0)
    return (states.index(to), reward, False) if to in states else (start, reward, True)


moves = [[move(*cell, *way) for way in [(-1, 0), (0, 1), (1, 0), (0, -1)]] for cell in states]
reached, rewards, ends = (jnp.array([[m[i] for m in row] for row in moves]) for i in range(3))


def step(criterion: str, carry: Any, _: None) -> tuple[Any, None]:
    key, q, q_alpha, s = carry
    key, draw_key = jax.random.split(key)
    tie, coin, pick = jax.random.uniform(draw_key, (3,))
    best = jnp.cumsum(q[s] == q[s].max())
    chosen = jnp.argmax(best > tie * best[-1])
    a = jnp.where(coin < alpha, (4 * pick).astype(jnp.int32), chosen)
    after, r, discount = reached[s, a], rewards[s, a], GAMMA * ~ends[s, a]
    if criterion == "surrogate":
        sample = r + discount * q_alpha[after].max()
        goal = jnp.where((jnp.arange(4) == chosen) | (coin < alpha), sample, q[s])
        q_alpha = q_alpha.at[s].add(rate * (goal - q_alpha[s]))
    noise = 0.0 if criterion == "baseline" else alpha
    value = (1 - noise) * q[after].max() + noise * q[after].mean()
    return (key, q.at[s, a].add(rate * (r + discount * value - q[s, a])), q_alpha, after), None


def train(criterion: str, carry: Any) -> Any:
    return jax.lax.scan(functools.partial(step, criterion), carry, length=STEPS)[0]


def begin(key: jax.Array) -> Any:
    return key, jnp.zeros((len(states), 4)), jnp.zeros((len(states), 4)), jnp.int32(start)


def advance(learners: Any) -> Any:
    return {name: jax.vmap(functools.partial(train, name))(c) for name, c in learners.items()}


first = {
    name: jax.vmap(begin)(jax.random.split(jax.random.key(0), runs))
    for name in ("baseline", "expected", "surrogate")
}
timing.report_jitted(advance, first, 3 * runs * STEPS)
