"""PPO on CartPole, as an `evo.Trainable`. It needs gymnasium. A step is one rollout and its updates."""

import gymnasium
import numpy as np
import torch
from torch import nn

import evo


class Network(nn.Sequential):
    def __init__(self, outputs):
        super().__init__(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))

    def forward(self, observations):  # The pole's angle has a tenth of the others' range.
        return super().forward(observations * torch.tensor([1, 1, 10, 1]))


def cartpoles(count):
    return gymnasium.make_vec("CartPole-v1", count, vectorization_mode="vector_entry_point")


class PPO(evo.Trainable):
    class Settings(evo.Settings):
        environments: int = 16
        rollout: int = 32
        episodes: int = 32  # of an evaluation

    def setup(self, traits):
        self.traits = traits
        self.networks = nn.ModuleDict({"policy": Network(2), "value": Network(1)})
        self.optimizer = torch.optim.Adam(self.networks.parameters(), lr=traits["lr"], fused=True)
        self.envs = cartpoles(self.settings.environments)
        for space in ("action_space", "observation_space", "single_action_space", "single_observation_space"):
            getattr(self.envs, space).seed(0)  # Their generators are saved too, and a replay compares bytes.
        self.observations = torch.tensor(self.envs.reset(seed=self.seed)[0])
        self.ended = torch.zeros(self.settings.environments, dtype=torch.bool)

    def policy(self, observations):
        return self.networks.policy(observations).log_softmax(-1)

    @torch.no_grad()
    def rollout(self):
        rows = []
        for _ in range(self.settings.rollout):
            seen = self.observations
            action = self.policy(seen).exp().multinomial(1)
            after, reward, fell, cut = map(torch.tensor, self.envs.step(action[:, 0].numpy())[:4])
            # The step after an episode's end only resets its environment, so it does not count.
            rows.append((seen, action, after, reward, fell, fell | cut, ~self.ended))
            self.observations, self.ended = after, fell | cut
        seen, actions, after, rewards, fell, ended, counts = map(torch.stack, zip(*rows, strict=True))
        values = self.networks.value(seen)[..., 0]
        advantages = rewards / 10 + 0.99 * self.networks.value(after)[..., 0] * ~fell - values
        for t in reversed(range(len(rows) - 1)):
            advantages[t] += 0.99 * 0.95 * ~ended[t] * advantages[t + 1]
        taken = self.policy(seen).gather(-1, actions)[..., 0]
        return [part[counts] for part in (seen, actions, taken, advantages, advantages + values)]

    def step(self):
        data, clip = self.rollout(), self.traits["clip"]
        for _ in range(4):
            for batch in torch.randperm(len(data[0])).chunk(2):
                seen, actions, taken, advantages, returns = (part[batch] for part in data)
                advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
                logs = self.policy(seen)
                ratio = (logs.gather(-1, actions)[:, 0] - taken).exp()
                gain = torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()
                entropy = -(logs.exp() * logs).sum(-1).mean()
                error = (self.networks.value(seen)[:, 0] - returns).square().mean()
                self.optimizer.zero_grad()
                (error / 2 - gain - self.traits["entropy"] * entropy).backward()
                nn.utils.clip_grad_norm_(self.networks.parameters(), 0.5)
                self.optimizer.step()
        return {"value_error": error.item()}

    @torch.no_grad()
    def evaluate(self):
        """Play whole episodes with sampled actions. Everybody gets the same global generators here."""
        envs = cartpoles(self.settings.episodes)
        observations = envs.reset(seed=np.random.randint(2**31))[0]
        playing, lengths = np.ones(envs.num_envs, bool), np.zeros(envs.num_envs)
        while playing.any():
            actions = self.policy(torch.tensor(observations)).exp().multinomial(1)[:, 0]
            observations, _, fell, cut, _ = envs.step(actions.numpy())
            lengths += playing
            playing &= ~(fell | cut)
        return {"reward": lengths.mean()}

    def save(self, folder):
        state = self.networks.state_dict(), self.optimizer.state_dict()["state"]
        torch.save((*state, self.envs, self.observations, self.ended), folder / "state.pt")

    def load(self, folder):
        saved = torch.load(folder / "state.pt", weights_only=False)
        weights, moments, self.envs, self.observations, self.ended = saved
        self.networks.load_state_dict(weights)
        # The moments are the parent's, and the learning rate stays the child's.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
