"""The errors that the command line reports in one line."""

import contextlib
import difflib
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the fix."""


class StorageError(OSError):
    """The sweep's folder could not be written or read."""


class HostError(RuntimeError):
    """Another process of the sweep has failed. This one has saved what it could."""


class HostLost(HostError):
    """Another process has died, so it will not take part in a shutdown."""


class Stopped(KeyboardInterrupt):
    """A signal stopped the sweep, after its state was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"stopped by signal {signal_number}")
        self.signal_number = signal_number


def suggest(word: str, known: Iterable[str], otherwise: str) -> str:
    """Ask "did you mean" about the known word nearest to `word`, if one is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f"did you mean {by_lower_case[nearest[0]]}?" if nearest else otherwise


def read_user_text(path: Path, max_bytes: int) -> str:
    """Read a UTF-8 file that a person wrote, with any line ends."""
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is over the limit of {max_bytes:,} bytes; check the path")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None


def describe(error: BaseException) -> str:
    """In one line. An error of ecjax's own needs no type."""
    lines = str(error).strip().splitlines() or [""]
    if isinstance(error, InputError | StorageError | HostError):
        return " ".join(lines)
    return f"{type(error).__name__}: {lines[0]:.300}".removesuffix(": ")


@contextlib.contextmanager
def trying(name: str) -> Iterator[None]:
    """Report a fault in the user's code as bad input, with the line at which it arose."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        own = Path(__file__).parent
        files = ((Path(f.filename), f.lineno) for f in traceback.extract_tb(error.__traceback__))
        users = [
            (f, n) for f, n in files if "site-packages" not in f.parts and own not in f.parents
        ]
        places = [
            f" at {f.name}:{n}" for f, n in users if f.is_file() and f.name != "contextlib.py"
        ]
        raise InputError(
            f"{name} failed in a short trial{''.join(places[-1:])}, with {describe(error)}; mend it"
        ) from error
