"""The table and the picture of `ecjax eval`."""

import pandas as pd

from ecjax.analysis import captions, figures, study, terminal
from ecjax.analysis.statistics import mean_and_interval
from ecjax.analysis.study import Design
from ecjax.store import metrics
from ecjax.store.folder import Manifest

NAMES = ("eval/returns.csv", "eval/noise.png", "eval/noise.pdf")


def files(manifest: Manifest, returns: pd.DataFrame) -> dict[str, bytes]:
    design, points, notes = _pooled(manifest, returns)
    failed = points["step"].where(points["test_return"].isna())
    points = points.assign(**{figures.X: points["test_noise"]}, failed_step=failed)
    figure = figures.draw(
        design, points, design.task_axes, figures.TEST_NOISE, ["test_return"], " ".join(notes)
    )
    contents = metrics.as_csv(returns), figures.save(figure, "png"), figures.save(figure, "pdf")
    return dict(zip(NAMES, contents, strict=True))


def render(manifest: Manifest, returns: pd.DataFrame) -> str:
    design, points, notes = _pooled(manifest, returns)
    runs = points.groupby(["variant", "test_noise"])["test_return"]
    found = mean_and_interval(runs).assign(seeds=runs.size())
    columns = (found[name] for name in ("mean", "half_width", "count", "seeds"))
    cells = pd.Series([captions.score(*row) for row in zip(*columns, strict=True)], found.index)
    table = cells.unstack(fill_value="").rename(columns=lambda level: f"test at {level:g}")
    order = design.keys(design.task_axes)[table.index].argsort(kind="stable")
    return terminal.as_text(design, table.iloc[order, :1], [table.iloc[order, 1:]], notes)


def _pooled(manifest: Manifest, returns: pd.DataFrame) -> tuple[Design, pd.DataFrame, list[str]]:
    design, (place,) = study.design_of([manifest])
    points = returns.assign(variant=place[manifest.seeds.variant_of(returns["run"])])
    # Checkpoints of an unfinished sweep differ in age, and only equal lengths may be pooled.
    kept = points[points["step"] == points.groupby("variant")["step"].transform("max")]
    kept = kept.drop_duplicates(["variant", "seed", "test_noise"])
    episodes = " or ".join(map(str, sorted(set(kept["episodes"]))))
    notes = [f"{captions.sample(kept)} Each is of {episodes} episodes. {captions.tasks(design)}"]
    notes += [*captions.origins([manifest]), *returns.attrs.get("notes", ())]
    if not manifest.finished:
        notes.append(
            "The sweep is not finished: each mean holds only the runs of its variant that were "
            f"saved at the latest step, {kept['run'].nunique()} runs in all."
        )
    if failed := kept[kept["test_return"].isna()]["run"].nunique():
        notes.append(f"{failed} run(s) diverged and have no score.")
    return design, kept, notes
