"""How a setting is declared, by ecjax or by an agent."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, get_args

import pydantic

from ecjax.config import values
from ecjax.errors import InputError

_BY_TYPE = {float: values.Real, int: values.Whole, bool: values.Switch, str: values.Name}


class Rule(NamedTuple):
    """A function of a run's settings, with its wording."""

    text: str
    of: Callable[[Mapping[str, Any]], Any]


@dataclass(frozen=True, eq=False)
class Setting:
    """An agent's own settings are floats, whole numbers, truth values or strings."""

    text: str
    default: Any = None
    allowed: Any = None
    """A type for pydantic, such as a `Literal`. By default, anything of the default's type."""
    _: KW_ONLY
    traced: bool | None = None
    """Vmapped, so that sweeping it costs no compilation. By default only floats are. A traced
    `Literal` reaches the agent as its index."""
    add_on: bool = False
    """A feature that is off by default, and then not recorded."""
    off_at_zero: bool = False
    """At zero it reaches the agent as None, and those runs are compiled apart."""
    when: tuple[Rule, ...] = ()
    """It applies only to runs for which all of these hold."""
    criterion: str | None = None
    """It applies only to this criterion."""
    depth: int = 0
    """How deeply one value nests lists."""
    sweepable: bool = True

    @property
    def is_traced(self) -> bool:
        return isinstance(self.default, float) if self.traced is None else self.traced

    @property
    def scope(self) -> str:
        """The runs that it applies to, in words. Empty for all."""
        criterion = [f"the {self.criterion} criterion"] if self.criterion else []
        return ", with ".join([*(rule.text for rule in self.when), *criterion])

    def applies(self, run: Mapping[str, Any]) -> bool:
        return self.criterion in (None, run["criterion"]) and all(r.of(run) for r in self.when)

    @property
    def wanted(self) -> str:
        """What a value must be, in words."""
        parts = get_args(self._type)
        described = (getattr(part, "description", None) for part in reversed(parts))
        return next(filter(None, described), None) or "one of " + ", ".join(map(str, parts))

    def checked(self, name: str, value: Any) -> Any:
        try:
            return self._validator.validate_python(value)
        except pydantic.ValidationError:
            fix = f"it must be {self.wanted}"
            if isinstance(value, str) and "," in value and self.sweepable:
                several = [word.strip() for word in value[:80].split(",")]
                spaced, listed = " ".join(several), ", ".join(several)
                fix += f", and several are written {spaced} after a flag, or else [{listed}]"
            raise InputError(f"{name} = {value!r:.80} is not allowed; {fix}") from None

    @property
    def _type(self) -> Any:
        return self.allowed or _BY_TYPE[type(self.default)]

    @functools.cached_property
    def _validator(self) -> pydantic.TypeAdapter[Any]:
        return pydantic.TypeAdapter(self._type)
