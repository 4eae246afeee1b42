"""Install peers ahead, for a machine with no network: python environments.py PEER...

A peer that needs only JAX gets a folder of packages, which goes in front of this environment's.
The others get virtual environments of their own.
"""

import os
import re
import subprocess
import sys
import venv
from importlib.metadata import distributions, version
from pathlib import Path

import jax

HOME = Path(__file__).resolve().parent / ".peers"
BESIDE_JAX = {
    # rejax 0.1.3 samples in time proportional to the replay's size, so it is the slower peer.
    "rejax": ["rejax==0.1.2", "gymnax==0.0.9", "distrax==0.1.9", "tfp-nightly"],
    "plain": ["flashbax==0.1.3"],
}
BESIDE_JAX["rejax"] += ["attrs", "cloudpickle", "decorator", "dm-tree", "gast", "six", "wrapt"]


def requirements(peer: str) -> list[str]:
    if peer in BESIDE_JAX:
        return BESIDE_JAX[peer]
    baselines = ["stable-baselines3==2.9.*", "torch==2.13.0"]
    if peer == "sb3":
        return ["ale-py", "opencv-python-headless", *baselines]
    # SBX gets the accelerator that ecjax has.
    plugins = sorted(d.name for d in distributions() if re.match("jax.cuda|libtpu", d.name))
    plugins = plugins if jax.default_backend() != "cpu" else []
    pins = [f"{n}=={version(n)}" for n in ("mujoco", "jax", "jaxlib", "flax", "optax", *plugins)]
    pins = [pin.replace("plugin==", "plugin[with-cuda]==") for pin in pins]
    return ["sbx-rl==0.28.*", "gymnasium[mujoco]", *baselines, *pins]


def is_installed(peer: str) -> bool:
    record = HOME / peer / "installed.txt"
    return record.exists() and record.read_text().split() == requirements(peer)


def install(peer: str) -> None:
    if is_installed(peer):
        return
    if peer in BESIDE_JAX:
        where = ["--no-deps", "--upgrade", "--target", str(HOME / peer)]
    else:
        venv.create(HOME / peer, with_pip=True, clear=True)
        where = []
    pip = [python_of(peer)[0], "-m", "pip", "install", "-q"]
    subprocess.run([*pip, *where, *requirements(peer)], check=True)
    (HOME / peer / "installed.txt").write_text(" ".join(requirements(peer)))


def python_of(peer: str) -> tuple[str, dict[str, str]]:
    """A peer's interpreter, and the variables to start it with."""
    if peer not in BESIDE_JAX:
        return str(HOME / peer / "bin/python"), dict(os.environ)
    path = os.pathsep.join(filter(None, [str(HOME / peer), os.environ.get("PYTHONPATH")]))
    return sys.executable, os.environ | {"PYTHONPATH": path}


if __name__ == "__main__":
    for name in sys.argv[1:]:
        install(name)
