"""report.html, and its figures and tables as files of their own."""

import base64
import json
from collections.abc import Iterator, Sequence

import jinja2

import ecjax
from ecjax.analysis import captions, figures, formats, measures, tables
from ecjax.analysis.study import ONLY_MEASURING, ORIGINS, Study, load
from ecjax.analysis.tables import Table
from ecjax.store.folder import CURVES, REPORT, Folder
from ecjax.store.outputs import Outputs

MAX_VALUES = 12
OPTIONAL_FIGURES = [f"report/{n}.{kind}" for n in ("noise", "measures") for kind in ("png", "pdf")]


def write(study: Study, out: Folder, chosen: Sequence[str] = ()) -> None:
    """Write the page and its files, or nothing if one of the user's files is in the way."""
    _write(out.outputs("report"), _files(study, with_files=True, chosen=chosen))


def refresh(folder: Folder) -> None:
    """Write a sweep's page. Tables and figures from before an extension must not outlive it."""
    outputs, table = folder.outputs("report"), "report/table.csv"
    with_files = (folder.path / table).exists() and outputs.may_write(table)
    files = _files(load([folder]), with_files)
    _write(outputs, {name: content for name, content in files.items() if outputs.may_write(name)})


def _write(outputs: Outputs, files: dict[str, bytes]) -> None:
    outputs.write(files)
    for stale in set(OPTIONAL_FIGURES) - set(files) if "report/table.csv" in files else ():
        outputs.remove(stale)


def _files(study: Study, with_files: bool, chosen: Sequence[str] = ()) -> dict[str, bytes]:
    numbers, scores = tables.figures_by_variant(study, chosen), tables.paper_layout(study)
    others = list(dict.fromkeys([*chosen, *measures.totals(study)]))
    measured = tables.of_measures(study, others) if others else None
    drawn = {
        "curves": figures.curves(study),
        "noise": figures.against_noise(study, chosen or others),
        "measures": figures.curves(study, chosen or others) if others else None,
    }
    pictures = {name: figures.save(figure, "png") for name, figure in drawn.items() if figure}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ecjax.analysis", "."), autoescape=True
    )
    envs = list(dict.fromkeys(variant["env"] for variant in study.design.variants))
    page = templates.get_template("report.html.j2").render(
        title=envs[0] if len(envs) == 1 else f"{len(envs)} environments",
        runs=len(study.final),
        version=ecjax.__version__,
        warnings=captions.warnings(
            study, list(dict.fromkeys(captions.stated_returns(study) + others))
        ),
        scores=scores,
        measured=measured,
        comparison=tables.comparison(study, numbers),
        aggregates=tables.across_tasks(study),
        pictures={name: base64.b64encode(png).decode() for name, png in pictures.items()},
        troubles=Table(["Run", "What happened"], list(_troubles(study)), []),
        settings=Table(["Setting", "Values"], list(_settings(study)), []),
        machines=Table(["Folder", "Hardware", "Versions"], list(_machines(study)), []),
    )
    always = {REPORT: page.encode(), CURVES: pictures["curves"]}
    if not with_files:
        return always
    files = {f"{name}.png": png for name, png in pictures.items()}
    files |= {
        f"{name}.pdf": figures.save(figure, "pdf") for name, figure in drawn.items() if figure
    }
    both = [scores, measured] if measured else [scores]
    files["table.md"] = "\n".join(map(formats.markdown, both)).encode()
    files["table.tex"] = "\n".join(map(formats.latex, both)).encode()
    files["table.csv"] = formats.csv(numbers)
    return always | {f"report/{name}": content for name, content in files.items()}


def _troubles(study: Study) -> Iterator[list[str]]:
    design = study.design
    for run in study.final.dropna(subset="failed_step").itertuples():
        name = f"{captions.label(design.variants[run.variant], design.axes)} (seed {run.seed})"
        where = f"run {run.run} of {study.sources[run.source].name}"
        yield [name, f"diverged at step {run.failed_step:,.0f}; {where}"]
    for why in ("unfinished", "missing"):
        yield from ([name, why] for name in captions.absences(study, why))


def _settings(study: Study) -> Iterator[list[str]]:
    recorded = [variant for source in study.sources for variant in source.manifest.variants]
    for name in dict.fromkeys((*study.design.declared, *ORIGINS)):
        variants = recorded if name in ONLY_MEASURING else study.design.variants
        given = (variant[name] for variant in variants if name in variant)
        values = list(dict.fromkeys(v if isinstance(v, str) else json.dumps(v) for v in given))
        if values:
            more = f" and {len(values) - MAX_VALUES} more" * (len(values) > MAX_VALUES)
            yield [name, "; ".join(values[:MAX_VALUES]) + more]


def _machines(study: Study) -> Iterator[list[str]]:
    for source in study.sources:
        described = (
            tuple(
                ", ".join(f"{k} {v}" for k, v in launch[key].items())
                for key in ("hardware", "versions")
            )
            for launch in source.manifest.launches
        )
        yield from ([source.name, *texts] for texts in dict.fromkeys(described))
