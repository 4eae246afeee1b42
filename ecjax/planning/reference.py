"""The reference of settings, as `ecjax settings` prints it and docs/settings.md holds it."""

import json
from typing import Any

from ecjax import agents
from ecjax.config.declaring import Rule, Setting
from ecjax.config.settings import SECTIONS
from ecjax.planning import defaults

INTRODUCTION = """\
# Settings

`ecjax settings` prints this page. Give a setting in a TOML file, as `--set KEY=VALUE`, or as a
keyword of `ecjax.train`. "Steps" are environment steps of one run, summed over its environments.

Defaults follow the agent and the task's family: *vector*, *image* (MinAtar and other pictures),
*body* (MuJoCo and Brax), *atari* or *grid*. On Brax bodies, `num_envs` is 50 and `rollout` 2; if
only one is given, the other keeps their product near 100, with 50 environments at most.
`conv` is `[[16, 3, 1]]` for images up to 16 pixels on their shorter side,
`[[16, 4, 2], [32, 3, 2]]` up to 35, and the paper's three layers from 36.

A task's own parameters are settings too, in the table `env_params`. Write
`--set env_params.length=[0.5,1.0]`, `env_params.length = [0.5, 1.0]` in a file, or
`env_params={"length": [0.5, 1.0]}` in Python. A list is a sweep axis, and its column is
`env_params.length`. A key that the task lacks is refused, with those that it has.
"""


def markdown() -> str:
    lines = [INTRODUCTION]
    for section, declared in SECTIONS.items():
        title = section.__name__.replace("Options", " options")
        lines += _table(title, section.__doc__ or "", declared)
    own = {n: s for agent in agents.BUILT_IN.values() for n, s in agent.settings.items()}
    text = "The floats among these are vmapped, and so is `surrogate_label`."
    return "\n".join(lines + _table("Agents' own", text, own))


def _table(title: str, text: str, declared: dict[str, Setting]) -> list[str]:
    heading = ["| Setting | Meaning | Values | Default |", "|---|---|---|---|"]
    return [f"## {title}", "", text, "", *heading, *map(_row, declared, declared.values()), ""]


def _row(name: str, setting: Setting) -> str:
    default = defaults.SHARED.get(name, setting.default)
    found = [] if default is None else [_shown(default)]
    for agent in agents.BUILT_IN.values():
        places = {f"{agent.name} on {f}": values for f, values in agent.family_defaults.items()}
        for place, values in ({agent.name: agent.defaults} | places).items():
            found += [f"{place}: {_shown(values[name])}"] if name in values else []
    owners = " or ".join(each.name for each in agents.BUILT_IN.values() if name in each.settings)
    scope = ", with ".join(filter(None, [owners, setting.scope]))
    meaning = setting.text + f" Only for {scope}." * bool(scope)
    return f"| `{name}` | {meaning} | {setting.wanted} | {'; '.join(found)} |"


def _shown(value: Any) -> str:
    return value.text if isinstance(value, Rule) else json.dumps(value)
