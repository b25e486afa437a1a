"""The eager PyTorch baseline. It does the work that the authors' code does, in the same way.

That means a separate temperature sample, a second critic pass for the diversity term and one more for
logging, scalars read back at each update, a Python loop over dynamics members, all members on every
rollout transition, and evaluation one step at a time.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Weights = dict[str, Tensor]  # under the names of the reference files, such as "0/w"


def load_parameters(arrays: Mapping[str, np.ndarray], prefix: str, device: str) -> Weights:
    selected = {name.removeprefix(prefix): value for name, value in arrays.items() if name.startswith(prefix)}
    return {name: torch.tensor(value, device=device, requires_grad=True) for name, value in selected.items()}


def apply_actor(actor: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
    for layer in range(len(actor) // 2 - 2):
        x = torch.addmm(actor[f"{layer}/b"], x, actor[f"{layer}/w"]).relu()
    mean, log_std = (torch.addmm(actor[f"{head}/b"], x, actor[f"{head}/w"]) for head in ("mean", "log_std"))
    return mean, log_std.clip(-5, 2)


def apply_critics(critic: Weights, x: Tensor) -> Tensor:
    """Q [N, B] from inputs [N, B, O + A]."""
    for layer in range(len(critic) // 2):
        x = (x.relu() if layer else x) @ critic[f"{layer}/w"] + critic[f"{layer}/b"][:, None]
    return x[..., 0]


def sample_batch(sources: list[tuple[list[Tensor], int]]) -> list[Tensor]:
    """A batch with that many transitions from each source's five columns, and its two arrays of noise."""
    sampled = [
        (columns, torch.randint(len(columns[0]), (size,), device=columns[0].device)) for columns, size in sources
    ]
    batch = [torch.cat([columns[column][index] for columns, index in sampled]) for column in range(5)]
    return [*batch, torch.randn_like(batch[1]), torch.randn_like(batch[1])]


class Agent:
    """`config` is an algorithm's `Config`, and `arrays` holds `actor/…`, `critic/…` and `target/…`."""

    adam: dict[str, Any] = {}

    def __init__(self, config: Any, arrays: Mapping[str, np.ndarray], device: str = "cpu") -> None:
        self.config, self.eta, self.members = config, getattr(config, "eta", 0.0), config.num_critics
        self.actor, self.critic = (load_parameters(arrays, f"{name}/", device) for name in ("actor", "critic"))
        self.target = {name: x.detach() for name, x in load_parameters(arrays, "target/", device).items()}
        self.log_alpha = self.critic["0/b"].new_zeros((), requires_grad=True)
        self.actor_adam = torch.optim.Adam(self.actor.values(), config.actor_lr, **self.adam)
        self.critic_adam = torch.optim.Adam(self.critic.values(), config.critic_lr, **self.adam)
        self.alpha_adam = torch.optim.Adam([self.log_alpha], config.alpha_lr, **self.adam)

    @staticmethod
    def step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = apply_actor(self.actor, obs)
        normal = torch.distributions.Normal(mean, log_std.exp())
        raw = mean + normal.scale * noise
        action = raw.tanh()
        return action, normal.log_prob(raw).sum(-1) - torch.log(1 - action**2 + 1e-6).sum(-1)

    def q(self, critic: Weights, obs: Tensor, action: Tensor) -> Tensor:
        return apply_critics(critic, torch.cat([obs, action], -1)[None].repeat_interleave(self.members, 0))

    def diversity(self, obs: Tensor, action: Tensor) -> Tensor:
        obs, action = (x[None].repeat_interleave(self.members, 0) for x in (obs, action))
        q = apply_critics(self.critic, torch.cat([obs, action.requires_grad_()], -1))
        [action_grad] = torch.autograd.grad(q.sum(), action, create_graph=True)
        g = (action_grad / (action_grad.norm(dim=-1, keepdim=True) + 1e-10)).transpose(0, 1)
        pairs = (g @ g.mT) * (1 - torch.eye(self.members, device=g.device))
        return pairs.sum((1, 2)).mean() / (self.members - 1)

    def update(self, *batch: Tensor) -> dict[str, Any]:
        obs, action, reward, next_obs, terminal, noise, next_noise = batch
        with torch.no_grad():
            _, log_prob = self.sample(obs, noise)
        alpha_loss = (-self.log_alpha * (log_prob - action.shape[1])).mean()
        self.step_optimizer(self.alpha_adam, alpha_loss)
        alpha = self.log_alpha.detach().exp()

        policy_action, log_prob = self.sample(obs, noise)
        q = self.q(self.critic, obs, policy_action)
        logs = {"q_std": q.std(0).mean().item(), "q_mean": q.mean().item(), "entropy": -log_prob.mean().item()}
        actor_loss = (alpha * log_prob - q.min(0).values).mean()
        self.step_optimizer(self.actor_adam, actor_loss)

        with torch.no_grad():
            policy_action, log_prob = self.sample(next_obs, next_noise)
            value = self.q(self.target, next_obs, policy_action).min(0).values - alpha * log_prob
            target = reward + self.config.gamma * (1 - terminal) * value
        critic_loss = ((self.q(self.critic, obs, action) - target) ** 2).mean(1).sum()
        if self.eta:
            critic_loss = critic_loss + self.eta * self.diversity(obs, action)
        self.step_optimizer(self.critic_adam, critic_loss)

        with torch.no_grad():
            for name, old in self.target.items():
                old.copy_((1 - self.config.tau) * old + self.config.tau * self.critic[name])
            logs["q_random_std"] = self.q(self.critic, obs, 2 * torch.rand_like(action) - 1).std(0).mean().item()
        losses = {"alpha_loss": alpha_loss, "actor_loss": actor_loss, "critic_loss": critic_loss, "alpha": alpha}
        return logs | {name: value.item() for name, value in losses.items()}

    @torch.no_grad()
    def run_episode(self, obs: np.ndarray, step: Callable[[np.ndarray], np.ndarray], steps: int) -> None:
        for _ in range(steps):
            mean, log_std = apply_actor(self.actor, torch.tensor(obs[None]).to(self.log_alpha))
            obs = step(torch.distributions.Normal(mean, log_std.exp()).mean.tanh()[0].cpu().numpy())


