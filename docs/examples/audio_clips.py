"""Classify synthetic tones: nested strict classes, a loader, a compiled step, a save and a load."""

# The strings in jaxtyping annotations are shapes, not forward references.

import math
import tempfile
from typing import cast

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import tensordict
from tensordict import PerRow, TensorClass, TensorClassModuleBase, dry_run

RATE = 800
SAMPLES = 64
NOTES = {"low": 100.0, "middle": 200.0, "high": 300.0}


class Audio(TensorClass, strict=True):
    """Waves that all have one sample rate."""

    wave: Float[Tensor, "*batch samples"]
    rate: int = RATE

    @dry_run
    def spectrum(self) -> Float[Tensor, "*batch samples//2+1"]:
        """The magnitude of each frequency."""
        return torch.abs(torch.fft.rfft(self.wave))


class Clip(TensorClass, strict=True):
    """Labelled recordings, each with the path it came from."""

    audio: Audio
    label: Int[Tensor, "*batch"]
    path: PerRow[str]


class Guess(TensorClass, strict=True):
    """A score for each note."""

    logits: Float[Tensor, "*batch notes"]
    path: PerRow[str]


@dry_run
class Listener(TensorClassModuleBase[Clip, Guess]):
    """A linear classifier of spectra."""

    def __init__(self, samples: int, notes: int) -> None:
        super().__init__()
        self.head = nn.Linear(samples // 2 + 1, notes)

    def forward(self, clip: Clip) -> Guess:
        """Score one clip or a batch."""
        logits = self.head(clip.audio.spectrum())
        return Guess(logits=logits, path=clip.path, batch_size=clip.batch_size)


@dry_run
def record(number: int, samples: int = SAMPLES) -> Shaped[Clip, ""]:
    """Make up a noisy recording of one note."""
    label = number % len(NOTES)
    note, pitch = list(NOTES.items())[label]
    wave = torch.sin(2 * math.pi * pitch * torch.arange(samples) / RATE)
    audio = Audio(wave + 0.3 * torch.randn(samples))
    return Clip(audio, torch.tensor(label), f"{note}/{number}.wav")


def main() -> None:
    """Train for one pass over memory-mapped clips, and name those that are misheard."""
    torch.manual_seed(0)
    model = Listener(SAMPLES, len(NOTES))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def loss_of(clips: Clip) -> Tensor:
        return nn.functional.cross_entropy(model(clips).logits, clips.label)

    with tempfile.TemporaryDirectory() as folder:
        tensordict.stack([record(number) for number in range(90)]).memmap(folder)
        clips = Clip.load_memmap(folder)
        for batch in DataLoader(cast("Dataset[Clip]", clips), batch_size=16, shuffle=True):
            optimizer.zero_grad()
            torch.autograd.backward(loss_of(batch))
            optimizer.step()
        guess = model(clips)
        wrong = guess[guess.logits.argmax(-1) != clips.label]
        print(f"{len(wrong)} of {len(clips)} wrong: {wrong.path.tolist()}")


if __name__ == "__main__":
    main()
