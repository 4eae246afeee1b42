"""JAX tasks written for one environment, whose parameters are the fields of a dataclass."""

import abc
import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ecjax.config.settings import ENV_PARAMS
from ecjax.envs import keys as user_keys
from ecjax.envs.base import TRIAL_STEPS, JaxEnv, TimeStep
from ecjax.envs.spaces import Spec, narrowed
from ecjax.errors import trying

_TRACED_TYPES = {float: np.float32, int: np.int32}


class _Unmapped(Spec):
    def agent_obs(self, obs: Any) -> Any:
        return obs


class VmappedEnv(JaxEnv):
    """Numeric parameters are traced, so that runs which differ in them share a program."""

    def __init__(self, name: str, params: Any, track: tuple[str, ...]) -> None:
        self._name, self._params, self.tracked = name, params, track
        self._per_env: dict[str, Array] = {}
        self._generic: VmappedEnv | None = None
        self._generics: dict[Any, VmappedEnv] = {}
        self._traceable: dict[Any, bool] = {}
        self._is_tried = False
        self.spec = self._checked_spec()

    @abc.abstractmethod
    def _declared_spec(self) -> Spec:
        """What the task says of itself, with its present parameters."""

    @abc.abstractmethod
    def _first_step(self, params: Any, key: Array, action: Array) -> tuple[list[Any], Any]:
        """One environment's observations around its first step, and that step's `info`."""

    @property
    def generic(self) -> "VmappedEnv":
        return self._generic or self

    def try_out(self) -> None:
        if self.users_code and not self.generic._is_tried:
            with trying(self._name):
                self._try_out()
            self.generic._is_tried = True

    def with_params(self, given: Mapping[str, Any]) -> "VmappedEnv":
        values = self._completed(self._checked(given))
        env = copy.copy(self)
        env._params, env._is_tried = _changed(self._params, values), False
        traced = {key: value for key, value in values.items() if self._can_trace(key, value)}
        fixed = tuple((key, repr(value)) for key, value in given.items() if key not in traced)
        kind = (*((key, type(value)) for key, value in traced.items()), fixed, env._declared_spec())
        if kind not in self._generics:
            self._generics[kind] = generic = copy.copy(env)
            generic.spec = generic._checked_spec()
        env._generic = self._generics[kind]
        env.spec = env._generic.spec
        env.hparams = {
            ENV_PARAMS + key: np.asarray(value, _TRACED_TYPES[type(value)])
            for key, value in traced.items()
        }
        return env

    def with_hparams(self, hparams: Mapping[str, Array], count: int) -> Self:
        env = copy.copy(self)
        env._per_env = {
            name.removeprefix(ENV_PARAMS): jnp.repeat(values, count)
            for name, values in hparams.items()
            if name.startswith(ENV_PARAMS)
        }
        return env

    def _over_envs(self, function: Any, *inputs: Any) -> Any:
        """Apply `function(params, *inputs)` to each environment, with its own parameters."""

        def one(own: dict[str, Array], *inputs: Any) -> Any:
            return function(_changed(self._params, own), *inputs)

        return jax.vmap(one)(self._per_env, *inputs)

    def _try_out(self) -> None:
        self._check_trial(self._raw_trial())

    def _raw_trial(self) -> Any:
        """Random play, traced, with its observations left as they come."""
        raw = copy.copy(self)
        raw.spec = _Unmapped(**vars(self.spec))
        return jax.jit(lambda: raw.play_randomly(TRIAL_STEPS)).trace()

    def _check_trial(self, trial: Any) -> TimeStep:
        first, steps = jax.device_get(trial.lower().compile()())
        seen = jax.tree.map(
            lambda first, *later: np.concatenate([first, *np.concatenate(later)]),
            *(first, steps.obs, steps.final_obs),
        )
        self.spec.check_obs(self._name, seen)
        return steps

    def _completed(self, values: dict[str, Any]) -> dict[str, Any]:
        """With the parameters that follow from these."""
        return values

    def _fields(self) -> dict[str, dataclasses.Field[Any]]:
        is_dataclass = dataclasses.is_dataclass(self._params)
        fields = dataclasses.fields(self._params) if is_dataclass else ()
        return {field.name: field for field in fields if field.init}

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        fields = self._fields()
        user_keys.refuse_unknown_params(self._name, given, fields)
        values = {}
        for key, value in given.items():
            default = getattr(self._params, key)
            if fields[key].type in (float, "float") and type(default) is int:
                default = float(default)
            values[key] = user_keys.like(self._name, key, value, default)
        return values

    def _can_trace(self, key: str, value: Any) -> bool:
        """Not if the task needs the number in Python, as for a shape."""
        is_static = not self._fields()[key].metadata.get("pytree_node", True)
        if type(value) not in _TRACED_TYPES or is_static or abs(value) >= 2**31:
            return False
        if (kind := (key, type(value))) not in self._traceable:
            try:
                self._shapes({key: jax.ShapeDtypeStruct((), _TRACED_TYPES[type(value)])})
                self._traceable[kind] = True
            except (TypeError, ValueError, IndexError):
                self._traceable[kind] = False
        return self._traceable[kind]

    def _shapes(self, traced: Mapping[str, Any]) -> tuple[list[Any], Any]:
        spec = self._declared_spec()

        def first_step(own: Mapping[str, Any]) -> Any:
            action = jnp.zeros(spec.action_size, "f") if spec.action_size else jnp.int32(0)
            params = _changed(self._params, own)
            seen, info = self._first_step(params, jax.random.key(0), spec.env_action(action))
            return seen, {key: info[key] for key in user_keys.trackable(info)}

        return jax.eval_shape(first_step, traced)

    def _checked_spec(self) -> Spec:
        spec, (seen, info) = self._declared_spec(), self._shapes({})
        user_keys.refuse_unknown_tracked(self._name, self.tracked, info)
        for obs in seen:
            spec.check_obs(
                self._name, jax.tree.map(lambda x: np.empty((0, *x.shape), x.dtype), obs)
            )
        if hasattr(seen[0], "dtype"):
            return dataclasses.replace(spec, task_obs_dtype=narrowed(seen[0].dtype))
        return spec


def _changed(params: Any, values: Mapping[str, Any]) -> Any:
    """Made anew, so that what follows from its fields does, but with attributes added since."""
    if not values:
        return params
    new = dataclasses.replace(params, **values)
    for name, value in getattr(params, "__dict__", {}).items():
        if not isinstance(getattr(type(params), name, None), functools.cached_property):
            vars(new).setdefault(name, value)
    return new
