import html.parser
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ecjax import cli
from ecjax.analysis import formats, paper, statistics, study, summary, tables
from ecjax.config import parse
from ecjax.planning.plan import make_plan
from tests.analysis.made_up import sweep
from tests.helpers import ROOT


def read(path):
    return Path(path).read_text(encoding="utf-8")


def parsed(page):
    """The tags of a page with their attributes, and its text."""
    tags, texts = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(page)
    return tags, " ".join(texts)


def layout(*folders):
    return tables.paper_layout(study.load(folders))


def test_the_report_is_self_contained_and_keeps_names_as_text():
    name = "<script>a_b&c|$x^$%{"
    Path(name).write_text("S.\nCG")
    sweep("=<b>", env=f"grid/{name}", alpha=[0.1, 0.3], failed=[0])
    assert cli.run(["report", "=<b>"]) == 0
    tags, text = parsed(read("=<b>/report.html"))
    assert not {"script", "b"} & {tag for tag, _ in tags}
    sources = [a[key] for _, a in tags for key in ("src", "href") if key in a]
    assert len(sources) == 3
    assert all(source.startswith("data:") for source in sources)
    for wanted in (name, "diverged at step 150; run 0 of =<b>", "replay_size", "jaxlib"):
        assert wanted in text

    files = Path("=<b>/report")
    for figure in ("curves", "noise"):
        assert (files / f"{figure}.png").read_bytes().startswith(b"\x89PNG")
        assert (files / f"{figure}.pdf").read_bytes().startswith(b"%PDF")
    latex = read(files / "table.tex")
    assert latex.isascii()
    assert r"script\textgreater{}a\_b\&c\textbar{}\$x\textasciicircum{}\$\%\{" in latex
    assert r"\<script\>a\_b\&c\|\$x^\$%{" in read(files / "table.md")
    assert set(pd.read_csv(files / "table.csv")["env"]) == {f"grid/{name}"}


def test_a_spreadsheet_runs_no_cell():
    table = pd.DataFrame({"name": ["=1+1", "@x", 0.5], "score": [-1.0, 2.0, 3.0]})
    assert formats.csv(table).split() == [b"name,score", b"'=1+1,-1", b"'@x,2", b"0.5,3"]
    assert formats.csv(table[:1].infer_objects()).split()[1] == b"'=1+1,-1"


def test_one_seed_gets_no_interval():
    folder = sweep("out", seeds=1, env=["grid/t-cliff", "grid/cliff"])
    cells = layout(folder).rows + tables.across_tasks(study.load([folder])).rows
    assert not re.search(r"[±\[]", "".join(map("".join, cells)))


def test_per_task_statistics_by_hand():
    scores = {"baseline": [1, 2, 3, 4, 100], "expected": [2, 2, 0, 9, 200]}
    folder = sweep("out", lambda s, seed, _: scores[s["criterion"]][seed], criterion=list(scores))
    table = tables.figures_by_variant(study.load([folder]))
    np.testing.assert_allclose(table["train_iqm"], [3, 13 / 3])
    np.testing.assert_array_equal(table["train_improvement"], [np.nan, 3.5 / 5])


def test_paired_intervals_cover_the_gain_at_five_seeds():
    rng = np.random.default_rng(0)
    luck, noise = 50 * rng.normal(size=(1000, 5)), rng.normal(size=(1000, 5, 2))

    def score(settings, seed, _):
        task, is_better = settings["warmup_steps"], settings["criterion"] == "expected"
        return luck[task, seed] + noise[task, seed, int(is_better)] + 3 * is_better

    axes = {"warmup_steps": list(range(1000)), "criterion": ["baseline", "expected"], "steps": 100}
    table = summary.summarize(study.load([sweep("out", score, **axes)])).dropna(subset="train_gain")
    assert np.mean(abs(table["train_gain"] - 3) < table["train_gain_ci"]) == pytest.approx(
        0.95, abs=0.02
    )
    assert table["train_gain_ci"].median() < 2


def test_aggregates_follow_rliables_definitions():
    # rliable takes a matrix of runs by tasks, and compares runs by the Mann-Whitney statistic.
    ours, theirs = np.random.default_rng(0).integers(6, size=(2, 8, 3)).astype(float)
    assert statistics.interquartile_mean(*ours.T) == pytest.approx(np.sort(ours, None)[6:18].mean())
    assert statistics.mean_of_tasks(*ours.T) == pytest.approx(ours.mean(axis=0).mean())
    assert statistics.median_of_tasks(*ours.T) == pytest.approx(np.median(ours.mean(axis=0)))
    each_pair = stats.mannwhitneyu(ours[..., None], theirs[..., None], axis=-1, method="exact")
    np.testing.assert_array_equal(statistics.wins(ours - theirs), each_pair.statistic)


def test_the_bootstrap_resamples_within_tasks():
    # Tasks far apart widen nothing. Of the four resamples of [0, 2], one is at each end.
    tasks = [np.array([0.0, 2.0]), np.full(5, 1000.0)]
    assert statistics.stratified_bootstrap(tasks, statistics.mean_of_tasks) == (500.5, 500, 501)


def test_atari_aggregates_are_human_normalised():
    def score(settings, seed, _):
        random, human = paper.RANDOM_AND_HUMAN[settings["env"]]
        return random + (human - random) * (0.25 + (settings["criterion"] == "expected"))

    folder = sweep("out", score, env=["envpool/Breakout-v5", "envpool/FishingDerby-v5"])
    rows = tables.across_tasks(study.load([folder])).rows
    assert rows[0][2:] == ["2", "10", *["0.25 [0.25, 0.25]"] * 3, ""]
    assert rows[1][4:] == [*["1.25 [1.25, 1.25]"] * 3, "1.00 [1.00, 1.00]"]


def test_the_papers_figures_stand_beside_envpool_tasks_only_and_never_without_the_deviations():
    table = layout(sweep("out", env=["envpool/Hopper-v4", "brax/hopper"], sigma=0.1))
    assert [row[0] for row in table.rows] == [
        "envpool/Hopper-v4, σ = 0.1",
        "the paper's Hopper",
        "brax/hopper, σ = 0.1",
    ]
    assert table.rows[1][3:6] == ["1864 ± 139", "1866 ± 132", "2566 ± 155"]
    assert table.rows[1][-1] == "3037 ± 78"
    for text in (formats.latex(table), formats.markdown(table)):
        for deviation in (
            "v4, not v2",
            "time limits",
            "400 steps, not 2,000,000",
            "seeds: 5",
            "0.1, not 0.2",
        ):
            assert deviation in text


@pytest.mark.parametrize(("name", "runs"), [("table1", 75), ("table2", 180)])
def test_the_table_files_have_the_papers_settings(name, runs):
    plan = make_plan(parse.combine(ROOT / f"experiments/{name}.toml", {}))
    assert len(plan.runs) == runs
    for variant in plan.variants:
        settings = {k: np.array(v).tolist() for k, v in variant.settings.items()}
        found = paper.deviations(
            paper.task_of(settings), plan.declared, settings, settings["steps"], plan.seeds.seeds
        )
        assert [text for text in found if " = " in text or "length" in text] == []
