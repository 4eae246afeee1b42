import importlib
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import gymnax
import pytest

from ecjax import fingerprint

SOURCE = '''
import dataclasses, functools, logging, pathlib
import jax
import helper

WIND = 1.0
SETTINGS = {"mass": 2, "calls": 0}
SEEN = []
HERE = pathlib.Path(__file__).parent
LOG = logging.getLogger("mine")
steps = 100

def scaled(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 3 * function(*args)
    return wrapper

@jax.jit
def push(x):
    return x + 4

@dataclasses.dataclass
class Body:
    length: float = 5.0

class Base:
    @staticmethod
    def cost():
        return 6

class Task(Base):
    limit = 7

    def __init__(self, gain=8):
        self.gain, self.body, self.steps = gain, Body(), 0

    @scaled
    def step(self, action):
        """One step."""
        from lazy import bonus
        SETTINGS["calls"] += 1
        SEEN.append(action)
        LOG.debug(HERE)
        self.steps += 1
        return WIND * SETTINGS["mass"] + helper.drag() + push(action in {"a", 9}) + bonus()

def unrelated():
    return 10
'''
FILES = {"mine": SOURCE, "helper": "def drag():\n    return 11\n", "lazy": "bonus = lambda: 12\n"}


@pytest.fixture
def load(monkeypatch):
    """Write the modules to a new folder, import them, and fingerprint a task around a trial."""

    def load(old="", new=""):
        folder = Path(f"project{len(list(Path().iterdir()))}")
        folder.mkdir()
        for name, text in FILES.items():
            (folder / f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)
        monkeypatch.syspath_prepend(folder.resolve())
        return around_a_trial(importlib.import_module("mine").Task())

    yield load
    for name in FILES:
        sys.modules.pop(name, None)


def around_a_trial(task):
    before = fingerprint.of([task])
    task.step(1)
    return fingerprint.settled(before, fingerprint.of([task]))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("WIND = 1.0", "WIND = 1.5", "mine.WIND"),
        ('"mass": 2', '"mass": 0', "mine.SETTINGS['mass']"),
        ("3 *", "3 +", "mine.Task.step"),
        ("x + 4", "x - 4", "mine.push"),
        ("5.0", "5.5", "mine.Body.length"),
        ("return 6", "return 0", "mine.Base.cost"),
        ("limit = 7", "limit = 0", "mine.Task.limit"),
        ("gain=8", "gain=0", "Task().gain"),
        ("WIND *", "WIND /", "mine.Task.step"),
        ("return 11", "return 0", "helper.drag"),
        ("lambda: 12", "lambda: 0", "lazy.<lambda>"),
    ],
)
def test_a_change_is_named(load, old, new, named):
    assert named in fingerprint.changed(load(), load(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return 10", "return 0"),
        ("steps = 100", "steps = 200"),
        ("One step.", "Other words."),
        ("limit = 7", "# A comment.\n\n    limit = 7"),
        ("\n", "\r\n"),
    ],
)
def test_comments_other_code_and_a_move_are_no_change(load, old, new):
    assert load() == load(old, new)


def test_what_the_code_changes_as_it_runs_is_no_change(load):
    first = load()
    assert not fingerprint.changed(first, around_a_trial(sys.modules["mine"].Task()))


def test_the_code_that_is_loaded_counts_and_not_a_later_edit_of_its_file(load):
    load()
    module, edited = sys.modules["mine"], SOURCE.replace("return 6", "return 0")
    Path(module.__file__).write_text(edited)
    importlib.import_module("linecache").checkcache()
    stale = around_a_trial(module.Task())
    assert "mine.Base.cost" in fingerprint.changed(stale, load("return 6", "return 0"))


def test_the_parameters_of_a_librarys_objects_count():
    env, params = gymnax.make("CartPole-v1")
    pairs = [
        ([env, params], [env, params.replace(length=1.0)]),
        ([nn.Dense(2)], [nn.Dense(2, use_bias=False)]),
        ([nn.Sequential([nn.Dense(2), nn.relu])], [nn.Sequential([nn.Dense(2), nn.tanh])]),
        [[nn.Dense(2, kernel_init=nn.initializers.normal(s))] for s in (0.1, 0.2)],
    ]
    assert all(fingerprint.changed(*map(fingerprint.of, pair)) for pair in pairs)


def test_what_flax_adds_to_a_class_is_left_out_so_that_flax_may_be_upgraded():
    class Scaled(nn.Module):
        _scale = 2

        def __call__(self, x):
            return self._scale * x

    members = {name.rpartition("Scaled")[2] for name in fingerprint.of([Scaled()])}
    assert members == {"", "._scale", ".__call__", ".__call__: defaults", "its arguments"}


def test_another_process_agrees():
    script = """
import flax.linen as nn, gymnax, optax
from ecjax import fingerprint, networks

class Mine(nn.Module):
    width: int = 3

    @nn.compact
    def __call__(self, x):
        return networks.Encoder((self.width,))(x) if x.dtype in {"a", "b", "c"} else x

print(fingerprint.of([Mine(), Mine, *gymnax.make("Pendulum-v1"), optax.adam(1e-3), {"x", "y"}]))
"""
    runs = [subprocess.Popen([sys.executable, "-c", script], stdout=-1) for _ in range(2)]
    first, second = (run.communicate()[0] for run in runs)
    assert first == second
    assert b"__main__.Mine.__call__" in first


class Cell:
    def __init__(self, height):
        self.height, self.neighbours = height, []


class Shy:
    def __array__(self, *_, **__):
        raise RuntimeError("detach me first")


def test_cycles_sets_repeats_and_objects_that_resist():
    def world(*heights):
        cells = [Cell(height) for height in heights]
        for cell in cells:
            cell.neighbours += [cells, cells, cell.neighbours]
        return fingerprint.of([cells, {Cell(height) for height in range(20)}, Shy()])

    assert world(1, 2, 1) == world(1, 2, 1)
    assert fingerprint.changed(world(1, 2, 1), world(1, 2, 2)) == ["Cell().height"]
