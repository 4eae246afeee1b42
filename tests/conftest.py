import os

import jax
import pytest

# Layouts follow the hardware, so the tests fix it. JAX_PLATFORMS=cuda,cpu runs them on a GPU.
os.environ["SLURM_CPUS_PER_TASK"] = "2"
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))

# Most tests take far longer to compile than to run. An empty XLA_FLAGS turns this off.
COMPILE_QUICKLY = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    *(["--xla_cpu_use_fusion_emitters=false"] if jax.__version_info__ < (0, 11) else []),
]
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.setdefault("XLA_FLAGS", " ".join(COMPILE_QUICKLY))


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def _shared_compilation_cache(tmp_path_factory, worker_id):
    """Processes that the tests start share compiled programs, away from the user's own cache."""
    root = tmp_path_factory.getbasetemp()
    cache = (root if worker_id == "master" else root.parent) / "compiled"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(cache))
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        yield


@pytest.fixture(autouse=True)
def _no_pictures_unless_marked(request, monkeypatch):
    """Drawing takes longer than most tests' sweeps."""
    if not request.node.get_closest_marker("reports"):
        monkeypatch.setattr("ecjax.api._leave_report", lambda folder: None)


@pytest.fixture
def optimized(monkeypatch):
    """Compile as users do, for sweeps that run long. Their shapes must not be another test's."""
    from ecjax.compiling import Compiled

    def compile_fully(function, donate=(), on_cpu=None):
        usual = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
        usual["xla_cpu_use_fusion_emitters"] = True
        return Compiled(function, donate, usual | (on_cpu or {}))

    monkeypatch.setattr("ecjax.training.program.Compiled", compile_fully)


@pytest.fixture
def as_accelerator(monkeypatch):
    """Once called, the CPU is laid out, traced for and driven as an accelerator is."""
    return lambda: monkeypatch.setattr("ecjax.platforms.is_accelerator", lambda device: True)


@pytest.fixture
def no_rank_promotion():
    with jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield
