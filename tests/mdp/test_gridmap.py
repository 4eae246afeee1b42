from pathlib import Path

import jax
import numpy as np
import pytest

from ecjax import InputError, cli, mdp
from ecjax.mdp import GridMap

CLEAN = "step_reward = -0.1\n.#.\nSCG\nalpha:\n0.1 0 0.2\n0.3 0 0\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", " \t\n"),
        "\n\n" + CLEAN.replace("\n", "\n \n"),
        CLEAN.replace("\n", "\n    ").rstrip(),
    ],
)
def test_maps_as_people_save_them_read_the_same(text):
    Path("map.txt").write_bytes(text.encode())
    assert (
        GridMap.load("map.txt") == GridMap.parse(CLEAN) == GridMap.parse(GridMap.parse(CLEAN).text)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("...\n\nSG\n", "line 3, column 3: the row has 2 cells"),
        ("...\nS..G\n", "line 2, column 4: the row has 4 cells"),
        ("...\nSxG\n", "line 2, column 2: unknown symbol 'x'"),
        ("...\n..G\n", "lines 1 to 2, columns 1 to 3: there is no start"),
        ("S.S\n", "line 1, column 3: a second start"),
        ("", "no grid"),
        ("step_rewards = 1\nSG", "did you mean step_reward"),
        ("step_reward = 0,5\nSG", "line 1, column 15"),
        ("SG\nalpha:\n0.1 1.5", "line 3, column 5: alpha is '1.5'"),
        ("SG\nalpha:\n0.1", "the row has 1 values"),
        ("SG\nalpha:", "alpha has 0 rows"),
        ("S" + "." * 500 + "\n" + ("." * 501 + "\n") * 499, "over 250,000"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_maps_are_refused_with_the_place(text, message):
    with pytest.raises(InputError, match=message):
        GridMap.parse(text)


def test_the_classic_cliff(float64):
    grid = GridMap.load("cliff")
    q = mdp.expected_q(grid.mdp(0.9), 0.0)[grid.start]
    best = -(1 - 0.9**13) / 0.1
    # Up, into the cliff and back to the start, and two blocked moves.
    np.testing.assert_allclose(q, [best, -100 + 0.9 * best, -1 + 0.9 * best, -1 + 0.9 * best])


def test_a_large_map_is_solved_without_a_dense_model(float64):
    grid = GridMap.parse("\n".join(["S" + "." * 99, *["." * 100] * 98, "." * 99 + "G"]))
    model = grid.mdp()
    solver = (
        jax.jit(lambda m: mdp.evaluate(m, mdp.greedy(mdp.expected_q(m, 0.0))))
        .lower(model)
        .compile()
    )
    memory = solver.memory_analysis()
    assert memory.temp_size_in_bytes + memory.argument_size_in_bytes < 10_000_000
    assert solver(model)[grid.start] == pytest.approx(0.99**197, abs=1e-9)


def test_the_solve_command(capsys):
    assert cli.run(["solve", "t-cliff", "--alpha", "0.1", "0.3", "map", "--out", "a/b.png"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:5]]
    assert rows[0][:4] == ["0.1", "0.486358", "0.851553", "0.404821"]
    assert rows[1][:4] == ["0.3", "-0.117701", "0.000000", "-0.338547"]
    assert rows[2][:3] == ["map", "0.321374", "0.834607"]
    assert Path("a/b.png").read_bytes().startswith(b"\x89PNG")


def test_solve_prints_the_bias_bound(capsys):
    # From the start, the base policy wins one time in four, and otherwise loses a step.
    Path("map.txt").write_text("SG")
    assert cli.run(["solve", "map.txt", "--alpha", "0.2", "--gamma", "0.5"]) == 0
    assert float(capsys.readouterr().out.splitlines()[2].split()[-1]) == pytest.approx(
        0.2 * 0.375 / 0.5
    )
