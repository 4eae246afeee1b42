"""The `ecjax` command. JAX is imported only once the settings have passed their first checks."""

import argparse
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import platformdirs

import ecjax
from ecjax.config import parse, reference
from ecjax.config.settings import SETTINGS
from ecjax.errors import InputError, Stopped, StorageError, suggest

SWEEP_FLAGS = {
    "env": "ID",
    "agent": "NAME",
    "criterion": "NAME",
    "alpha": "X",
    "sigma": "X",
    "seeds": "N",
    "seed_start": "N",
    "steps": "N",
    "shard": "I/N",
}
# Hosts are told within this time that one of them has died.
LOSS_SECONDS = 30
FIRST_RUN = object()


def main() -> NoReturn:
    # As `python -m` does, so that `package.module:factory` finds the user's code.
    sys.path.append(str(Path.cwd()))
    status = run(sys.argv[1:])
    sys.stdout.flush()
    sys.stderr.flush()
    if status > 128:
        if "jax" in sys.modules:
            sys.modules["jax"].distributed.shutdown()
        # Everything is saved: do not wait for a thread that is still compiling.
        os._exit(status)
    sys.exit(status)


def run(argv: Sequence[str]) -> int:
    """Run a command and return its exit status."""
    try:
        args = _parser().parse_args(argv)
        args.command(args)
    except (InputError, StorageError) as error:
        print("ecjax:", *str(error).split(), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except Stopped as stop:
        print("ecjax: stopped and saved; repeat the command to go on", file=sys.stderr)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _train(args: argparse.Namespace) -> None:
    config = parse.combine(args.file, _settings(args))
    if (args.device_gb or args.devices or args.compile_for) and not args.dry_run:
        raise InputError("--device-gb, --devices and --compile-for only plan; add --dry-run")
    if args.dry_run:
        size = args.device_gb and parse.checked("memory_gb", args.device_gb)
        import jax

        if args.compile_for:
            # Otherwise the compiler's plugin looks for a card, and fails without one.
            jax.config.update("jax_platforms", "cpu")
            # Programs for an absent card cannot be loaded again.
            jax.config.update("jax_enable_compilation_cache", False)
        _hush_idle_plugins()
        from ecjax.sweep import forecast

        print(forecast.describe(config, size, args.devices, args.compile_for))
        return
    _start_jax(args)
    from ecjax import api

    _print_results(api.train_from(config, args.out, progress=True))


def _resume(args: argparse.Namespace) -> None:
    settings = _settings(args)
    parse.from_table(settings)
    _start_jax(args)
    _print_results(ecjax.resume(args.folder, **settings))


def _report(args: argparse.Namespace) -> None:
    from ecjax.analysis import report, study, summary
    from ecjax.store.folder import Folder

    found = study.load([Folder(name) for name in args.folders])
    out = Folder(args.out or (args.folders[0] if len(args.folders) == 1 else "runs/merged"))
    if out.path.exists() and not out.path.is_dir():
        raise InputError(f"{out.name} is a file; give a folder")
    report.write(found, out, with_files=True)
    print(f"{summary.render(found)}\nIn {out.name}: report.html, and figures and tables in report/")


def _evaluate(args: argparse.Namespace) -> None:
    parse.from_table({"test_alpha": args.alpha, "test_sigma": args.sigma})
    _set_up_jax()
    from ecjax.analysis import noise_test
    from ecjax.store.folder import Folder

    manifest = Folder(args.folder).read_manifest()
    first = min(run for part in manifest.parts for run in part["runs"])
    video = first if args.video is FIRST_RUN else args.video
    options = {"alpha": args.alpha, "sigma": args.sigma, "episodes": args.episodes, "video": video}
    print(noise_test.render(manifest, ecjax.evaluate(args.folder, **options)))
    film = "" if video is None else f", run-{video}.gif"
    print(f"In {args.folder}/eval: returns.csv, noise.png, noise.pdf{film}")


def _export(args: argparse.Namespace) -> None:
    from ecjax.store.folder import Folder, write_files

    policy = ecjax.load_policy(args.folder, args.run)
    name = args.out or f"{args.folder}/policy-{args.run}.jax"
    file, content = Folder(name).path, policy.serialize()
    if file.is_dir():
        raise InputError(f"{name} is a folder; give a file")
    write_files(file.parent, {file.name: content})
    shape = ", ".join(map(str, ("batch", *policy.recipe.spec.obs_shape)))
    print(f"Wrote {name} for jax.export.deserialize. It takes {policy.input_dtype}[{shape}].")


def _solve(args: argparse.Namespace) -> None:
    alphas = parse.from_table({"alpha": args.alpha}).axes["alpha"]
    gamma = parse.checked("gamma", args.gamma)
    from ecjax.analysis import solution

    print(solution.solve_and_draw(args.map, alphas, gamma, args.out))


def _list_envs(args: argparse.Namespace) -> None:
    from ecjax import envs

    for found in envs.available().values():
        if isinstance(found, str):
            print(found, file=sys.stderr)
        else:
            print(*found, sep="\n")
    print("Also: gymnasium/<id>, grid/<path of a map>, package.module:factory", file=sys.stderr)


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    flags = [(name, getattr(args, name, None)) for name in SWEEP_FLAGS]
    settings: dict[str, Any] = {}
    for name, value in [*flags, *map(parse.assignment, args.set)]:
        if value is not None and settings.setdefault(name, value) != value:
            raise InputError(f"{name} is given twice; to sweep it, write --set '{name}=[1, 2]'")
    return settings


def _set_up_jax() -> None:
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("ecjax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Blocks have threads of their own, and a second hand-over slows each step of a host simulator.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # Orbax logs a traceback for a failed save, which is reported here in one line.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    _hush_idle_plugins()


def _hush_idle_plugins() -> None:
    """With the GPU compiler installed and no card, JAX logs a traceback at every start."""
    from ecjax.sweep import hardware

    if not hardware.present_kinds():
        logging.getLogger("jax._src.xla_bridge").setLevel(logging.CRITICAL)


def _start_jax(args: argparse.Namespace) -> None:
    cluster = args.coordinator, args.processes, args.process_id
    if 0 < cluster.count(None) < 3 or (args.coordinator and not 0 <= cluster[2] < cluster[1]):
        raise InputError("give --coordinator, --processes N and --process-id from 0 to N − 1")
    _set_up_jax()
    import jax

    timeouts: dict[str, Any] = {
        f"{kind}_timeout_seconds": LOSS_SECONDS for kind in ("heartbeat", "shutdown")
    }
    if args.coordinator:
        listen = args.coordinator if args.coordinator.startswith(("127.", "localhost")) else None
        jax.distributed.initialize(
            *cluster,
            cluster_detection_method="deactivate",
            coordinator_bind_address=listen,
            **timeouts,
        )
    elif args.distributed:
        jax.distributed.initialize(**timeouts)


def _print_results(results: "ecjax.Results") -> None:
    import jax

    if jax.process_index() == 0:
        files = "report.html, curves.png, metrics.csv, config.toml, checkpoints/"
        print(f"{results}\nIn {results.folder}: {files}")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        # Take -1e-3 as a value, so that it gets the setting's own message.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        fix = f"see `{self.prog} --help`"
        if flag := re.match(r"unrecognized arguments: --([\w-]+)", message):
            name = flag[1].replace("-", "_")
            flags = [f"--{known.replace('_', '-')}" for known in SWEEP_FLAGS]
            is_setting = name in SETTINGS and name not in SWEEP_FLAGS
            fix = f"write --set {name}=VALUE" if is_setting else suggest(f"--{flag[1]}", flags, fix)
        raise InputError(f"{message}; {fix}")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ecjax", description=ecjax.__doc__)
    parser.add_argument("--version", action="version", version=f"ecjax {ecjax.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Any, text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text)
        added.set_defaults(command=function)
        return added

    train = command("train", _train, "Run a sweep, or go on with it.")
    train.add_argument("file", nargs="?", type=Path, metavar="FILE.toml", help="Flags override it.")
    for name, metavar in SWEEP_FLAGS.items():
        many: dict[str, Any] = (
            {"nargs": "+", "action": "extend"} if SETTINGS[name].sweepable else {}
        )
        text = SETTINGS[name].text.partition(" One vector")[0]
        train.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=text, **many)
    train.add_argument("--out", metavar="DIR", help="By default, a folder under runs/.")
    train.add_argument("--dry-run", action="store_true", help="Print the plan and stop.")
    train.add_argument("--device-gb", metavar="X", help="Plan for accelerators of this size.")
    train.add_argument("--devices", type=_count, metavar="N", help="Plan for this many devices.")

    train.add_argument(
        "--compile-for", choices=["h100"], help="Compile for this card, and count its kernels."
    )

    resume = command("resume", _resume, "Go on with the sweep in a folder.")
    resume.add_argument("folder", metavar="DIR")
    resume.add_argument("--steps", metavar="N", help="Extend every run to this length.")

    for either in (train, resume):
        either.add_argument(
            "--set",
            nargs="+",
            action="extend",
            default=[],
            metavar="KEY=VALUE",
            help="Any setting that `ecjax settings` lists. A list, [1, 2], is a sweep axis.",
        )
        either.add_argument(
            "--tensorboard",
            action="append_const",
            dest="set",
            const="tensorboard=true",
            help="Write live curves.",
        )
        hosts = either.add_argument_group("several hosts")
        hosts.add_argument("--distributed", action="store_true", help="Detect a TPU pod or Slurm.")
        hosts.add_argument(
            "--coordinator", metavar="HOST:PORT", help="Or name process 0's address,"
        )
        hosts.add_argument("--processes", type=_count, metavar="N", help="how many there are,")
        hosts.add_argument("--process-id", type=int, metavar="I", help="and which this one is.")

    report = command("report", _report, "Write report.html, figures and tables for some sweeps.")
    report.add_argument("folders", nargs="+", metavar="DIR", help="Shards and seeds are merged.")
    report.add_argument("--out", metavar="DIR", help="By default the folder, or runs/merged.")

    evaluate = command("eval", _evaluate, "Test a sweep's policies under other noise levels.")
    evaluate.add_argument("folder", metavar="DIR")
    for noise in ("--alpha", "--sigma"):
        text = "By default, zero and the levels trained with."
        evaluate.add_argument(noise, nargs="+", action="extend", metavar="X", help=text)
    evaluate.add_argument("--episodes", type=_count, metavar="N", help="Per run and level.")
    evaluate.add_argument(
        "--video", nargs="?", type=int, const=FIRST_RUN, metavar="RUN", help="Record an episode."
    )

    export = command("export", _export, "Write a run's policy so that it runs without ecjax.")
    export.add_argument("folder", metavar="DIR")
    export.add_argument("--run", type=int, required=True, metavar="N", help="As in metrics.csv.")
    export.add_argument("--out", metavar="FILE", help="By default, DIR/policy-N.jax.")

    solve = command("solve", _solve, "Solve a grid world exactly at several noise levels.")
    solve.add_argument("map", metavar="MAP", help="t-cliff, cliff, or a map file.")
    solve.add_argument("--alpha", nargs="+", default=[0, 0.1, 0.3], metavar="X", help='Or "map".')
    solve.add_argument("--gamma", default=0.99, metavar="X", help="The discount.")
    solve.add_argument("--out", type=Path, metavar="FILE.png", help="By default, under runs/.")

    command("envs", _list_envs, "List the environment ids.")
    command("settings", lambda _: print(reference.markdown(), end=""), "List every setting.")
    return parser


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
