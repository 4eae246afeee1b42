"""The reference of settings, as `ecjax settings` prints it and docs/settings.md holds it."""

import json
from typing import Any

from ecjax.config import defaults, parse
from ecjax.config.settings import SECTIONS, SETTINGS, Setting

INTRODUCTION = """\
# Settings

`ecjax settings` prints this page. Give a setting in a TOML file, as `--set KEY=VALUE`, or as a
keyword of `ecjax.train`. "Steps" are environment steps of one run, summed over its environments.

Defaults follow the agent and the task's family: *vector*, *image* (MinAtar and other pictures),
*body* (MuJoCo and Brax), *atari* or *grid*. `explore_steps` is a fifth of the run for ddqn, at
most 1,000,000, and a tenth for pqn. On Brax bodies, `num_envs` is 50 and `rollout` 2; if only one
is given, the other keeps their product near 100, with 50 environments at most.
`conv` is `[[16, 3, 1]]` for images up to 16 pixels on their shorter side,
`[[16, 4, 2], [32, 3, 2]]` up to 35, and the paper's three layers from 36.
"""


def markdown() -> str:
    lines = [INTRODUCTION]
    for section in SECTIONS:
        lines += [f"## {section.__name__}", "", section.__doc__ or "", ""]
        lines += ["| Setting | Meaning | Values | Default |", "|---|---|---|---|"]
        lines += [_row(setting) for setting in SETTINGS.values() if setting.section is section]
        lines.append("")
    return "\n".join(lines)


def _row(setting: Setting) -> str:
    meaning = setting.text + (f" Only for {setting.scope}." if setting.scope else "")
    special: dict[str, dict[str, Any]] = defaults.BY_AGENT | {
        f"{agent} on {family}": values
        for (agent, family), values in defaults.BY_AGENT_AND_FAMILY.items()
    }
    found = [] if setting.default is None else [json.dumps(setting.default)]
    found += [
        f"{where}: {json.dumps(values[setting.name])}"
        for where, values in special.items()
        if setting.name in values
    ]
    return f"| `{setting.name}` | {meaning} | {parse.allowed(setting)} | {'; '.join(found)} |"
