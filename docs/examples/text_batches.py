"""Train a small next-word model on sentences of different lengths, with a compiled step.

`collate` pads each batch and masks the padding. The sentences travel with their rows, and the
step compiles once, whatever they say and however long they are.
"""

# The strings in jaxtyping annotations are shapes, not forward references.

import argparse
from functools import partial

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import tensordict
from tensordict import PerRow, TensorClass, dry_run

SENTENCES = [
    "the cat sat",
    "a dog ran after the red ball",
    "birds sing at dawn",
    "we like short batches",
    "rain fell on old tin roofs all night",
    "ships sail north",
    "every row keeps its own text",
    "padding is never scored",
]
WORDS = ["<pad>", *sorted({word for sentence in SENTENCES for word in sentence.split()})]


class Masks(TensorClass):
    """Where a padded batch has real words."""

    words: Bool[Tensor, "*batch length"]
    following: Bool[Tensor, "*batch length"]


class Text(TensorClass):
    """One sentence, or a padded batch of them."""

    words: Int[Tensor, "*batch length"]
    following: Int[Tensor, "*batch length"]
    source: PerRow[str]
    masks: Masks | None = None


class Corpus(Dataset[Text]):
    """Each word of each sentence, paired with the next."""

    def __len__(self) -> int:
        return len(SENTENCES)

    @dry_run(index=0)
    def __getitem__(self, index: int) -> Shaped[Text, ""]:
        sentence = SENTENCES[index]
        ids = torch.tensor([WORDS.index(word) for word in sentence.split()])
        return Text(words=ids[:-1], following=ids[1:], source=sentence)


@dry_run
class Model(nn.Module):
    """Guesses each word from the one before it."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(len(WORDS), 32), nn.Linear(32, len(WORDS)))

    def forward(self, batch: Shaped[Text, "b"]) -> Float[Tensor, "b"]:
        """The mean loss of each sentence, without its padding."""
        assert batch.masks is not None
        real = batch.masks.following
        scores = self.layers(batch.words).log_softmax(-1)
        losses: Tensor = -scores.gather(-1, batch.following.unsqueeze(-1)).squeeze(-1)
        return (losses * real).sum(-1) / real.sum(-1)


def main(backend: str) -> None:
    """Train, then print the loss of each sentence."""
    torch.manual_seed(0)
    pad = partial(tensordict.collate, pad_keys={"words": 0, "following": 0}, mask_key="masks")
    loader = DataLoader(Corpus(), batch_size=4, shuffle=True, collate_fn=pad)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    step = torch.compile(model.forward, backend=backend, fullgraph=True, dynamic=True)

    batch: Text
    for epoch in range(20):
        total = 0.0
        for batch in loader:
            loss = step(batch).sum()
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            total += loss.item()
        if epoch in (0, 19):
            print(f"Epoch {epoch + 1}: loss {total / len(SENTENCES):.3f}")

    for batch in loader:
        for row, loss in zip(batch, step(batch), strict=True):
            print(f"{loss.item():.3f}  {row.source.item()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor", help="the backend of torch.compile")
    main(parser.parse_args().backend)
