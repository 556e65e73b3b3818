"""Ordinary mistakes in docs/examples/audio_clips.py. Each message must say what to write."""

import importlib.util
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from jaxtyping import Float
from torch import Tensor, nn

import tensordict
from tensordict import TensorClass, key_of
from tensordict.nn import TensorDictModule


def load_example():
    path = Path(__file__).parents[1] / "docs" / "examples" / "audio_clips.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


example = load_example()
Audio, Clip, record = example.Audio, example.Clip, example.record
WAVE, WAVES, LABEL = torch.zeros(64), torch.zeros(4, 64), torch.tensor(0)
SHORT = Clip(Audio(torch.zeros(32)), LABEL, "short.wav")
FAST = Clip(Audio(WAVE, 16000), LABEL, "fast.wav")


def head(in_key, out_key):
    return TensorDictModule(nn.Linear(64, 3), [in_key], [out_key])


def declare(annotation=None, value=None, **options):
    body = {"x": value} if annotation is None else {"__annotations__": {"x": annotation}}
    return type("Mine", (TensorClass,), body, **options)


def save_in_half(clips):
    clips.half().memmap("half")
    Clip.load_memmap("half")


# Each mistake is a function of four stacked clips.
MISTAKES = {
    # Declaring.
    "a misspelt option": (lambda c: declare(Tensor, stict=True), "Did you mean 'strict'?"),
    "a field without an annotation": (
        lambda c: declare(value=Tensor)(x=WAVE),
        "annotate it in the class",
    ),
    "torch.tensor as an annotation": (
        lambda c: declare(torch.tensor, strict=True)(WAVE),
        "Annotate it torch.Tensor",
    ),
    "a shape without the batch": (
        lambda c: declare(Float[Tensor, "64"], strict=True)(WAVES, batch_size=[4]),
        "start the annotated shape with '*batch'",
    ),
    # Constructing.
    "no batch size": (lambda c: Audio(WAVES), "pass batch_size=[4]"),
    "a misspelt batch_size": (lambda c: Audio(WAVES, batchsize=[4]), "Did you mean 'batch_size'?"),
    "a misspelt field": (lambda c: Audio(wav=WAVE), "Did you mean 'wave'?"),
    "an array": (lambda c: Audio(np.zeros(64)), "Convert it with torch.as_tensor()"),
    "integer samples": (lambda c: Audio(WAVE.long()), "to(torch.float32)"),
    "a NumPy number": (lambda c: Audio(WAVE, np.int64(8)), "Convert it with item()"),
    "a tensor for a number": (lambda c: Audio(WAVE, torch.tensor(8)), "Convert it with item()"),
    "a float for an int": (lambda c: Audio(WAVE, 8.0), "Convert the value"),
    "a list for a number": (
        lambda c: Audio(WAVES, [1, 2, 3, 4], batch_size=[4]),
        "annotate it PerRow[int]",
    ),
    "a dict for a class": (lambda c: Clip({"wave": WAVE}, LABEL, "a"), "Audio.from_dict()"),
    "a tensordict for a class": (
        lambda c: c.set("audio", c.audio.to_tensordict()),
        "Audio.from_tensordict()",
    ),
    "too few strings": (lambda c: c.replace(path=["a", "b"]), "one value for each row"),
    "a wrong batch size": (lambda c: Audio(WAVES, batch_size=[5]), "Correct the batch size"),
    # Reading.
    "a key without its parent": (lambda c: c.select("wave"), "Did you mean ('audio', 'wave')?"),
    "a list of keys": (lambda c: c.select(["label", "path"]), "as separate arguments"),
    "a reduction in apply": (lambda c: c.audio.apply(torch.mean), "pass batch_size"),
    "a string index": (lambda c: c["label"], "use the attribute or get('label')"),
    "a nested field": (lambda c: c.wave, "Did you mean 'audio.wave'?"),
    "an index without a batch": (lambda c: c[0][0], "pass batch_size"),
    "a truth test": (lambda c: bool(c), "Use all(), any()"),
    "a column as a string": (lambda c: c[0].path.endswith("wav"), "item() for one row"),
    "a column against a string": (lambda c: c[c.path == "a"], "use eq('a')"),
    "a string for key_of": (lambda c: key_of(Clip, "label"), "lambda t: t.obs"),
    "an assigned device": (lambda c: setattr(c, "device", "cpu"), "Use to(device)"),
    # Batching.
    "clips of two lengths": (lambda c: torch.stack([c[0], SHORT]), "pad_sequence()"),
    "cat of single clips": (lambda c: torch.cat([c[0], c[1]]), "use stack()"),
    "batches of two sizes": (lambda c: torch.stack([c, c[:2]]), "Use cat()"),
    "pad_keys as a list": (
        lambda c: tensordict.collate([c[0], SHORT], pad_keys=[("audio", "wave")]),
        "maps each key to its fill value",
    ),
    "clips of two rates": (lambda c: torch.stack([c[0], FAST]), "annotate it PerRow[int]"),
    "masks without a field": (
        lambda c: tensordict.pad_sequence([c[0], SHORT], return_mask=True),
        "Declare `masks: TensorDict | None = None`",
    ),
    # Modules.
    "a container for a layer": (lambda c: nn.Linear(64, 3)(c), "wrap the module in"),
    "an input key without its parent": (
        lambda c: head("wave", "label")(c),
        "Did you mean ('audio', 'wave')?",
    ),
    "a dotted input key": (
        lambda c: head("audio.wave", "label")(c),
        "Did you mean ('audio', 'wave')?",
    ),
    "an output that is no field": (
        lambda c: head(("audio", "wave"), "logits")(c),
        "Declare it in the class",
    ),
    "a dict for a module": (lambda c: head("wave", "y")({"wave": WAVE}), "TensorDict(inputs)"),
    # Saving and loading.
    "labels cast along with the rest": (save_in_half, "cast_filter=is_inexact"),
}


def test_the_program_learns_the_notes(capsys):
    example.main()
    assert capsys.readouterr().out == "0 of 90 wrong: []\n"


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_told_its_remedy(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mistake, remedy = MISTAKES[name]
    clips = tensordict.stack([record(number) for number in range(4)])
    before = clips.clone()
    with pytest.raises(Exception, match=re.escape(remedy)):
        mistake(clips)
    assert (clips == before).all()
