"""The `ecjax` command. JAX is imported only once the settings have passed their first checks."""

import argparse
import logging
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import ecjax
from ecjax.config import parse
from ecjax.config.settings import ENV_PARAMS, SETTINGS
from ecjax.errors import HostError, HostLost, InputError, Stopped, StorageError, suggest
from ecjax.messages import dispensable, say
from ecjax.runtime import signals

SWEEP_FLAGS = {
    "env": "ID",
    "agent": "NAME",
    "criterion": "NAME",
    "alpha": "X",
    "sigma": "X",
    "seeds": "N",
    "seed_start": "N",
    "steps": "N",
    "track": "KEY",
    "shard": "I/N",
}
# JAX ends every process this long after one has died. By then they have noticed, and saved.
LOSS_SECONDS = 180
FIRST_RUN = object()


def main() -> NoReturn:
    # As `python -m` does, so that `package.module:factory` finds the user's code.
    sys.path.append(str(Path.cwd()))
    with signals.hearing(_stop_at_once):
        try:
            status = run(sys.argv[1:])
        except Exception:
            say(traceback.format_exc().rstrip())
            status = 1
        if status > 128 or (status and _is_distributed()):
            _exit(status)
    sys.exit(status)


def run(argv: Sequence[str]) -> int:
    """Run a command and return its exit status."""
    try:
        args = _parser().parse_args(argv)
        args.command(args)
    except (InputError, StorageError, HostError) as error:
        say(" ".join(["ecjax:", *str(error).split()]))
        if isinstance(error, HostLost):
            _exit(1, together=False)
        return 2 if isinstance(error, InputError) else 1
    except Stopped as stop:
        say("ecjax: stopped and saved; repeat the command to go on")
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _stop_at_once(number: int) -> None:
    """Outside training nothing is unsaved. An exception could be swallowed, as by an import."""
    if _is_distributed():
        raise Stopped(number)
    os._exit(128 + number)


def _is_distributed() -> bool:
    # JAX may be half way through its import.
    module = getattr(sys.modules.get("jax"), "distributed", None)
    return hasattr(module, "is_initialized") and module.is_initialized()  # type: ignore[union-attr]


def _exit(status: int, together: bool = True) -> NoReturn:
    """All that can be saved has been, so do not wait for a thread that is still compiling."""
    for stream in (sys.stdout, sys.stderr):
        with dispensable(stream):
            pass
    if _is_distributed():
        jax = sys.modules["jax"]
        if together:
            jax.distributed.shutdown()
        elif jax.process_index() == 0:
            # JAX ends the others at once when the first process is gone.
            time.sleep(2)
    os._exit(status)


def _show(text: str) -> None:
    with dispensable(sys.stdout, BrokenPipeError):
        print(text)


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
        _choose_platforms()
        from ecjax.planning import forecast

        _show(forecast.describe(config, size, args.devices, args.compile_for))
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
    from ecjax.analysis import measures, report, study, summary
    from ecjax.store import metrics
    from ecjax.store.folder import Folder

    found = study.load([Folder(name) for name in args.folders])
    chosen = measures.chosen(found, args.measure)
    out = Folder(args.out or (args.folders[0] if len(args.folders) == 1 else "runs/merged"))
    if out.path.is_file():
        raise InputError(f"{out.name} is a file; give a folder")
    report.write(found, out, chosen)
    for source in found.sources:
        if source.manifest.finished and Folder(source.name).path == out.path:
            metrics.restore(out, source.manifest)
    _show(summary.render(found, chosen))
    curves = ", with these curves as measures.png" * bool(chosen)
    _show(f"In {out.name}: report.html, and figures and tables in report/{curves}")


def _evaluate(args: argparse.Namespace) -> None:
    settings = _once_each([("env", args.env), ("track", args.track)], args.set)
    parse.from_table({"test_alpha": args.alpha, "test_sigma": args.sigma})
    for name in parse.from_table(settings).names:
        if name not in ("env", "time_limit", "track") and not name.startswith(ENV_PARAMS):
            raise InputError(
                f"{name} cannot be changed for a saved sweep; a parameter of the task is written "
                f"--set {ENV_PARAMS}{name}=VALUE"
            )
    _set_up_jax()
    from ecjax.store.folder import Folder

    manifest = Folder(args.folder).read_manifest()
    video = min(manifest.runs) if args.video is FIRST_RUN else args.video
    options = {"alpha": args.alpha, "sigma": args.sigma, "episodes": args.episodes, "video": video}
    options["accept_changed_code"] = args.accept_changed_code
    found = ecjax.evaluate(args.folder, **options, **settings).attrs
    _show(f"{found['table']}\nIn {found['folder']}: {', '.join(found['files'])}")