class Dynamics:
    """`arrays` holds the contents of a model.npz."""

    def __init__(self, arrays: Mapping[str, np.ndarray], elites: int, device: str = "cpu") -> None:
        self.input_mean, self.input_std = (torch.tensor(arrays[name], device=device) for name in ("centre", "scale"))
        self.bounds, self.elites = torch.tensor(arrays["bounds"], device=device, requires_grad=True), elites
        self.input_clip = float(arrays.get("input_clip", 10))
        depth = sum(name.endswith("kernel") for name in arrays) - 1
        self.members: list[list[nn.Linear]] = [[] for _ in arrays["members-0-bias"]]
        groups: list[dict] = [{"params": [self.bounds]}]
        for index, member in enumerate(self.members):
            for layer in range(depth + 1):
                w, b = (
                    torch.tensor(arrays[f"members-{layer}-{part}"][index], device=device) for part in ("kernel", "bias")
                )
                member.append(nn.Linear(*w.shape))
                member[-1].weight, member[-1].bias = nn.Parameter(w.T.contiguous()), nn.Parameter(b)
                decay = 1e-4 if layer == depth else 2.5e-5 * min(layer + 1, 3)
                groups += [{"params": [member[-1].weight], "weight_decay": decay}, {"params": [member[-1].bias]}]
        self.adam = torch.optim.Adam(groups, 1e-3)

    def predict(self, member: list[nn.Linear], x: Tensor) -> tuple[Tensor, Tensor]:
        for layer in member[:-1]:
            x = F.silu(layer(x))
        (mean, logvar), (lower, upper) = member[-1](x).chunk(2, -1), self.bounds
        return mean, lower + F.softplus(upper - F.softplus(upper - logvar) - lower)

    def train_step(self, x: Tensor, target: Tensor) -> float:
        """x [members, B, O + A] is standardized already."""
        loss = 0.01 * (self.bounds[1] - self.bounds[0]).sum()
        for member, member_x, member_target in zip(self.members, x, target, strict=True):
            mean, logvar = self.predict(member, member_x)
            loss = loss + (logvar + (mean - member_target) ** 2 / logvar.exp()).mean()
        Agent.step_optimizer(self.adam, loss)
        return loss.item()

    @torch.no_grad()
    def roll_out(self, agent: Agent, obs: Tensor, length: int, buffer: list[Tensor]) -> None:
        """No rollout terminates, so both implementations compute equally many."""
        for step in range(length):
            mean, log_std = apply_actor(agent.actor, obs)
            action = torch.distributions.Normal(mean, log_std.exp()).rsample().tanh()
            x = ((torch.cat([obs, action], -1) - self.input_mean) / self.input_std).clip(
                -self.input_clip, self.input_clip
            )
            predictions = torch.stack([torch.cat(self.predict(member, x), -1) for member in self.members], 1)
            mean, logvar = predictions[torch.arange(len(obs)), torch.randint(self.elites, (len(obs),))].chunk(2, -1)
            change = torch.distributions.Normal(mean, logvar.exp().sqrt()).sample()
            columns = obs, action, change[:, -1], obs + change[:, :-1], torch.zeros_like(change[:, -1])
            for column, new in zip(buffer, columns, strict=True):
                column[step * len(obs) : (step + 1) * len(obs)] = new
            obs = columns[3]
