"""Tables as Markdown, LaTeX and CSV. Whatever a user typed stays text."""

import re

import pandas as pd

from ecjax.analysis.tables import Table
from ecjax.store import metrics

# Only commands that need no package.
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "±": r"$\pm$",
        "−": "$-$",
        "π": r"$\pi$",
        "α": r"$\alpha$",
        "σ": r"$\sigma$",
        "†": r"\dag{}",
        "…": r"\ldots{}",
        "\n": " ",
    }
)


def markdown(table: Table) -> str:
    above = [name for name, span in table.groups for _ in range(span)]
    headings = [
        f"{group}: {name}" if group else name
        for group, name in zip(above, table.headings, strict=True)
    ]
    rows = [f"| {' | '.join(map(_markdown, row))} |" for row in (headings, *table.rows)]
    rule = "|---|" + "--:|" * (len(headings) - 1)
    return "\n\n".join(["\n".join([rows[0], rule, *rows[1:]]), *map(_markdown, table.notes)]) + "\n"


def latex(table: Table) -> str:
    def line(cells: list[str]) -> str:
        # A hyphen before a number is a minus sign.
        shown = (re.sub(r"^-(?=\d)", "$-$", cell.translate(_LATEX)) for cell in cells)
        return " & ".join(shown) + r" \\"

    groups = ((name.translate(_LATEX), span) for name, span in table.groups)
    above = (rf"\multicolumn{{{span}}}{{c}}{{{name}}}" for name, span in groups)
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table*}",
        r"\resizebox{\linewidth}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(table.headings) - 1)}}}",
        r"\toprule",
        " & ".join(above) + r" \\",
        line(table.headings),
        r"\midrule",
        *map(line, table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\caption{{{table.title}.}}",
        *(rf"{{\footnotesize {note.translate(_LATEX)}\par}}" for note in table.notes),
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def csv(table: pd.DataFrame) -> bytes:
    def as_text(cell: object) -> object:
        # A spreadsheet would run these as formulas.
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    texts = {name: [*map(as_text, table[name])] for name in table if table[name].dtype.kind == "O"}
    shown = table.assign(**{n: pd.Series(c, table.index, object) for n, c in texts.items()})
    return metrics.as_csv(shown)


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|$&~#!]", r"\\\g<0>", text.replace("\n", " "))
