"""Affine normalization of observations and rewards."""

from typing import Any, NamedTuple

import numpy as np

from edge_of_reach.envs import Transitions


def compute_moments(x: Any) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of each column of x [N, D], in float64 without a copy of x."""
    columns = (np.float64(column) for column in np.asarray(x).T)
    mean, std = np.array([(column.mean(), column.std()) for column in columns], np.float32).T
    return mean, std


class Normalizer(NamedTuple):
    """Maps the dataset's units to those used in `epoch`. The default is the identity.

    Termination functions, the simulator, evaluation and policy.npz always use the dataset's units.
    """

    obs_mean: Any = 0.0
    obs_std: Any = 1.0
    reward_offset: Any = 0.0
    reward_scale: Any = 1.0

    @classmethod
    def fit(cls, data: Transitions) -> "Normalizer":
        """Standardize observations, and divide rewards by their root mean square.

        Rewards are not shifted, since that would change the value of terminating.
        """
        obs_mean, obs_std = compute_moments(data.obs)
        constant_scale = np.where(obs_mean == 0, 1, abs(obs_mean))
        [reward_scale] = np.hypot(*compute_moments(data.reward[:, None]))
        return cls(
            obs_mean, np.where(obs_std > 1e-6 * abs(obs_mean), obs_std, constant_scale), 0.0, reward_scale or 1.0
        )

    def normalize_obs(self, obs: Any) -> Any:
        return (obs - self.obs_mean) / self.obs_std

    def denormalize_obs(self, obs: Any) -> Any:
        return obs * self.obs_std + self.obs_mean

    def normalize_reward(self, reward: Any) -> Any:
        return (reward - self.reward_offset) / self.reward_scale

    def denormalize_reward(self, reward: Any) -> Any:
        return reward * self.reward_scale + self.reward_offset

    def normalize_transitions(self, data: Transitions) -> Transitions:
        """Normalize host arrays. The identity makes no copy."""
        if all(np.all(value == default) for value, default in zip(self, Normalizer(), strict=True)):
            return data
        obs, next_obs = (np.float32(self.normalize_obs(x)) for x in (data.obs, data.next_obs))
        return data._replace(obs=obs, next_obs=next_obs, reward=np.float32(self.normalize_reward(data.reward)))
