"""Numbers never come from other code or settings than the user thinks."""

import sys
from pathlib import Path

import flax.linen as nn
import gymnasium
import jax
import pytest

import ecjax
from ecjax import InputError, agents, cli
from ecjax.planning import provenance
from tests import probes
from tests.helpers import contents, flags, interrupt, refusal, train
from tests.shifted import Shifted

TABLE = {"agent": "tabular", "criterion": "expected", "seeds": 2, "steps": 200, "log_every": 20}
GRID = TABLE | {"env": "grid/cliff", "time_limit": 10}
TASK = """
from tests import probes

class Task(probes.NumberedEndless):
    def __init__(self):
        super().__init__(probes.two())

    def outcome(self, key, time, action):
        return {reward}, False
"""


@pytest.fixture
def edit(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(reward):
        Path("edited.py").write_text(TASK.format(reward=reward))
        sys.modules.pop("edited", None)

    edit(1)
    yield edit
    sys.modules.pop("edited", None)


def words(results):
    return " ".join(str(results).split())


def test_an_edited_task_is_refused_by_name_until_the_user_says_to_go_on(edit, capsys):
    command = ["train", "--env", "edited:Task", *flags(TABLE), "--out", "u1"]
    assert cli.run(command) == 0
    edit(100)
    before = contents("u1")
    for argv in (command, ["resume", "u1", "--steps", 400], ["eval", "u1"]):
        assert "edited:Task has changed since u1 was trained (edited.Task.outcome" in refusal(
            capsys, argv
        )
    assert contents("u1") == before

    train("u2", env="edited:Task", seed_start=2, **TABLE)
    assert cli.run(["report", "u1", "u2"]) == 0
    lines = Path("runs/merged/report/table.csv").read_text().splitlines()
    assert (len(lines), "code" in lines[0].split(",")) == (3, True)

    assert cli.run(["eval", "u1", "--accept-changed-code"]) == 0
    assert "Since training, edited:Task has changed" in words(capsys.readouterr().out)
    assert cli.run(["resume", "u1", "--steps", "400", "--accept-changed-code"]) == 0
    assert "edited:Task was changed after 200 steps" in words(capsys.readouterr().out)


def test_without_out_unchanged_code_resumes_and_changed_code_gets_a_new_folder(edit, monkeypatch):
    def repeat():
        return train(None, env="edited:Task", **TABLE)

    interrupt(monkeypatch, lambda block: block.progress > 0.5, repeat)
    (stopped,) = Path("runs").iterdir()
    assert Path(repeat().folder) == stopped
    assert ecjax.Results(stopped)._manifest.launches[-1]["step"] > 0
    edit(100)
    assert repeat().summary()["test_return"][0] == 500
    assert ecjax.Results(stopped).summary()["test_return"][0] == 5


def test_python_objects_are_compared_by_code_and_parameters():
    env = probes.NumberedEndless(probes.two())
    first = train("out", env=env, **TABLE).metrics
    assert train("out", env=probes.NumberedEndless(probes.two()), **TABLE).metrics.equals(first)
    env.limit = 6
    with pytest.raises(InputError, match="max_steps_in_episode differs"):
        ecjax.resume("out", steps=400, env=env)


def test_a_registered_tasks_arguments_count():
    entry = "gymnasium.envs.toy_text:FrozenLakeEnv"
    gymnasium.register("Lake-v0", entry, max_episode_steps=5, kwargs={"is_slippery": True})
    train("out", env="gymnasium/Lake-v0", **TABLE)
    gymnasium.spec("Lake-v0").kwargs["is_slippery"] = False
    with pytest.raises(InputError, match="is_slippery"):
        train("out", env="gymnasium/Lake-v0", **TABLE)


def test_a_policy_is_not_loaded_into_another_network():
    settings = {"criterion": "expected", "seeds": 1, "steps": 8, "test_episodes": 0}
    train(
        "out", env="gymnax/CartPole-v1", network=nn.Sequential([nn.relu, nn.Dense(2)]), **settings
    )
    other = nn.Sequential([nn.tanh, nn.Dense(2)])
    with pytest.raises(InputError, match="python/Sequential has changed"):
        ecjax.load_policy("out", 0, network=other)
    assert ecjax.load_policy("out", 0, network=other, accept_changed_code=True)([0.0] * 4) in (0, 1)


def test_what_a_saved_sweep_would_ignore_is_refused():
    train("out", **GRID)
    for other in ("grid/t-cliff", probes.NumberedEndless(probes.two())):
        with pytest.raises(InputError, match="other spaces than the policies of grid/cliff"):
            ecjax.evaluate("out", env=other)
    with pytest.raises(InputError, match="the built-in one"):
        ecjax.load_policy("out", 0, network=nn.Dense(4))
    with pytest.raises(InputError, match="gamma cannot be changed"):
        ecjax.load_policy("out", 0, gamma=0.5)


def test_an_edited_ecjax_never_passes_old_results_off_and_never_blocks_a_resume(monkeypatch):
    train("out", **GRID)
    unnamed = train(None, **GRID).folder
    monkeypatch.setattr(provenance, "own_source", lambda: "edited")
    with pytest.raises(InputError, match="source has been edited"):
        train("out", **GRID)
    assert [train(None, **GRID).folder for _ in range(2)] == [f"{unnamed}-2"] * 2
    assert "more than one ecjax" in words(ecjax.resume("out", steps=400, progress=False))
    monkeypatch.setattr(ecjax, "__version__", "99.0")
    assert train(unnamed, **GRID).summary()["step"][0] == 200


def test_the_checksum_of_ecjax_follows_its_losses(monkeypatch):
    Path("losses.py").write_text("one")
    monkeypatch.setattr(ecjax, "__file__", str(Path("__init__.py").resolve()))
    before = provenance.own_source.__wrapped__()
    Path("losses.py").write_text("two")
    assert provenance.own_source.__wrapped__() != before


def test_another_x64_mode_is_named_and_changes_nothing(capsys):
    train("out", **GRID)
    before = contents("out")
    with jax.enable_x64():
        assert "set JAX_ENABLE_X64=0" in refusal(capsys, ["resume", "out", "--steps", 400])
    assert contents("out") == before


@pytest.mark.parametrize("out", ["out", None])
def test_a_repeated_command_goes_on_after_a_default_has_changed(monkeypatch, capsys, out):
    unbroken = train("unbroken", **GRID).metrics.drop(columns="seconds")
    interrupt(monkeypatch, lambda block: block.progress > 0.5, lambda: train(out, **GRID))
    monkeypatch.setitem(agents.TABULAR.defaults, "learning_rate", 0.5)
    assert train(out, **GRID).metrics.drop(columns="seconds").equals(unbroken)
    assert "began with: learning_rate = 0.1" in capsys.readouterr().err


def test_leaving_a_setting_out_is_another_command():
    train("out", gamma=0.5, **GRID)
    with pytest.raises(InputError, match=r"gamma was 0\.5 and is now 0\.99"):
        train("out", **GRID)


class FromAFile(Shifted):
    def __init__(self):
        self.scale = float(Path("model.txt").read_text())

    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, self.scale * (reward + 2), *rest


def test_an_edited_model_file_shows_in_the_trial():
    gymnasium.register("FromAFile-v0", FromAFile, max_episode_steps=5)
    Path("model.txt").write_text("1")
    train("out", env="gymnasium/FromAFile-v0", **TABLE)
    Path("model.txt").write_text("1.01")
    with pytest.raises(InputError, match="what it shows or pays differs"):
        train("out", env="gymnasium/FromAFile-v0", **TABLE)