def _export(args: argparse.Namespace) -> None:
    from ecjax.store.files import Location
    from ecjax.store.folder import Folder
    from ecjax.store.outputs import Outputs

    policy = ecjax.load_policy(args.folder, args.run, accept_changed_code=args.accept_changed_code)
    name = args.out or f"{args.folder}/policy-{args.run}.jax"
    file = Location.of(name)
    if file.exists() and not file.is_file():
        raise InputError(f"{name} is a folder; give a file")
    outputs = Outputs(file.parent, "policy") if args.out else Folder(args.folder).outputs("policy")
    outputs.write({file.name: policy.serialize()})
    _show(f"Wrote {name} for jax.export.deserialize. It takes {policy.takes}.")


def _solve(args: argparse.Namespace) -> None:
    alphas = parse.from_table({"alpha": args.alpha}).axes["alpha"]
    gamma = parse.checked("gamma", args.gamma)
    _choose_platforms()
    from ecjax.analysis import solution

    _show(solution.solve_and_draw(args.map, alphas, gamma, args.out))


def _list_envs(args: argparse.Namespace) -> None:
    from ecjax import envs

    wanted, ids = args.filter.casefold(), []
    for found in envs.available().values():
        if isinstance(found, str):
            # Its ids are not known, so any of them may match.
            say(found)
        else:
            ids += [name for name in found if wanted in name.casefold()]
    if ids:
        _show("\n".join(ids))
    else:
        say(f"No listed id contains {args.filter!r}.")
    say("Also: gymnasium/<id>, grid/<path of a map>, package.module:factory")


def _list_settings(args: argparse.Namespace) -> None:
    from ecjax.planning import reference

    _show(reference.markdown().removesuffix("\n"))


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    flags = [(name, getattr(args, name, None)) for name in SWEEP_FLAGS]
    flags += [("accept_changed_code", args.accept_changed_code or None)]
    return _once_each(flags, args.set)


def _once_each(flags: list[tuple[str, Any]], assignments: list[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in [*flags, *map(parse.assignment, assignments)]:
        if value is not None and repr(settings.setdefault(name, value)) != repr(value):
            raise InputError(f"{name} is given twice; to sweep it, write --set '{name}=[1, 2]'")
    return settings


def _set_up_jax() -> None:
    import jax

    from ecjax.runtime import compilation_cache

    compilation_cache.turn_on()
    # Blocks have threads of their own, and a second hand-over slows each step of a host simulator.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # Orbax logs a traceback for a failed save, which is reported here in one line.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    _choose_platforms()


def _choose_platforms() -> None:
    import jax

    from ecjax.planning import hardware

    # Grids and host replay use the CPU beside any accelerator.
    if (named := jax.config.values["jax_platforms"]) and "cpu" not in named.split(","):
        jax.config.update("jax_platforms", f"{named},cpu")
    # With the GPU compiler installed and no card, JAX logs a traceback at every start.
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
    # That service would take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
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
        _show(f"{results}\nIn {results.folder}: {files}")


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
            setting = f"a setting is written --set {name}=VALUE"
            is_shared = name in SETTINGS and name not in SWEEP_FLAGS
            fix = setting if is_shared else suggest(f"--{flag[1]}", flags, f"{setting}, or {fix}")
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
    resume.add_argument("--steps", metavar="N", help="Give every run this length.")

    for either in (train, resume):
        either.add_argument(
            "--set",
            nargs="+",
            action="extend",
            default=[],
            metavar="KEY=VALUE",
            help="Any setting that `ecjax settings` lists, or a parameter of the task as "
            "env_params.KEY. A list, [1, 2], is a sweep axis.",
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
    text = "Show these columns of metrics.csv, such as total_crash or test_length."
    report.add_argument("--measure", nargs="+", action="extend", metavar="COLUMN", help=text)

    evaluate = command("eval", _evaluate, "Test a sweep's policies on other noise or tasks.")
    evaluate.add_argument("folder", metavar="DIR")
    text = "Another task with the same spaces."
    evaluate.add_argument("--env", nargs="+", action="extend", metavar="ID", help=text)
    evaluate.add_argument(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="An env_params.KEY or the time_limit to test with. A list, [1, 2], is an axis.",
    )
    text = "Keys of the task's `info` to count. By default, those tracked in training."
    evaluate.add_argument("--track", nargs="*", action="extend", metavar="KEY", help=text)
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

    for each in (train, resume, evaluate, export):
        text = "Go on although your task, agent or network has changed."
        each.add_argument("--accept-changed-code", action="store_true", help=text)

    solve = command("solve", _solve, "Solve a grid world exactly at several noise levels.")
    solve.add_argument("map", metavar="MAP", help="t-cliff, cliff, or a map file.")
    solve.add_argument("--alpha", nargs="+", default=[0, 0.1, 0.3], metavar="X", help='Or "map".')
    solve.add_argument("--gamma", default=0.99, metavar="X", help="The discount.")
    solve.add_argument("--out", type=Path, metavar="FILE.png", help="By default, under runs/.")

    listing = command("envs", _list_envs, "List the environment ids.")
    text = "Only ids that contain this, in upper or lower case."
    listing.add_argument("filter", nargs="?", default="", metavar="FILTER", help=text)
    command("settings", _list_settings, "List every setting.")
    return parser


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
