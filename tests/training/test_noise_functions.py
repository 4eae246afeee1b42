from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from ecjax import InputError
from tests import probes
from tests.helpers import saved, train


class Seen(probes.Echo):
    def seen(self, time):
        return jnp.full(1, 0.25)


def test_sigma_follows_the_raw_observation():
    settings = {"criterion": "baseline", "seeds": 1, "hidden": [4], "test_episodes": 0}
    settings |= {"steps": 2000, "learning_starts": 2000, "warmup_steps": 0, "train_episodes": 1900}
    train(
        "out", env=Seen(probes.box()), sigma=lambda obs: obs[:, 0], normalize_obs=True, **settings
    )
    assert np.std(saved("out", "counts.recent")["counts.recent_sums"][..., 0]) == pytest.approx(
        0.25, rel=0.06
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha": lambda obs: obs}, r"make it give \(3,\)"),
        ({"alpha": lambda obs: 0.1 if obs[0, 0] > 0 else 0.2}, "cannot trace"),
        ({"base_policy": lambda obs: jnp.ones(2) / 2}, r"make it give \(3, 2\)"),
        ({"alpha": "math:pi"}, "not a function"),
        ({"alpha": "nowhere:alpha"}, "cannot load"),
        ({"cut_returns": False}, "multi-step"),
        ({"priority_exponent": 0.5}, "prioritized"),
        ({"agent": "pqn", "batch_size": 7}, "must divide"),
        ({"agent": "td3"}, "use agent ddqn"),
    ],
)
def test_bad_functions_and_add_ons_are_refused_before_anything_is_written(settings, message):
    with pytest.raises(InputError, match=message):
        train("out", env="gymnax/CartPole-v1", **settings)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "noise",
    [{"alpha": lambda s: 0.5 + (s < 20)}, {"base_policy": lambda s: jnp.ones((len(s), 4))}],
    ids=["alpha", "logits"],
)
def test_a_value_out_of_range_stops_the_sweep(noise):
    with pytest.raises(InputError, match="not allowed in training"):
        train("out", env="grid/t-cliff", agent="tabular", criterion="baseline", steps=500, **noise)
