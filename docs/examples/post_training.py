"""Post-train a tiny language model on rewarded replies that stream from a Parquet file.

Each reply is compared with the others to its prompt. The replies differ in length, so a batch is
cut into micro-batches under a budget of tokens, and each of those is padded by itself.
"""

# The strings in jaxtyping annotations are shapes, not forward references.

import tempfile
from pathlib import Path

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn

import tensordict
from tensordict import PerRow, TensorClass, dry_run

VOCAB, LIKED, BUDGET = 8, 3, 128


class Reply(TensorClass, strict=True):
    """A sampled reply, and what the judge thought of it."""

    prompt: PerRow[str]
    tokens: Int[Tensor, "*batch length"]
    reward: Float[Tensor, "*batch"]


class Scored(Reply):
    """A reply that has been compared with its rivals."""

    advantage: Float[Tensor, "*batch"]


@dry_run
class Model(nn.Module):
    """Guesses each token from the one before it."""

    def __init__(self, vocab: int) -> None:
        super().__init__()
        self.table = nn.Embedding(vocab, vocab)
        nn.init.zeros_(self.table.weight)

    def forward(self, tokens: Int[Tensor, "b length"]) -> Float[Tensor, "b length-1"]:
        """The log-probability of each token but the first."""
        scores: Tensor = self.table(tokens[:, :-1]).log_softmax(-1)
        return scores.gather(-1, tokens[:, 1:, None]).squeeze(-1)


@dry_run
def sample(rows: int) -> Shaped[Reply, "rows"]:
    """Make up replies to four prompts. The judge likes one token."""
    replies = [torch.randint(VOCAB, (int(length),)) for length in torch.randint(4, 16, (rows,))]
    return Reply(
        prompt=[f"question {row % 4}" for row in range(rows)],
        tokens=torch.nested.nested_tensor(replies, layout=torch.jagged),
        reward=torch.stack([(reply == LIKED).float().mean() for reply in replies]),
        batch_size=[rows],
    )


@dry_run
def score(replies: Shaped[Reply, "b"]) -> Shaped[Scored, "b"]:
    """Say by how much each reply beats the mean of those to its prompt."""
    baseline = tensordict.group_reduce(replies.reward, replies.prompt, "mean")
    return tensordict.promote(replies, Scored, advantage=replies.reward - baseline)


@dry_run
def loss_of(
    model: Model, padded: Shaped[Scored, "b"], real: Bool[Tensor, "b length"]
) -> Float[Tensor, "b"]:
    """The policy-gradient loss of each reply, without its padding."""
    return -padded.advantage * (model.forward(padded.tokens) * real[:, 1:]).sum(-1)


def train(model: Model, file: Path) -> None:
    """Make one pass over a file, with one update for each batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=20.0)
    for replies in tensordict.iter_parquet(file, Reply, rows=64, shuffle=True):
        batch = score(replies)
        tensordict.assert_finite(batch)
        optimizer.zero_grad()
        for part in tensordict.split_by_budget(batch, tensordict.lengths(batch.tokens), BUDGET):
            padded, masks = tensordict.pad_ragged(part)
            torch.autograd.backward(loss_of(model, padded, masks["tokens"]).sum() / len(batch))
        optimizer.step()


def main() -> None:
    """Write the replies, train on them, and see what the model has come to say."""
    torch.manual_seed(0)
    model, replies = Model(VOCAB), sample(512)
    print(tensordict.describe(replies))
    with tempfile.TemporaryDirectory() as folder:
        replies.to_parquet(Path(folder, "replies.parquet"))
        train(model, Path(folder, "replies.parquet"))
    chance = model.table.weight.softmax(-1)[:, LIKED].mean().item()
    print(f"The chance of the liked token went from {1 / VOCAB:.3f} to {chance:.3f}")


if __name__ == "__main__":
    main()
