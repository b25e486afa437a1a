"""The pure functions that a `Run` compiles: one seed's initialization and epoch, with traced hyperparameters."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from edge_of_reach.common import Params
from edge_of_reach.training.config import RunConfig
from edge_of_reach.training.population import NotBatchable, Population

KEY_SHAPE = jax.ShapeDtypeStruct((2,), jnp.uint32)


class Carry(NamedTuple):
    """One seed's checkpoint."""

    state: Any
    policy_params: Params  # of the last finite epoch
    is_finite: Array | None


@dataclasses.dataclass
class Program:
    population: Population
    init: Callable[[Any, Array], Any]  # from a config and a key to one seed's state
    get_params: Callable[[Any], Params]  # from that state to the policy's parameters

    @functools.cached_property
    def carry_shapes(self) -> Carry:
        return jax.eval_shape(functools.partial(self._init_carry, self.population.configs[0]), KEY_SHAPE)

    def _init_carry(self, config: RunConfig, key: Array) -> Carry:
        # Python scalars and weak types would change type after the first epoch.
        state = jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), self.init(config, key))
        return Carry(state, self.get_params(state), jnp.array(True))

    def _with_traced_config(self, function: Callable[[RunConfig], Any], hyperparameters: dict[str, Array]) -> Any:
        """Call `function` with a config that holds the traced `hyperparameters`, or find those that it cannot take."""
        if len(self.population.configs) == 1:
            return function(self.population.configs[0])
        try:
            return function(self.population.make_view(hyperparameters))
        except Exception as error:
            concrete = {name: getattr(self.population.configs[0], name) for name in hyperparameters}
            function(self.population.make_view(concrete))  # raises an error that has nothing to do with tracing
            for name, value in hyperparameters.items():
                try:
                    function(self.population.make_view(concrete | {name: value}))
                except Exception:
                    raise NotBatchable(name) from error
            raise NotBatchable(*hyperparameters) from error

    def init_leaves(self, _: None, __: None, inputs: tuple[dict[str, Array], Array]) -> list[Array]:
        return jax.tree.leaves(self._with_traced_config(functools.partial(self._init_carry, key=inputs[1]), inputs[0]))

    def run_epoch(self, epoch_fn: Callable, leaves: list[Array], shared: Any, inputs: tuple) -> tuple[list[Array], Any]:
        """Only the leaves are carried, since static fields such as optimizers hold the traced hyperparameters."""
        hyperparameters, per_seed = inputs

        def advance(config: RunConfig) -> tuple[list[Array], Any]:
            template = self._init_carry(config, jax.random.PRNGKey(0)) if hyperparameters else self.carry_shapes
            carry = jax.tree.unflatten(jax.tree.structure(template), leaves)
            state, metrics = epoch_fn(config, carry.state, shared, per_seed)
            params, losses = self.get_params(state), [metrics[name] for name in metrics if name.endswith("loss")]
            is_finite = jnp.array(
                [carry.is_finite, *(jnp.isfinite(x).all() for x in jax.tree.leaves((params, losses)))]
            ).all()
            params = jax.tree.map(functools.partial(jnp.where, is_finite), params, carry.policy_params)
            return jax.tree.leaves(Carry(state, params, is_finite)), (metrics, params, is_finite)

        return self._with_traced_config(advance, hyperparameters)
