"""The tuned PyTorch baseline: `torch.compile`, fused Adam, no needless pass or read-back, CUDA graphs."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edge_of_reach.benchmarks import torch_eager
from edge_of_reach.benchmarks.torch_eager import apply_actor, apply_critics


class Graphed:
    """A function of tensors as one CUDA graph. The first call compiles and allocates, so the second is recorded."""

    def __init__(self, function: Callable[..., dict]) -> None:
        self.function, self.graph, self.stream = function, torch.cuda.CUDAGraph(), torch.cuda.Stream()
        self.inputs: list[Tensor] = []
        self.outputs: dict = {}

    def __call__(self, *inputs: Tensor) -> dict:
        if not self.inputs:
            self.inputs = [x.clone() for x in inputs]
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                outputs = self.function(*self.inputs)
            torch.cuda.synchronize()
            return outputs
        if not self.outputs:
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.outputs = self.function(*self.inputs)
        torch._foreach_copy_(self.inputs, inputs)
        self.graph.replay()
        return self.outputs


class Agent(torch_eager.Agent):
    def __init__(self, config: Any, arrays: Mapping[str, np.ndarray], device: str = "cpu") -> None:
        self.adam = {"fused": True, "capturable": device == "cuda"}
        super().__init__(config, arrays, device)
        # The same memory, without gradients.
        self.frozen = {name: x.detach() for name, x in self.critic.items()}
        self.losses: list[Any] = [
            torch.compile(f, dynamic=False, fullgraph=True) for f in (self.actor_terms, self.critic_loss)
        ]
        self.run = Graphed(self.step) if device == "cuda" else self.step

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = apply_actor(self.actor, obs)
        action = (mean + log_std.exp() * noise).tanh()
        return action, (-0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi) - torch.log(1 - action**2 + 1e-6)).sum(
            -1
        )

    def q(self, critic: torch_eager.Weights, obs: Tensor, action: Tensor) -> Tensor:
        return apply_critics(critic, torch.cat([obs, action], -1).expand(self.members, -1, -1))

    def actor_terms(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        action, log_prob = self.sample(obs, noise)
        return log_prob.mean(), self.q(self.frozen, obs, action).min(0).values.mean()

    def critic_loss(self, alpha: Tensor, *batch: Tensor) -> Tensor:
        obs, action, reward, next_obs, terminal, _, next_noise = batch
        with torch.no_grad():
            policy_action, log_prob = self.sample(next_obs, next_noise)
            value = self.q(self.target, next_obs, policy_action).amin(0) - alpha * log_prob
            target = reward + self.config.gamma * (1 - terminal) * value
        x = torch.cat([obs, action], -1).repeat(self.members, 1, 1)
        q, vjp_fn = torch.func.vjp(lambda x: apply_critics(self.critic, x), x)  # type: ignore[misc]
        action_grad = vjp_fn(torch.ones_like(q))[0][..., obs.shape[1] :]
        g = action_grad / (action_grad.norm(dim=-1, keepdim=True) + 1e-10)
        diversity = (g.sum(0) ** 2 - (g**2).sum(0)).sum(-1).mean() / (self.members - 1)
        return ((q - target) ** 2).mean(1).sum() + self.eta * diversity

    def update(self, *batch: Tensor) -> dict[str, Any]:
        return self.run(*batch)

    def step(self, *batch: Tensor) -> dict[str, Any]:
        obs, action, *_, noise, _ = batch
        log_prob, q = self.losses[0](obs, noise)
        self.log_alpha.grad = action.shape[1] - log_prob.detach()
        self.alpha_adam.step()
        alpha = self.log_alpha.detach().exp()
        actor_loss = alpha * log_prob - q
        self.step_optimizer(self.actor_adam, actor_loss)
        critic_loss = self.losses[1](alpha, *batch)
        self.step_optimizer(self.critic_adam, critic_loss)
        torch._foreach_lerp_(list(self.target.values()), list(self.frozen.values()), self.config.tau)
        return {"actor_loss": actor_loss.detach(), "critic_loss": critic_loss.detach(), "alpha": alpha}
