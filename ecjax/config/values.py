"""The values that settings may take."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

MAX_RUNS = 1_000_000
# The name of a Python object that was passed in, or of one to import.
REFERENCE = r"^(python/.+|[\w.]+:[\w.]+)$"


def _as_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a truth value is not a number")
    return float(value) if isinstance(value, str) else value


def _sums_to_one(values: tuple[float, ...]) -> tuple[float, ...]:
    if abs(sum(values) - 1) > 1e-4:
        raise ValueError("the sum is not 1")
    return values


def _names_a_shard(text: str) -> str:
    index, count = map(int, text.split("/"))
    if not 0 <= index < count:
        raise ValueError("no such shard")
    return f"{index}/{count}"


# Each type's `description` completes the sentence "... must be".
_number = BeforeValidator(_as_number)
Share = Annotated[float, Field(ge=0, le=1, description="a number from 0 to 1"), _number]
Size = Annotated[float, Field(ge=0, le=1e30, description="a finite number, 0 or more"), _number]
Rate = Annotated[float, Field(gt=0, le=1e30, description="a finite number above 0"), _number]
Ratio = Annotated[
    float, Field(ge=1 / 64, le=1e6, description="a number from 1/64 to 1,000,000"), _number
]
Real = Annotated[float, Field(ge=-1e30, le=1e30, description="a finite number"), _number]
Switch = Annotated[bool, Field(description="true or false")]
Name = Annotated[str, Field(min_length=1, description="a name")]


def _whole(low: int, high: int) -> Any:
    return Field(ge=low, le=high, description=f"a whole number from {low:,} to {high:,}")


Whole = Annotated[int, _whole(-(2**31), 2**31 - 1), _number]
Count = Annotated[int, _whole(1, MAX_RUNS), _number]
Episodes = Annotated[int, _whole(0, 4096), _number]
Envs = Annotated[int, _whole(1, 4096), _number]
Few = Annotated[int, _whole(1, 64), _number]
Seed = Annotated[int, _whole(0, 2**31 - MAX_RUNS), _number]
Period = Annotated[int, _whole(1, 10**7), _number]
Delay = Annotated[int, _whole(0, 10**7), _number]
Slots = Annotated[int, _whole(1, 10**9), _number]
Span = Annotated[int, _whole(0, 2 * 10**9), _number]
Lapse = Annotated[int, _whole(1, 2 * 10**9), _number]
Steps = Annotated[int, _whole(1, 10**15), _number]
Widths = Annotated[tuple[Count, ...], Field(description="a list of widths, such as [64, 64]")]
Convolutions = Annotated[
    tuple[tuple[Count, Count, Count], ...],
    Field(description="a list of [features, size, stride], such as [[16, 3, 1]]"),
]
Keys = Annotated[
    tuple[Name, ...],
    BeforeValidator(lambda keys: [keys] if isinstance(keys, str) else keys),
    AfterValidator(lambda keys: tuple(dict.fromkeys(keys))),
    Field(description='a list of keys, such as ["crash"]'),
]
Reference = Annotated[str, Field(pattern=REFERENCE)]
Probabilities = Annotated[
    Annotated[tuple[Share, ...], AfterValidator(_sums_to_one)] | Reference,
    Field(description="a list of probabilities that sum to 1, or package.module:function"),
]
Alpha = Annotated[
    Share | Literal["map"] | Reference,
    Field(description='a number from 0 to 1, "map", or package.module:function'),
]
Sigma = Annotated[
    Size | tuple[Size, ...] | Reference,
    Field(description="a finite number, 0 or more, a vector of them, or package.module:function"),
]
Shard = Annotated[
    str,
    AfterValidator(_names_a_shard),
    Field(description="I/N with I from 0 to N − 1, such as 0/4"),
]
