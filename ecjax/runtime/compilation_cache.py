"""JAX's cache of compiled programs, as the command uses it."""

import contextlib
import glob
import re
import warnings
from pathlib import Path
from typing import Any

import jax
import platformdirs

UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(.+?)'")


def turn_on() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("ecjax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    show = warnings.showwarning

    def show_or_mend(message: Any, *where: Any, **more: Any) -> None:
        """A kill or a full disk leaves half an entry, and JAX never writes an entry twice."""
        if (found := UNREADABLE.match(str(message))) is None:
            show(message, *where, **more)
            return
        # The warning names the function, but not which of its entries is meant.
        folder = Path(jax.config.values["jax_compilation_cache_dir"])
        for entry in folder.glob(f"{glob.escape(found[1])}-*-cache"):
            with contextlib.suppress(OSError):
                entry.unlink()

    warnings.filterwarnings("always", UNREADABLE.pattern)
    warnings.showwarning = show_or_mend
