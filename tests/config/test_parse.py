from pathlib import Path

import numpy as np
import pytest

from ecjax import InputError
from ecjax.config import parse
from ecjax.planning import reference
from tests.helpers import ROOT

CLEAN = 'env = "gymnax/CartPole-v1"  # α\nalpha = [0.1, 0.3]\nsteps = 1000000\n'


def read(content, **overrides):
    Path("sweep.toml").write_bytes(content)
    return parse.combine(Path("sweep.toml"), overrides)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("1000000", "1e6"),
        CLEAN.replace("1000000", "1_000_000"),
        CLEAN.replace("1000000", '"1e6"').rstrip(),
    ],
)
def test_files_as_people_save_them_read_the_same(text):
    assert read(text.encode()) == read(CLEAN.encode())
    assert type(read(text.encode()).axes["steps"][0]) is int


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        (b"steps = 1,000", "line 1, column 10"),
        (b"steps = 1.5", "whole number"),
        (b"seeds = true", "whole number"),
        (b"seeds = [1, 2]", "cannot be swept"),
        (b"alpha = []", "empty list"),
        (b"hidden = 64", r"such as \[64, 64\]"),
        (b"base_policy = [0.5, 0.6]", "sum to 1"),
        (b"[train]\nalpha = 0.1", "under no heading"),
        (b'env = "a"\n[[case]]\nwhen = {env = "b"}\nalpha = 0.1', "list that value"),
    ],
)
def test_bad_files_name_the_cause(content, message):
    with pytest.raises(InputError, match=f"sweep.toml.*{message}"):
        read(content)


def test_overrides_beat_the_file_and_its_cases():
    case = b"[[case]]\nwhen = {alpha = 0.1}\ngamma = 0.5\ntau = 0.1\n"
    config = read(CLEAN.encode() + case, gamma=np.array([0.8, 0.9]), steps="2e3")
    assert (config.axes["gamma"], config.axes["steps"]) == ((0.8, 0.9), (2000,))
    assert config.cases[0].values == {"tau": 0.1}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("hidden=[64,64]", ((64, 64),)),
        ("hidden=[[8],[16]]", ((8,), (16,))),
        ("loss=huber", ("huber",)),
        ("loss=[huber, squared]", ("huber", "squared")),
        ("gamma=[.9,.99]", (0.9, 0.99)),
        ("layer_norm=True", (True,)),
        ("sigma=[[0.1,0.2]]", ((0.1, 0.2),)),
        ("replay_size = 1_000", (1000,)),
    ],
)
def test_assignments(text, values):
    name, value = parse.assignment(text)
    assert parse.from_table({name: value}).axes[name] == values


def test_the_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == reference.markdown()
