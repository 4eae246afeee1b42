"""A virtual environment for each peer, made on first use."""

import re
import subprocess
import venv
from importlib.metadata import distributions, version
from pathlib import Path

HOME = Path(__file__).resolve().parent / ".peers"


def _as_here(*names: str) -> list[str]:
    return [f"{name}=={version(name)}" for name in names]


def requirements(peer: str) -> list[str]:
    jax = _as_here("jax", "jaxlib", "flax", "optax")
    # The peers get the accelerator that ecjax has.
    jax += _as_here(*sorted(d.name for d in distributions() if re.match("jax.cuda|libtpu", d.name)))
    jax = [pin.replace("plugin==", "plugin[with-cuda]==") for pin in jax]
    brax = _as_here("brax", "mujoco", "mujoco-mjx")
    baselines = ["stable-baselines3==2.9.*", "torch==2.13.0"]
    return {
        # rejax 0.1.3 samples in time proportional to the replay's size, so it is the slower peer.
        "rejax": ["rejax==0.1.2", "gymnax==0.0.9", "distrax", "evosax", *jax, *brax],
        "plain": ["flashbax==0.1.3", *_as_here("gymnax"), *jax, *brax],
        "sbx": ["sbx-rl==0.28.*", "gymnasium[mujoco]", *_as_here("mujoco"), *baselines, *jax],
        "sb3": ["ale-py", "opencv-python-headless", *baselines],
    }[peer]


def python_of(peer: str) -> Path:
    python, installed = HOME / peer / "bin/python", HOME / peer / "installed.txt"
    wanted = " ".join(requirements(peer))
    if not installed.exists() or installed.read_text() != wanted:
        venv.create(HOME / peer, with_pip=True, clear=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *wanted.split()], check=True)
        installed.write_text(wanted)
    return python
