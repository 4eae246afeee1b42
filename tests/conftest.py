import os

import jax
import pytest

# Layouts follow the hardware, so the tests fix it. JAX_PLATFORMS=cuda,cpu runs them on a GPU.
os.environ["SLURM_CPUS_PER_TASK"] = "2"
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))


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
def unoptimized(monkeypatch):
    """For sweeps that take far longer to compile than to run."""
    from ecjax.compiling import UNOPTIMIZED, Compiled

    def compile_quickly(function, donate=(), on_cpu=None):
        return Compiled(function, donate, (on_cpu or {}) | UNOPTIMIZED)

    monkeypatch.setattr("ecjax.training.program.Compiled", compile_quickly)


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
