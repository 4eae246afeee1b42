"""Folders that earlier releases wrote, which are never regenerated, and additions to the format."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from gymnax.environments import spaces

import ecjax
from ecjax import InputError, cli, envs
from ecjax.config import parse
from ecjax.planning import provenance
from ecjax.planning.plan import make_plan
from ecjax.planning.repeating import as_begun
from ecjax.store import rows, snapshot
from tests import probes
from tests.helpers import ROOT, SMALL, contents, first_block, train, train_small

AGENTS = ROOT / "tests/store/format-1-agents"
# For each agent: a command that 0.2.0 began and stopped, and the row that it went on to.
COMMANDS = json.loads((AGENTS / "commands.json").read_text())


def resume(folder, **settings):
    return ecjax.resume(folder, progress=False, **settings)


@pytest.mark.parametrize("agent", COMMANDS)
def test_each_agents_folder_opens_reports_exports_and_goes_on_by_its_command(agent):
    command, folder, last_row = COMMANDS[agent].values()
    shutil.copytree(AGENTS / folder, folder)
    before, untouched = pd.read_csv(f"{folder}/metrics.csv"), contents(folder)
    results = ecjax.Results(folder)
    pd.testing.assert_frame_equal(results.metrics, before)
    assert "not finished" in str(results)
    policy = results.policy(0)
    obs = np.array([7, 8]) if agent == "tabular" else np.ones((2, *policy.static.spec.obs_shape))
    exported = jax.export.deserialize(bytearray(policy.serialize()))
    np.testing.assert_allclose(
        exported.call(obs), [1, -1] if agent == "tabular" else policy(obs), atol=1e-6
    )
    assert contents(folder) == untouched

    results = ecjax.train(progress=False, **command)
    assert results.folder == folder
    pd.testing.assert_frame_equal(results.metrics[before.columns][:1], before, check_dtype=False)
    # What went uncounted before is not passed off as a count from the start.
    assert results.metrics.filter(regex="terminations|total_").isna().all(axis=None)
    assert not results.metrics.get("train_length", pd.Series()).lt(1).any()
    assert results.metrics.iloc[-1][list(last_row)].to_dict() == pytest.approx(last_row, rel=1e-3)
    assert json.loads(Path(folder, "sweep.json").read_text())["format"] == 3
    assert ("was not recorded" in " ".join(str(results).split())) == (agent == "tabular")
    assert ecjax.train(progress=False, **command).metrics.equals(results.metrics)


def test_a_folder_that_was_called_finished_too_soon_is_mended():
    shutil.copytree(ROOT / "tests/store/format-1", "old")
    file = Path("old/metrics.csv")
    whole = pd.read_csv(file)
    whole[:-1].to_csv(file, index=False)
    pd.testing.assert_frame_equal(resume("old").metrics, whole)
    pd.testing.assert_frame_equal(pd.read_csv(file), whole)


def test_a_picture_that_format_1_read_as_channels_last_stays_so():
    class Stacked(probes.Endless):
        def seen(self, time):
            return jax.numpy.zeros((4, 9, 9))

        def observation_space(self, params):
            return spaces.Box(0, 1, (4, 9, 9))

    config = parse.from_table({"env": Stacked(probes.two())})
    assert make_plan(config).variants[0].env.spec.channels_first
    then = make_plan(config, as_format_1=True)
    manifest = provenance.describe(then, [], first_format=1)
    assert not as_begun(config, manifest).variants[0].env.spec.channels_first


def test_columns_are_found_by_name_and_a_new_one_is_empty():
    older = np.array([(3.0, 1.0, 9.0)], [("step", float), ("run", float), ("dropped", float)])
    (row,) = rows.joined([older])
    assert (row["run"], row["step"]) == (1, 3)
    assert np.isnan(row["train_return"])


def test_a_new_field_of_the_state_starts_at_its_first_value_but_lost_weights_do_not():
    block = first_block(**SMALL)
    first, template = block.first_state(), block.program.abstract_state
    arrays = {name: np.zeros_like(array) for name, array in snapshot.named(first).items()}
    del arrays["learner.credit"]
    filled = snapshot.fill(template, arrays, lambda: first)
    assert filled.learner.credit == -SMALL["learning_starts"]
    assert not filled.actor.key.any()
    del arrays[next(name for name in arrays if name.endswith("kernel"))]
    with pytest.raises(InputError, match="does not fit"):
        snapshot.fill(template, arrays, lambda: first)


def test_a_manifest_with_a_field_from_a_later_release_opens():
    wanted, file = train_small("out").metrics, Path("out/sweep.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"later": 1}))
    assert resume("out").metrics.equals(wanted)


@pytest.mark.reports
def test_a_folder_in_format_1_opens_and_resumes(monkeypatch):
    # The folder's first steps gave JAX's own keys to gymnax, so the fresh run below must too.
    for name in ("CartPole-v1", "Pendulum-v1"):
        monkeypatch.setattr(envs.make(f"gymnax/{name}", time_limit=50), "takes_any_key", False)
    shutil.copytree(ROOT / "tests/store/format-1", "old")
    before = ecjax.Results("old").metrics
    assert sorted(set(before["env"])) == [
        "grid/t-cliff",
        "gymnax/CartPole-v1",
        "gymnax/Pendulum-v1",
    ]
    assert "surrogate" in str(resume("old"))
    assert ecjax.load_policy("old", 0)(np.zeros(4)) in (0, 1)
    assert cli.run(["report", "old"]) == 0
    # Repeating its command finds the same sweep, whatever settings have been added since.
    assert ecjax.train("old/config.toml", out="old", progress=False).metrics.equals(before)

    after = resume("old", steps=600).metrics
    pd.testing.assert_frame_equal(
        after.query("step <= 400")[before.columns].reset_index(drop=True), before
    )
    assert "after 600 steps" in Path("old/report/table.md").read_text(encoding="utf-8")
    fresh = ecjax.train("old/config.toml", out="fresh", progress=False)
    np.testing.assert_array_equal(after["updates"], fresh.metrics["updates"])
    for name in ("test_length", "train_falls"):
        known = after[name].notna()
        np.testing.assert_array_equal(after[name][known], fresh.metrics[name][known])
    assert after["test_length"].notna().sum() == 3
    np.testing.assert_allclose(after["mean_q"], fresh.metrics["mean_q"], rtol=1e-3, atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_brax_folder_from_before_the_default_changed_goes_on_as_it_began():
    command = {"env": "brax/inverted_pendulum", "backend": "spring", "criterion": "surrogate"}
    command |= {"seeds": 1, "steps": 200, "hidden": [4], "replay_size": 400, "test_episodes": 0}
    shutil.copytree(ROOT / "tests/store/format-1-brax", "old")
    before = ecjax.Results("old").metrics
    assert train("old", **command).metrics.equals(before)

    after = resume("old", steps=400).metrics
    fresh = train("fresh", **command | {"steps": 400, "num_envs": 1}).metrics
    measures = ["train_return", "episodes", "mean_q"]
    np.testing.assert_allclose(after[measures], fresh[measures], rtol=1e-3, atol=1e-6)
    # One environment was asked for here, so the default is another sweep.
    with pytest.raises(InputError, match="num_envs was 1 and is now 50"):
        train("fresh", **command | {"steps": 400})
