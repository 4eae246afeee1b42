"""Sweep folders with real plans and chosen scores, so that reports can be checked exactly."""

import dataclasses

import numpy as np

from ecjax.config import parse
from ecjax.planning import hardware, layout, provenance
from ecjax.planning.plan import make_plan
from ecjax.planning.repeating import given_settings
from ecjax.runtime import launch
from ecjax.store import metrics
from ecjax.store.folder import Folder
from ecjax.store.rows import row_type

BONUS = {"baseline": 0, "expected": 10, "surrogate": -1}


def by_criterion(settings, seed, step):
    return step + seed * (1 + BONUS[settings["criterion"]])


def sweep(
    out,
    score=by_criterion,
    reached=lambda run: None,
    failed=(),
    recorded=None,
    launch_record=None,
    measured=None,
    **settings,
):
    """`reached(run)` is the last step that a run has logged, if it is not finished.

    `measured` maps further columns to functions like `score`.
    """
    measured = measured or {}
    common = {"env": "grid/t-cliff", "steps": 400, "log_every": 100, "test_every": 200}
    config, record = parse.from_table(common | settings), recorded or {}
    plan = make_plan(config)
    part = layout.Part(list(plan.runs), 1, False, bool(plan.layout_options.overlap))
    rows = []
    for run in plan.runs:
        given = plan.variant(run).settings
        last = given["steps"] if reached(run) is None else reached(run)
        steps = np.arange(given["log_every"], last + 1, given["log_every"])
        own = np.full(len(steps), np.nan, row_type(*sorted(measured)))
        own["run"], own["step"], own["updates"], own["invalid_steps"] = run, steps, steps, 0
        own["train_return"] = score(given, plan.seed(run), steps)
        own["test_return"] = np.where(steps % given["test_every"], np.nan, 2 * own["train_return"])
        for name, function in measured.items():
            own[name] = function(given, plan.seed(run), steps)
        if run in failed:
            own["failed_step"][1:], own["train_return"][1:], own["test_return"][1:] = (
                150,
                np.nan,
                np.nan,
            )
        rows.append(own)
    manifest = dataclasses.replace(
        provenance.describe(
            plan, [dataclasses.asdict(part)], given=given_settings(config), **record
        ),
        launches=[launch.launch_record(plan, hardware.detect(), 0) | (launch_record or {})],
        finished=all(reached(run) is None for run in plan.runs),
    )
    folder = Folder(out)
    folder.write_settings(manifest)
    metrics.write(folder, manifest, rows)
    return folder
