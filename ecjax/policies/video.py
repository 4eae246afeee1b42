"""One episode of a policy, as an animated GIF."""

import contextlib
import io
from collections.abc import Iterator

import jax
import numpy as np
from PIL import Image

from ecjax.envs import Env, HostEnv, JaxEnv
from ecjax.errors import InputError
from ecjax.policies.policy import Policy
from ecjax.training import seeding

MAX_STEPS = 2000
FRAME_MILLISECONDS = 40
SMALLEST_SIDE = 240


def record(name: str, env: Env, policy: Policy, seed: int) -> bytes:
    if not env.can_render:
        raise InputError(f"{name} cannot render; leave --video out")
    pictures = (
        _on_host(env, policy, seed) if isinstance(env, HostEnv) else _in_jax(env, policy, seed)
    )
    first, *rest = map(_frame, pictures)
    film = io.BytesIO()
    first.save(film, "GIF", save_all=True, append_images=rest, duration=FRAME_MILLISECONDS, loop=0)
    return film.getvalue()


def _on_host(env: HostEnv, policy: Policy, seed: int) -> Iterator[np.ndarray]:
    act = jax.jit(policy)
    with contextlib.closing(env.open(seeding.testing_seeds(seed, 1), 1, render=True)) as pool:
        obs = pool.reset()
        for _ in range(MAX_STEPS):
            yield pool.picture()
            pool.send(np.asarray(act(env.spec.task_obs(obs))))
            outcome = pool.receive()
            if outcome.ended[0]:
                return
            obs = outcome.obs


def _in_jax(env: Env, policy: Policy, seed: int) -> Iterator[np.ndarray]:
    assert isinstance(env, JaxEnv)
    keys = jax.random.split(seeding.stream_key(seed, seeding.Stream.TESTING), (MAX_STEPS + 1, 1))
    step = jax.jit(
        lambda state, obs, key: env.step(state, policy(env.spec.task_obs(obs)), key, restart=False)
    )
    with jax.default_matmul_precision("highest"):
        state, obs = jax.jit(env.reset)(keys[0])
        episode = []
        for key in keys[1:]:
            episode.append(jax.tree.map(lambda x: np.asarray(x)[0], (state, obs)))
            state, outcome = step(state, obs, key)
            if outcome.ended[0]:
                break
            obs = outcome.obs
    return env.pictures(episode)


def _frame(picture: np.ndarray) -> Image.Image:
    image = Image.fromarray(picture)
    zoom = max(SMALLEST_SIDE // max(image.size), 1)
    size = image.width * zoom, image.height * zoom
    return image.resize(size, Image.Resampling.NEAREST).quantize(method=Image.Quantize.FASTOCTREE)
