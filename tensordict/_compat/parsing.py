"""Reading the repr of a tensordict back."""

from __future__ import annotations

import re

import torch
from torch import Tensor

from tensordict._containers.dense import TensorDict
from tensordict._core.errors import MAX_DEPTH, too_deep
from tensordict._core.types import Shape

_SIZES = r"\[([\d, ]*)\]"
_DEVICE = r"(\w+(?::\d+)?)"
_KEY = r",? ?([^{}]+?): "
_CLASS = r"(?:LazyStacked)?TensorDict"
_DTYPE_WORDS = {"bf": "bfloat", "f": "float", "u": "uint", "i": "int", "c": "complex"}


def parse_tensor_dict_string(s: str) -> TensorDict:
    """Build a `TensorDict` of zeros from a repr in a log, in the compact or the long form.

    Raises:
        ValueError: If an entry is neither a tensor nor a nested tensordict.
    """
    reader = _Reader(s)
    header = (
        rf"{_CLASS}\(batch_size={_SIZES}(?:, device={_DEVICE})?(?:, stack_dim=\d+)?, fields=\{{"
    )
    if match := reader.take(header):
        result = reader.compact(_shape(match[1]), match[2], 0)
        reader.expect(r"\)")
    else:
        reader.expect(r"TensorDict\( ?fields=\{")
        result = reader.long(0)
    reader.expect(r"$")
    return result


class _Reader:
    """A position in a repr, whose line breaks and indents count as one space."""

    def __init__(self, text: str) -> None:
        self.text = " ".join(line.strip() for line in text.strip().splitlines())
        self.position = 0

    def take(self, pattern: str) -> re.Match[str] | None:
        match = re.compile(pattern).match(self.text, self.position)
        if match:
            self.position = match.end()
        return match

    def expect(self, pattern: str) -> re.Match[str]:
        match = self.take(pattern)
        if match is None:
            start = max(self.position - 30, 0)
            raise ValueError(
                f"Cannot parse {self.text[self.position : self.position + 40]!r} after "
                f"{self.text[start : self.position]!r}. Expected the repr of a tensordict that "
                "holds only tensors and tensordicts, printed with the default options."
            )
        return match

    def next_key(self, depth: int) -> str | None:
        """The key of the next entry, or None after the last."""
        if self.take(r" ?\}"):
            return None
        key = self.expect(_KEY)[1]
        if depth > MAX_DEPTH:
            raise too_deep(key)
        return key

    def compact(self, shape: Shape, device: str | None, depth: int) -> TensorDict:
        entries: dict[str, Tensor | TensorDict] = {}
        while (key := self.next_key(depth)) is not None:
            if match := self.take(rf"(?:{_CLASS})?(?:{_SIZES})?\{{"):
                entries[key] = self.compact(shape + _shape(match[1]), device, depth + 1)
            else:
                match = self.expect(rf"(\w+){_SIZES}(?:@{_DEVICE})?")
                name = re.sub(r"^(bf|[fuic])(?=\d)", lambda word: _DTYPE_WORDS[word[0]], match[1])
                entries[key] = _zeros(shape + _shape(match[2]), name, match[3] or device)
        return TensorDict(entries, shape, device)

    def long(self, depth: int) -> TensorDict:
        entries: dict[str, Tensor | TensorDict] = {}
        while (key := self.next_key(depth)) is not None:
            if self.take(r"TensorDict\( ?fields=\{"):
                entries[key] = self.long(depth + 1)
            else:
                match = self.expect(
                    rf"\w+\(shape=torch\.Size\({_SIZES}\), device={_DEVICE}, dtype=torch\.(\w+), "
                    r"is_shared=\w+\)"
                )
                entries[key] = _zeros(_shape(match[1]), match[3], match[2])
        match = self.expect(
            rf", batch_size=torch\.Size\({_SIZES}\), device={_DEVICE}, is_shared=\w+\)"
        )
        return TensorDict(entries, _shape(match[1]), None if match[2] == "None" else match[2])


def _shape(sizes: str | None) -> Shape:
    return tuple([int(size) for size in re.findall(r"\d+", sizes or "")])


def _zeros(shape: Shape, dtype_name: str, device: str | None) -> Tensor:
    dtype = vars(torch).get(dtype_name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"Cannot parse {dtype_name!r}: expected the name of a dtype.")
    return torch.zeros(shape, dtype=dtype, device=device)
