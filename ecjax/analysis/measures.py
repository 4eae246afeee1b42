"""The measured columns that tables and curves can show, and what each one means."""

from collections.abc import Iterable, Sequence

from ecjax.analysis.study import Study, values_of
from ecjax.errors import InputError, suggest

RETURNS = ("train_return", "noisy_return", "test_return")
"""The only measures of which more is known to be better."""
GAPS = ("gap_mixture", "gap_greedy")
_HEADINGS = {name: name.removesuffix("_return") for name in RETURNS}
_HEADINGS |= {name: name.replace("_", ", ") for name in GAPS}
_LABELS = {
    "train_return": "train return",
    "noisy_return": "final return at training noise",
    "test_return": "test return",
    "gap_mixture": "gap to v*, mixture",
    "gap_greedy": "gap to v*, greedy",
}
_MEANINGS = {
    "terminations": "the training episodes that the task itself ended",
    "episodes": "the training episodes that ended",
    "updates": "the gradient steps taken",
    "invalid_steps": "the training steps at which the simulator broke down",
    "seconds": "the wall time since the sweep began",
    "gap_mixture": "the exact mean over states of v* − v^π, with the noise",
    "gap_greedy": "the exact mean over states of v* − v^π, without the noise",
}


def chosen(study: Study, names: str | Iterable[str] | None) -> list[str]:
    """The measures that the user named."""
    given = list(dict.fromkeys([names] if isinstance(names, str) else names or ()))
    known = having_values(study, study.measures)
    for name in (name for name in given if name not in known):
        fix = suggest(str(name), known, "to count something else, train with --track KEY")
        raise InputError(f"no run has the measure {name!r}; they have {', '.join(known)}; {fix}")
    return given


def having_values(study: Study, names: Iterable[str]) -> list[str]:
    return [name for name in names if name in study.measures and study.rows[name].notna().any()]


def totals(study: Study) -> list[str]:
    return having_values(study, (f"total_{key}" for key in study.tracked))


def heading(name: str) -> str:
    return _HEADINGS.get(name, name)


def label(name: str) -> str:
    """For an axis."""
    return _LABELS.get(name, name)


def difference_column(name: str) -> str:
    """Only a higher return is a gain."""
    return f"{name.removesuffix('_return')}_gain" if name in RETURNS else f"{name}_diff"


def meanings(study: Study, names: Sequence[str]) -> list[str]:
    """A sentence for each measure."""
    return [_meaning(study, name) for name in names]


def _meaning(study: Study, name: str) -> str:
    phase, _, key = name.partition("_")
    if phase == "total" and key in study.tracked:
        return f"{name}: the sum of {key} over all training steps."
    if phase not in ("train", "noisy", "test") or key not in ("return", "length", *study.tracked):
        return f"{name}: {_MEANINGS.get(name, 'the mean over the updates since the row before')}."
    episodes = _episodes(study, phase)
    if key == "return":
        return f"{phase.title()}: {episodes}."
    what = "steps" if key == "length" else f"the sum of {key}"
    return f"{name}: {what} per episode, over {episodes}."


def _episodes(study: Study, phase: str) -> str:
    design = study.design
    if phase == "train":
        window = values_of(design, "train_episodes")
        return f"the last {window} whole episodes at most, with the noise"
    if phase == "noisy":
        counts = sorted(set(study.rows["noisy_episodes"].dropna()) - {0})
        last = sorted(set(study.final["noisy_episodes"].dropna()) - {0}) or counts
        count = " or ".join(f"{each:,.0f}" for each in last)
        return f"{count} episodes of the final policy, frozen, at its training noise"
    levels = {"α": values_of(design, "test_alpha"), "σ": values_of(design, "test_sigma")}
    noise = " or ".join(f"{symbol} = {level}" for symbol, level in levels.items() if level)
    return f"{values_of(design, 'test_episodes')} episodes at {noise}"
