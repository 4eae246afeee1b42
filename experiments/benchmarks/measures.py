"""What the benchmarks measure: a sweep's steady rate, and the machine's ceiling."""

import itertools
import time
from pathlib import Path

import pandas as pd

MATRIX_SIDE = 2048


def steady_rate(rows: pd.DataFrame) -> float:
    """Steps per second over all runs, from each run's first row of metrics to its last."""
    seconds, first, last = (
        rows.groupby("step")["seconds"].mean(),
        rows["step"].min(),
        rows["step"].max(),
    )
    return rows["run"].nunique() * (last - first) / (seconds[last] - seconds[first])


def matrix_ceiling() -> float:
    """Operations per second in a large float32 matrix product, at best."""
    import jax

    side = MATRIX_SIDE * (1 if jax.default_backend() == "cpu" else 8)
    matrix = jax.random.uniform(jax.random.key(0), (side, side))
    product = jax.jit(lambda m: jax.numpy.matmul(m, m, precision="highest"))
    times = []
    for _ in range(8):
        began = time.perf_counter()
        product(matrix).block_until_ready()
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)


def operations_per_step(file: Path) -> float:
    """The least that a workload's networks must multiply and add, per environment step."""
    from ecjax.config import parse
    from ecjax.planning.plan import make_plan

    variant = make_plan(parse.combine(file, {})).variants[0]
    settings, spec = variant.settings, variant.env.spec
    if settings["agent"] == "tabular":
        return float("nan")
    outputs = spec.num_actions or len(spec.action_low)
    channels = spec.obs_shape[0 if spec.family == "atari" else -1]
    side, layers = spec.image_side or 1, []
    for features, size, stride in settings["conv"]:
        side = (side - size) // stride + 1
        layers.append(2 * side**2 * size**2 * channels * features)
        channels = features
    widths = [side**2 * channels, *settings["hidden"], outputs]
    layers += [2 * inputs * width for inputs, width in itertools.pairwise(widths)]

    # A backward pass is two products per layer, but one in the first.
    forward = sum(layers)
    learning = 3 * forward - layers[0]
    if settings["agent"] == "ddqn":
        per_row = learning + 2 * forward
    elif settings["agent"] == "sac":
        # Three networks learn and three give the target. The actor's gradient crosses both critics.
        per_row = 3 * learning + 3 * forward + 4 * forward
    else:
        # A critic costs about what the actor does. A delayed actor needs a fresh pass of one.
        critics, period = 1 + settings.get("twin_critics", False), settings.get("actor_period", 1)
        per_row = (
            critics * (learning + forward) + forward + (learning + forward * (period > 1)) / period
        )
    return forward + per_row * settings["batch_size"] / settings["update_every"]
