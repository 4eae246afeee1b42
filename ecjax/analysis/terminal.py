"""Tables for a terminal. One that would be too wide goes on below."""

import textwrap
from collections.abc import Iterable

import pandas as pd

from ecjax.analysis import captions
from ecjax.analysis.study import Design, values_of
from ecjax.store import metrics

WIDTH = 100


def as_text(
    design: Design, counts: pd.DataFrame, groups: Iterable[pd.DataFrame], notes: Iterable[str]
) -> str:
    """The frames are indexed by variant. The columns of a group stay together."""
    named = [variant | {"criterion": captions.criterion(variant)} for variant in design.variants]
    axes = metrics.variant_table(named, design.task_axes + design.line_axes).loc[counts.index]
    axes = axes.map(lambda value: "" if value is None else str(value))
    title = []
    if axes["env"].nunique() == 1:
        title = [f"{axes.pop('env').iloc[0]}, {values_of(design, 'agent')}"]
    names = _lines(axes)
    blocks, is_bare = [_beside(names, _lines(counts))], True
    for lines in filter(None, map(_lines, groups)):
        if not is_bare and len(blocks[-1][0] + lines[0]) > WIDTH:
            blocks.append(names)
        blocks[-1], is_bare = _beside(blocks[-1], lines), False
    tables = "\n\n".join("\n".join(line.rstrip() for line in block) for block in blocks)
    return "\n".join([*title, tables, "", *(textwrap.fill(note, WIDTH) for note in notes)])


def _lines(table: pd.DataFrame) -> list[str]:
    columns = [[" ".join(str(cell).split()) for cell in (name, *table[name])] for name in table]
    widths = [max(map(len, column)) + 2 for column in columns]
    return ["".join(map(str.rjust, row, widths)) for row in zip(*columns, strict=True)]


def _beside(left: list[str], right: list[str]) -> list[str]:
    return [first + second for first, second in zip(left, right, strict=True)]
