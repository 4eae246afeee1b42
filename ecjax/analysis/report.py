"""report.html, and its figures and tables as files of their own."""

import base64
import json
from collections.abc import Iterator

import jinja2

import ecjax
from ecjax.analysis import figures, formats, tables, wording
from ecjax.analysis.study import LIBRARY, Study
from ecjax.analysis.tables import Table
from ecjax.config.settings import SETTINGS
from ecjax.store.folder import Folder, reporting_failure, write_files

MAX_VALUES = 12


def write(study: Study, out: Folder, with_files: bool) -> None:
    numbers = tables.figures_by_variant(study)
    scores = tables.paper_layout(study, numbers)
    drawn = {"curves": figures.curves(study), "noise": figures.against_noise(study)}
    pictures = {name: figures.save(figure, "png") for name, figure in drawn.items() if figure}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ecjax.analysis", "."), autoescape=True
    )
    envs = list(dict.fromkeys(variant["env"] for variant in study.design.variants))
    page = templates.get_template("report.html.j2").render(
        title=envs[0] if len(envs) == 1 else f"{len(envs)} environments",
        runs=len(study.final),
        version=ecjax.__version__,
        warnings=wording.warnings(study),
        scores=scores,
        comparison=tables.comparison(study, numbers),
        aggregates=tables.across_tasks(study),
        pictures={name: base64.b64encode(png).decode() for name, png in pictures.items()},
        troubles=Table(["Run", "What happened"], list(_troubles(study)), []),
        settings=Table(["Setting", "Values"], list(_settings(study)), []),
        machines=Table(["Folder", "Hardware", "Versions"], list(_machines(study)), []),
    )
    write_files(out.path, {out.report.name: page.encode(), out.curves.name: pictures["curves"]})
    if not with_files:
        return
    files = {f"{name}.png": png for name, png in pictures.items()}
    files |= {
        f"{name}.pdf": figures.save(figure, "pdf") for name, figure in drawn.items() if figure
    }
    files["table.md"] = formats.markdown(scores).encode()
    files["table.tex"] = formats.latex(scores).encode()
    files["table.csv"] = formats.csv(numbers)
    write_files(out.report_files, files)
    with reporting_failure(out.report_files):
        for stale in {"noise.png", "noise.pdf"} - set(files):
            (out.report_files / stale).unlink(missing_ok=True)


def _troubles(study: Study) -> Iterator[list[str]]:
    design = study.design
    for run in study.final.dropna(subset="failed_step").itertuples():
        name = f"{wording.label(design.variants[run.variant], design.axes)} (seed {run.seed})"
        where = f"run {run.run} of {study.sources[run.source].name}"
        yield [name, f"diverged at step {run.failed_step:,.0f}; {where}"]
    for why in ("unfinished", "missing"):
        yield from ([name, why] for name in wording.absences(study, why))


def _settings(study: Study) -> Iterator[list[str]]:
    for name in (*SETTINGS, LIBRARY):
        given = (variant[name] for variant in study.design.variants if name in variant)
        values = list(dict.fromkeys(v if isinstance(v, str) else json.dumps(v) for v in given))
        if values:
            more = f" and {len(values) - MAX_VALUES} more" * (len(values) > MAX_VALUES)
            yield [name, "; ".join(values[:MAX_VALUES]) + more]


def _machines(study: Study) -> Iterator[list[str]]:
    for source in study.sources:
        described = (
            tuple(
                ", ".join(f"{k} {v}" for k, v in sitting[part].items())
                for part in ("hardware", "versions")
            )
            for sitting in source.manifest.sittings
        )
        yield from ([source.name, *texts] for texts in dict.fromkeys(described))
