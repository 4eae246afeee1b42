import doctest
import importlib
import re
from pathlib import Path

import jax
import pytest

from ecjax.config import parse
from ecjax.planning.plan import make_plan
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [p for p in PAGES if blocks(p, language)], ids=lambda p: p.stem
    )


@pages_with("python")
def test_the_examples_run(page):
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), {"__name__": page.stem})


@pages_with("toml")
def test_the_example_files_plan(page):
    for text in blocks(page, "toml"):
        assert make_plan(parse.from_text(text, page.name)).runs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./-]+)[)#]", page.read_text(encoding="utf-8"))
    assert [link for link in links if not Path(page.parent, link).exists()] == []


@pytest.mark.parametrize(
    "file",
    [f for f in sorted(ROOT.glob("ecjax/**/*.py")) if ">>>" in f.read_text(encoding="utf-8")],
    ids=lambda file: file.stem,
)
def test_the_examples_in_docstrings_run(file):
    name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    module = importlib.import_module(name)
    failed, attempted = doctest.testmod(module, extraglobs={"jax": jax})
    assert attempted and not failed
