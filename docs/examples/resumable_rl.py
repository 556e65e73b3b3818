"""Learn a bandit from a buffer on disk. The run stops, changes its schema, and resumes.

It ends with the same loss as a run that was never stopped.
"""

# The strings in jaxtyping annotations are shapes, not forward references.

import tempfile
from pathlib import Path

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn

import tensordict
from tensordict import TensorClass, TensorDict, dry_run

ARMS, ROWS, CHECKPOINT_EVERY = 3, 32, 5


class OldStep(TensorClass, strict=True):
    """A step as the program first stored it."""

    obs: Float[Tensor, "*batch arms"]
    action: Int[Tensor, "*batch"]
    cost: Float[Tensor, "*batch"]

    @property
    def reward(self) -> Tensor:
        """What the agent wants more of."""
        return -self.cost


class Step(TensorClass, strict=True):
    """A step as the program stores it now."""

    __schema_version__ = 2

    obs: Float[Tensor, "*batch arms"]
    action: Int[Tensor, "*batch"]
    reward: Float[Tensor, "*batch"]

    @classmethod
    def __migrate__(cls, old: TensorDict, version: int) -> TensorDict:
        old["reward"] = -old.pop("cost")
        return old


@dry_run
class Critic(nn.Module):
    """Estimates the reward of each arm."""

    def __init__(self, arms: int) -> None:
        super().__init__()
        self.layer = nn.Linear(arms, arms)

    def forward(self, obs: Float[Tensor, "b arms"]) -> Float[Tensor, "b arms"]:
        """One estimate for each arm."""
        worth: Tensor = self.layer(obs)
        return worth


@dry_run
def collect(critic: Critic, rows: int, old: bool) -> Shaped[OldStep | Step, "rows"]:
    """Pull the arms that look best, mostly. An arm pays what the observation shows for it."""
    obs = torch.randn(rows, critic.layer.in_features)
    action = (critic.forward(obs) + torch.randn_like(obs)).argmax(-1)
    reward = obs[torch.arange(rows), action]
    if old:
        return OldStep(obs, action, -reward, batch_size=[rows])
    return Step(obs, action, reward, batch_size=[rows])


@dry_run
def loss_of(critic: Critic, steps: Shaped[OldStep | Step, "b"]) -> Float[Tensor, ""]:
    """The error of the estimates for the arms that were pulled."""
    worth = critic.forward(steps.obs).gather(-1, steps.action[:, None]).squeeze(-1)
    return (worth - steps.reward).square().mean()


def train(folder: Path, cls: type[OldStep | Step], until: int) -> float:
    """Go on from the last checkpoint in a folder, if it has one, and return the last loss."""
    buffer, checkpoint = folder / "buffer", folder / "checkpoint.pt"
    torch.manual_seed(0)
    critic, done, loss = Critic(ARMS), 0, torch.tensor(0.0)
    optimizer = torch.optim.Adam(critic.parameters(), lr=0.1)
    if checkpoint.exists():
        done, weights, moments = torch.load(checkpoint)
        critic.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        tensordict.truncate_memmap(buffer, done * ROWS)  # Drop what came after the checkpoint.
    for update in range(done + 1, until + 1):
        torch.manual_seed(update)
        tensordict.append_memmap(buffer, collect(critic, ROWS, cls is OldStep))
        steps = cls.load(buffer)
        loss = loss_of(critic, steps[torch.randint(len(steps), (64,))])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        if update % CHECKPOINT_EVERY == 0:
            torch.save((update, critic.state_dict(), optimizer.state_dict()), checkpoint)
    return loss.item()


def main() -> None:
    """Train twice: straight through, and with a stop and a change of schema."""
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        print(f"Straight through: loss {train(Path(first), OldStep, until=20):.6f}")
        print(f"Stopped between two checkpoints: loss {train(Path(second), OldStep, until=8):.6f}")
        tensordict.upgrade(Path(second, "buffer"), Step)
        print(f"Upgraded and resumed: loss {train(Path(second), Step, until=20):.6f}")
        print(tensordict.describe(Step.load(Path(second, "buffer"))))


if __name__ == "__main__":
    main()
