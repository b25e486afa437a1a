"""Tasks with discrete actions that run inside a jitted program: CartPole, and MinAtar through gymnax."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from edge_of_reach.errors import UserError

MINATAR = ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")


class Game(NamedTuple):
    num_actions: int
    horizon: int
    reset: Callable[[Array], tuple[Array, Any]]  # key to (obs [O], state)
    step: Callable[[Array, Any, Array], tuple[Array, Any, Array, Array]]  # to (obs, state, reward, terminal)


class Episodes(NamedTuple):
    """A batch of episodes in progress."""

    obs: Array
    state: Any
    time: Array


def _reset_cartpole(key: Array) -> tuple[Array, Array]:
    state = jax.random.uniform(key, (4,), float, -0.05, 0.05)
    return state, state


def _step_cartpole(key: Array, state: Array, action: Array) -> tuple[Array, Array, Array, Array]:
    """Barto, Sutton and Anderson's equations: a cart of 1 kg, a pole of 0.1 kg and 1 m, steps of 20 ms."""
    _, velocity, angle, angular_velocity = state
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    force_per_mass = (20.0 * action - 10 + 0.05 * angular_velocity**2 * sin) / 1.1
    angular_acceleration = (9.8 * sin - cos * force_per_mass) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    state = state + 0.02 * jnp.stack(
        [velocity, force_per_mass - 0.05 * angular_acceleration * cos / 1.1, angular_velocity, angular_acceleration]
    )
    return state, state, jnp.ones(()), (abs(state[0]) > 2.4) | (abs(state[2]) > math.radians(12))


@functools.cache
def make_game(name: str) -> Game:
    if name.lower() in ("cartpole", "cartpole-v1"):
        return Game(2, 500, _reset_cartpole, _step_cartpole)
    titles = [title for title in MINATAR if title.lower() == name.lower().removesuffix("-minatar")]
    if not titles:
        raise UserError(f"No game is called {name!r}. Choose from cartpole, {', '.join(MINATAR).lower()}.")
    try:
        import gymnax
    except ImportError:
        raise UserError('MinAtar games need the tandem extra: pip install ".[tandem]" in the checkout.') from None
    with jax.ensure_compile_time_eval():  # the initial_carry call may come from inside a trace
        env, params = gymnax.make(f"{titles[0]}-MinAtar")
    unlimited_params = params.replace(max_steps_in_episode=2**30)  # gymnax would report its time limit as a terminal

    def flatten_output(obs: Array, *rest: Any) -> Any:
        return obs.ravel().astype(bool), *rest[:3]

    return Game(
        env.num_actions,
        params.max_steps_in_episode,
        lambda key: flatten_output(*env.reset_env(key, unlimited_params)),
        lambda key, state, action: flatten_output(*env.step_env(key, state, action, unlimited_params)),
    )


def start_episodes(game: Game, key: Array, count: int) -> Episodes:
    return Episodes(*jax.vmap(game.reset)(jax.random.split(key, count)), jnp.zeros(count, int))


def step_episodes(
    game: Game, key: Array, episodes: Episodes, action: Array
) -> tuple[Episodes, tuple[Array, Array, Array]]:
    """The episodes after one step, reset where they ended, and (reward, the true next obs, terminal)."""
    step_key, reset_key = jax.random.split(key)
    obs, state, reward, terminal = jax.vmap(game.step)(jax.random.split(step_key, len(action)), episodes.state, action)
    is_done, initial = (terminal | (episodes.time + 1 >= game.horizon), start_episodes(game, reset_key, len(action)))
    episodes = jax.tree.map(
        lambda new, old: jax.vmap(jnp.where)(is_done, new, old), initial, Episodes(obs, state, episodes.time + 1)
    )
    return episodes, (reward, obs, terminal)


def compute_mean_return(game: Game, key: Array, policy: Callable[[Array], Array], count: int) -> Array:
    """The mean return of `count` complete episodes, under a policy from obs [count, O] to actions."""

    def advance_episodes(carry: tuple) -> tuple:
        key, episodes, running, total = carry
        key, step_key = jax.random.split(key)
        episodes, (reward, _, _) = step_episodes(game, step_key, episodes, policy(episodes.obs))
        return key, episodes, running & (episodes.time > 0), total + jnp.sum(running * reward)

    key, start_key = jax.random.split(key)
    initial_carry = key, start_episodes(game, start_key, count), jnp.ones(count, bool), jnp.zeros(())
    return lax.while_loop(lambda carry: carry[2].any(), advance_episodes, initial_carry)[3] / count
