"""How variants are named, and what must be said beside their scores."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from ecjax import plugins
from ecjax.analysis import measures
from ecjax.analysis.statistics import LEVEL
from ecjax.analysis.study import (
    LIBRARY,
    NOISY_TARGET,
    RUN,
    Design,
    Settings,
    Study,
    of_criteria,
    values_of,
)
from ecjax.config import differences
from ecjax.config.settings import ENV_PARAMS
from ecjax.store.folder import Manifest

SYMBOLS = {"alpha": "α", "sigma": "σ"}
MAX_NAMED = 10
UNREPEATABLE = "share only their first weights, since the task's randomness ignores its seed"
PARTLY_CONSCIOUS = (
    "† A partly conscious baseline: target smoothing, a sampled policy or uncut multi-step "
    "returns let it value some noise, so the gains over it may understate the effect."
)


def is_partly_conscious(variant: Settings) -> bool:
    return variant["criterion"] == "baseline" and NOISY_TARGET in variant


def criterion(variant: Settings) -> str:
    return variant["criterion"] + "†" * is_partly_conscious(variant)


def label(variant: Settings, axes: Sequence[str]) -> str:
    shown = variant | {"criterion": criterion(variant)}
    return ", ".join(
        shown[axis]
        if axis in ("env", "agent", "criterion", LIBRARY)
        else f"{SYMBOLS.get(axis) or axis.removeprefix('surrogate_')} = {shown[axis]}"
        for axis in axes
        if axis in shown
    )


def score(mean: Any, half_width: Any, count: int, seeds: int) -> str:
    if not count:
        return ""
    # Two digits of the interval, or four of a mean that has none.
    scale = half_width if half_width > abs(mean) * 1e-5 else abs(mean) / 100
    digits = min(max(1 - math.floor(math.log10(scale)), 0), 6) if scale else 0
    text = f"{mean:z.{digits}f}" + (f" ± {half_width:.{digits}f}" if count > 1 else "")
    return text + (f" (n={count})" if count < seeds else "")


def spans(numbers: Iterable[int]) -> str:
    """Such as "0 to 4, 7"."""
    ordered = pd.Series(sorted(set(numbers)))
    ends = ordered.groupby(ordered - ordered.index).agg(["min", "max"]).to_numpy()
    return ", ".join(f"{low} to {high}" if low < high else str(low) for low, high in ends)


def sample(runs: pd.DataFrame) -> str:
    """Which seeds and lengths the scores are from."""
    after = f"after {' or '.join(f'{length:,}' for length in sorted(set(runs['step'])))} steps"
    if runs["seed"].nunique() == 1:
        return f"Seed {spans(runs['seed'])} {after}; one seed gives no interval."
    counts = runs.groupby("variant")["seed"].nunique()
    some = f"{' or '.join(map(str, sorted(set(counts))))} of " * int(
        counts.min() < runs["seed"].nunique()
    )
    seeds = f"{some}seeds {spans(runs['seed'])}"
    return f"Means over {seeds} {after}, ± {LEVEL:.0%} Student-t intervals."


def tasks(design: Design) -> str:
    text = f"Episodes are truncated at {values_of(design, 'time_limit')} steps."
    if "atari" in design.families:
        text += " An Atari episode is a whole game, scored unclipped; a step is 4 frames."
    if values_of(design, "precision") not in ("", "float32"):
        text += f" On accelerators the networks multiply in {values_of(design, 'precision')}."
    if sources := values_of(design, "init_from"):
        text += f" First weights come from {sources}, whose steps are not counted."
    text += "".join(f" {sentence}" for sentence in _fixed_parameters(design))
    text += f" Tasks: {', '.join(dict.fromkeys(v[LIBRARY] for v in design.variants))}."
    return text + f" {PARTLY_CONSCIOUS}" * any(map(is_partly_conscious, design.variants))


def _fixed_parameters(design: Design) -> Iterable[str]:
    """Those that were given, and that no column shows."""
    hidden = [n for n in design.declared if n.startswith(ENV_PARAMS) and n not in design.axes]
    given = ((variant["env"], label(variant, hidden)) for variant in design.variants)
    return (f"{env} was given {values}." for env, values in dict.fromkeys(given) if values)


def stated_returns(study: Study) -> list[str]:
    is_tested = any(variant["test_episodes"] for variant in study.design.variants)
    noisy = ["noisy_return"] * bool(study.final["noisy_return"].notna().any())
    return ["train_return", *noisy, *["test_return"] * is_tested]


def paired_sample(design: Design, runs: pd.DataFrame) -> str:
    pairing = "are paired by seed" if design.is_repeatable else UNREPEATABLE
    return sample(runs).replace("intervals.", f"intervals; differences {pairing}.")


def caption(study: Study, names: Sequence[str]) -> str:
    """How these measures were taken."""
    design = study.design
    return " ".join(
        [paired_sample(design, study.final), *measures.meanings(study, names), tasks(design)]
    )


def absences(study: Study, why: str) -> list[str]:
    """The runs that are "missing" or "unfinished", one entry per variant."""
    design, runs = study.design, study.absent[study.absent["why"] == why]
    return [
        f"{label(design.variants[variant], design.axes)} (seed {spans(seeds)})"
        for variant, seeds in runs.groupby("variant")["seed"]
    ]


def warnings(study: Study, names: Sequence[str]) -> list[str]:
    """What must be said beside a table of these measures."""
    about_runs = [*_about_runs(study), *_about_measures(study, names)]
    return [*about_runs, *_about_cases(study), *_about_gains(study), *_about_folders(study)]


def _about_measures(study: Study, names: Sequence[str]) -> Iterable[str]:
    sound = study.final[study.final["failed_step"].isna()]
    for name in (name for name in names if name not in ("train_return", "test_return")):
        if lacking := sound[name].isna().sum():
            yield f"{lacking} run(s) have no {name}; (n=…) counts the seeds that a mean holds."


def _about_runs(study: Study) -> Iterable[str]:
    final = study.final
    failed = final.dropna(subset="failed_step")
    if len(failed):
        folder = [f" of {source.name}" * (len(study.sources) > 1) for source in study.sources]
        named = [
            f"{r.run}{folder[r.source]} at step {r.failed_step:,.0f}" for r in failed.itertuples()
        ]
        yield (
            f"{len(failed)} run(s) diverged and have no score: {_some(named, ', ')}. "
            "(n=…) counts the seeds that a mean holds."
        )
    if unscored := (final["train_return"].isna() & final["failed_step"].isna()).sum():
        yield f"{unscored} run(s) finished no training episode, so have no train score."
    if untrained := (final["updates"] == 0).sum():
        yield f"{untrained} run(s) made no update; raise steps or lower learning_starts."
    variants = (study.design.variants[variant] for variant in final[RUN[0]])
    if stilled := sum(
        v.get("decay_final") == 0 and v["decay_steps"] < v["steps"] for v in variants
    ):
        yield f"{stilled} run(s) stopped learning early, at decay_steps, where their rates reach 0."
    if invalid := final["invalid_steps"].sum():
        yield (
            f"The simulator broke down in {invalid:,} training step(s), which ended their "
            "episodes and were kept out of learning."
        )
    lengths = final[RUN[0]].map(lambda variant: study.design.variants[variant]["steps"])
    if (final["step"] < lengths).any():
        yield (
            "The sweep is not finished: a task's scores are from the latest step, and the latest "
            "test, that all of its started runs have reached."
        )
    for why, text in [("unfinished", "not finished, and left out"), ("missing", "missing")]:
        if count := (study.absent["why"] == why).sum():
            yield f"{count} run(s) are {text}: {_some(absences(study, why), '; ')}."


def _about_cases(study: Study) -> Iterable[str]:
    """What the user gave to some tasks or agents, where no column shows it."""
    variants, hidden = study.design.variants, {*study.design.axes, *differences.WITHOUT_EFFECT}
    cases = (case for s in study.sources for case in (s.manifest.given or {}).get("case", []))
    given = {name for case in cases for name in case} & differences.varying(
        variants, study.design.declared
    ) - hidden
    values = (
        f"{n} = {v[n]} for {v['env']}, {v['agent']}"
        for n in sorted(given)
        for v in variants
        if n in v
    )
    if named := list(dict.fromkeys(values)):
        yield f"Set by case: {_some(named, '; ')}."


def unlike_baselines(design: Design, scored: Iterable[int]) -> Iterable[str]:
    variants = design.variants
    ignored = {*of_criteria(design.declared), *differences.WITHOUT_EFFECT}
    pairs = [(variants[v], variants[design.baselines[v]]) for v in scored if v in design.baselines]
    if unlike := sorted(
        {name for pair in pairs for name in differences.varying(pair, design.declared)} - ignored
    ):
        yield (
            f"Where no baseline has the same {' and '.join(unlike)}, a gain is over the baseline "
            "that the sweep gave another value."
        )


def _about_gains(study: Study) -> Iterable[str]:
    design, variants, scored = study.design, study.design.variants, study.final["variant"].unique()
    yield from unlike_baselines(design, scored)
    conscious = [v for v in scored if variants[v]["criterion"] != "baseline"]
    runs = study.final.groupby("variant")[["seed", "step"]]
    seeds = {variant: set(own.itertuples(index=False)) for variant, own in runs}
    alone = [v for v in conscious if not seeds[v] & seeds.get(design.baselines.get(v), set())]
    if alone and len(conscious) < len(scored):
        named = _some([label(variants[v], design.axes) for v in alone], "; ")
        yield (
            f"No baseline shares the settings, seeds and length of these, "
            f"so they have no gain: {named}."
        )


def origins(manifests: Sequence[Manifest]) -> Iterable[str]:
    """Where the code that made the numbers was not one and the same, or is not known."""
    for change in (change for manifest in manifests for change in manifest.changes):
        yield f"{change['name']} was changed after {change['step']:,} steps: {change['how']}."
    launches = [launch for manifest in manifests for launch in manifest.launches]
    used = dict.fromkeys((each["versions"]["ecjax"], each.get("source")) for each in launches)
    if len(used) > 1:
        named = (version + f" (source {source})" * bool(source) for version, source in used)
        yield f"The runs were trained by more than one ecjax: {', '.join(named)}."
    old = (v for manifest in manifests if manifest.first_format == 1 for v in manifest.variants)
    if unknown := sorted({name for v in old for name in v.values() if _is_users(name)}):
        yield f"The code of {_some(unknown, ', ')} was not recorded when training began."


def _is_users(value: Any) -> bool:
    # Such as gymnasium/my_module:MyTask-v0.
    return plugins.is_reference(value) or (isinstance(value, str) and ":" in value)


def _about_folders(study: Study) -> Iterable[str]:
    manifests = [source.manifest for source in study.sources]
    if any(launch["simulators_restarted"] for m in manifests for launch in m.launches):
        yield (
            "The sweep was resumed, and its simulators could not be saved: open episodes were "
            "truncated and not scored, and new environment seeds were used."
        )
    if study.duplicates:
        yield f"{study.duplicates} duplicate run(s) count once."
    if study.conflicts:
        yield f"{study.conflicts} of them differ in their scores; the first folder's copy counts."
    yield from origins(manifests)


def _some(names: list[str], separator: str) -> str:
    return separator.join(names[:MAX_NAMED]) + " and others" * (len(names) > MAX_NAMED)
