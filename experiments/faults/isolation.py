"""Namespaces of a script's own: a network that holds loopback alone, and private mounts."""

import os
import socket
import subprocess
import sys

UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]
UNSHARE += ["--map-root-user"] * (os.geteuid() != 0)


def is_possible() -> bool:
    trial = [*UNSHARE, "sh", "-c", "ip link set lo up && mount -t tmpfs none /mnt"]
    try:
        return subprocess.run(trial, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def enter() -> None:
    """Run this script again inside them. All that it starts there ends with it."""
    if os.getpid() != 1 or "ECJAX_ISOLATED" not in os.environ:
        direct = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        command = [*UNSHARE, sys.executable, *sys.argv]
        os.execvpe(command[0], command, direct | {"ECJAX_ISOLATED": "1", "JAX_PLATFORMS": "cpu"})
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("the network namespace holds more than loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
