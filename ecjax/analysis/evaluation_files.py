"""A sweep's eval/. Each evaluation has a numbered folder, and none replaces another."""

from ecjax.store.folder import Folder

RETURNS = "returns.csv"
LATEST = (RETURNS, "noise.png", "noise.pdf")
"""Those of the latest evaluation on the sweep's own task also stand in eval/ itself."""


def check(folder: Folder, is_own_task: bool, films: list[str]) -> None:
    """Refuse before testing, if one of the user's files is in the way."""
    latest = [f"eval/{name}" for name in (*films, *LATEST)] if is_own_task else []
    folder.outputs("test").check([*latest, f"{_next_place(folder)}/{RETURNS}"])


def write(folder: Folder, is_own_task: bool, files: dict[str, bytes]) -> str:
    """Gives the evaluation's folder, within the sweep's. A repeat with equal results shares it."""
    outputs = folder.outputs("test")
    places = (f"eval/{name}" for name in _numbers(folder))
    earlier = {(folder.path / place / RETURNS).read(): place for place in places}
    place = earlier.get(files[RETURNS]) or _next_place(folder)
    named = {f"{place}/{name}": content for name, content in files.items()}
    if is_own_task:
        named |= {f"eval/{n}": c for n, c in files.items() if n in LATEST or n.endswith(".gif")}
        # An older ecjax left no numbered copy.
        latest = f"eval/{RETURNS}"
        is_only_copy = (folder.path / latest).read() not in (*earlier, files[RETURNS])
        if is_only_copy and outputs.is_intact(latest):
            outputs.keep(latest)
    outputs.write(named)
    return place


def _numbers(folder: Folder) -> list[str]:
    return [name for name in (folder.path / "eval").names() if name.isascii() and name.isdigit()]


def _next_place(folder: Folder) -> str:
    return f"eval/{max(map(int, _numbers(folder)), default=0) + 1:03}"
