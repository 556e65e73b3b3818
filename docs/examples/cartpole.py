"""Learn to balance a pole from recorded episodes of random play.

The steps go into a nested TensorClass, are saved, and are read back memory-mapped, a batch at a
time. The policy is trained offline: it learns how long the pole stays up after each action.
"""

# The strings in jaxtyping annotations are shapes, not forward references.

import copy
import tempfile
from collections.abc import Callable
from typing import TypeAlias

import gymnasium as gym
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn
from tqdm import tqdm

import tensordict
from tensordict import TensorClass, dry_run

EPISODES = 400
UPDATES = 1500
BATCH_SIZE = 256
DISCOUNT = 0.95


class Outcome(TensorClass):
    """What came of an action."""

    obs: Float[Tensor, "*batch 4"]
    reward: Float[Tensor, "*batch"]
    fell: Bool[Tensor, "*batch"]


class Step(TensorClass):
    """One step of an episode, or a batch of them."""

    obs: Float[Tensor, "*batch 4"]
    action: Int[Tensor, "*batch"]
    next: Outcome


Actor: TypeAlias = Callable[[Tensor], Tensor]


@dry_run
class Policy(nn.Module):
    """Estimates the worth of each action, and takes the better one."""

    scale: Tensor

    def __init__(self, scale: Float[Tensor, "4"]) -> None:
        super().__init__()
        self.register_buffer("scale", scale)
        self.layers = nn.Sequential(
            nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
        )

    def forward(self, obs: Float[Tensor, "*batch 4"]) -> Float[Tensor, "*batch 2"]:
        """The worth of pushing left and of pushing right."""
        worth: Tensor = self.layers(obs / self.scale)
        return worth

    @dry_run
    def act(self, obs: Float[Tensor, "*batch 4"]) -> Int[Tensor, "*batch"]:
        """The better action."""
        with torch.no_grad():
            return self.forward(obs).argmax(-1)


@dry_run
def at_random(obs: Float[Tensor, "4"]) -> Int[Tensor, ""]:
    """Either action, whatever the pole does."""
    return torch.randint(2, ())


@dry_run(actor=at_random)
def play(actor: Actor, seed: int) -> Shaped[Step, "steps"]:
    """Play one episode, and return its steps as a batch."""
    steps: list[Step] = []
    with gym.make("CartPole-v1") as env:
        obs = torch.tensor(env.reset(seed=seed)[0])
        over = False
        while not over:
            action = actor(obs)
            seen, reward, fell, timed_out, _ = env.step(int(action))
            outcome = Outcome(
                obs=torch.tensor(seen), reward=torch.tensor(float(reward)), fell=torch.tensor(fell)
            )
            steps.append(Step(obs=obs, action=action, next=outcome))
            obs, over = outcome.obs, fell or timed_out
    return tensordict.stack(steps)


@dry_run(episodes=2)
def mean_return(policy: Policy, episodes: int = 10) -> float:
    """The mean reward of whole episodes, from starts that were not recorded."""
    played = [play(policy.act, EPISODES + number) for number in range(episodes)]
    return float(tensordict.cat(played).next.reward.sum()) / episodes


@dry_run(updates=2)
def train(policy: Policy, data: Shaped[Step, "n"], updates: int, batch_size: int) -> None:
    """Learn what each action is worth if play goes on at random, from a lagging copy."""
    optimizer = torch.optim.Adam(policy.parameters(), lr=2e-3)
    lagging = copy.deepcopy(policy)
    for update in tqdm(range(updates), desc="training", unit="batch"):
        batch = data[torch.randint(len(data), (batch_size,))]  # Reads these rows only.
        with torch.no_grad():
            future = lagging.forward(batch.next.obs).mean(-1) * ~batch.next.fell
            target = (1 - DISCOUNT) * batch.next.reward + DISCOUNT * future
        worth = policy.forward(batch.obs).gather(-1, batch.action.unsqueeze(-1)).squeeze(-1)
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.mse_loss(worth, target))
        optimizer.step()
        if update % 25 == 0:
            lagging.load_state_dict(policy.state_dict())


def main() -> None:
    """Record, save, open, train and compare."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The network is too small to gain from more.
    episodes = [play(at_random, seed) for seed in range(EPISODES)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        tensordict.cat(episodes).memmap(folder)
        data = Step.load_memmap(folder)
        print(f"Saved {EPISODES} episodes and opened them memory-mapped:\n{data}")

        policy = Policy(scale=data.obs.std(0))
        print(f"Mean return before training: {mean_return(policy):.1f}", flush=True)
        train(policy, data, UPDATES, BATCH_SIZE)
        print(f"Mean return after training: {mean_return(policy):.1f} (the most possible is 500)")


if __name__ == "__main__":
    main()
