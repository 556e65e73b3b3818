"""Train an ensemble of typed modules in one vectorised call, and read off its uncertainty.

The members agree where they have seen data, and disagree beyond it.
"""

# The strings in jaxtyping annotations are shapes, not forward references.

from typing import assert_type

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from tensordict import TensorClass, TensorClassModuleBase, TensorDictBase, dry_run, from_modules

MEMBERS = 8
STEPS = 200


class Query(TensorClass):
    """Where to predict."""

    position: Float[Tensor, "*batch"]


class Prediction(TensorClass):
    """What one member expects there."""

    height: Float[Tensor, "*batch"]


@dry_run
class Regressor(TensorClassModuleBase[Query, Prediction]):
    """One member of the ensemble."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, query: Shaped[Query, "n"]) -> Shaped[Prediction, "n"]:
        """Predict one height for each position."""
        height = self.layers(query.position.unsqueeze(-1)).squeeze(-1)
        return Prediction(height=height, batch_size=query.batch_size)


@dry_run
class Ensemble(TensorClassModuleBase[Query, Prediction]):
    """Holds the stacked weights of all members, and runs them through one template."""

    def __init__(self, members: int) -> None:
        super().__init__()
        self.weights = from_modules(*[Regressor() for _ in range(members)], as_module=True)
        self.template = Regressor().requires_grad_(False)

    def forward(self, query: Shaped[Query, "n"]) -> Shaped[Prediction, "members n"]:
        """Predict with every member. The batch size gains a first dimension for them."""

        def run_member(weights: TensorDictBase) -> Prediction:
            with weights.to_module(self.template):
                return self.template(query)

        return torch.vmap(run_member)(self.weights)


@dry_run
def between(start: float, end: float, count: int = 64) -> Shaped[Query, "count"]:
    """Evenly spaced positions."""
    return Query(position=torch.linspace(start, end, count), batch_size=[count])


def main() -> tuple[Tensor, Tensor]:
    """Fit a sine wave, and return the members' spread within the data and beyond it."""
    torch.manual_seed(0)
    ensemble = Ensemble(MEMBERS)
    optimizer = torch.optim.Adam(ensemble.weights.parameters(), lr=0.03)
    seen, unseen = between(-3, 3), between(6, 9)

    for _ in range(STEPS):
        prediction = assert_type(ensemble(seen), Prediction)
        loss = (prediction.height - seen.position.sin()).square().mean()
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()

    with torch.no_grad():
        inside, outside = ensemble(seen).height.std(0), ensemble(unseen).height.std(0)
    print(f"spread of {MEMBERS} members within the data: {inside.mean():.3f}")
    print(f"spread of {MEMBERS} members beyond the data: {outside.mean():.3f}")
    return inside, outside


if __name__ == "__main__":
    main()
