"""`describe`, and its result as text."""

from __future__ import annotations

from tensordict._api.collection import TensorCollection
from tensordict._core.types import KeyPath
from tensordict._inspect import notebook, pieces, table
from tensordict._inspect.pieces import Piece
from tensordict._inspect.statistics import LeafSummary


def describe(batch: TensorCollection, /, *, max_leaves: int | None = 40) -> Description:
    """Summarise the values of each leaf: its range, mean and NaNs, or samples of its text.

    Print the result, or leave it as the last line of a notebook cell for a folding table with
    histograms. Data on disk is read a block at a time.

    Args:
        batch: Any container.
        max_leaves: How many leaves to list, or None for all. Those with NaNs or infinities are
            chosen first. A notebook lists five times as many, since it folds them.
    """
    node = pieces.require_container("describe", batch)
    if max_leaves is not None and (type(max_leaves) is not int or max_leaves < 1):
        raise ValueError(f"max_leaves must be a positive int or None, but got {max_leaves!r}.")
    parts: dict[KeyPath, list[Piece]] = {}
    for path, piece in pieces.pieces(node):
        parts.setdefault(path, []).append(piece)
    leaves = {path: LeafSummary(path, own) for path, own in parts.items()}
    device = f", on {node._device_}" if node._device_ is not None else ""
    title = f"{type(node).__name__} of batch size {list(node._shape_)}{device}"
    return Description(title, leaves, max_leaves)


class Description:
    """What `describe` found. It prints as a table, and keeps no hold on the container.

    Attributes:
        leaves: The summary of every leaf, listed or not, by its key as a tuple. Each has `shape`,
            `dtype`, `min`, `max`, `mean`, `nans`, `infs` and `samples`.
    """

    def __init__(
        self, title: str, leaves: dict[KeyPath, LeafSummary], max_leaves: int | None
    ) -> None:
        self.leaves = leaves
        self._title, self._max_leaves = title, max_leaves

    def __repr__(self) -> str:
        shown, note = table.chosen(list(self.leaves.values()), self._max_leaves)
        return "\n".join(filter(None, [self._title, *table.lines(shown), note]))

    def _repr_html_(self) -> str:
        limit = self._max_leaves and 5 * self._max_leaves
        return notebook.render(self._title, *table.chosen(list(self.leaves.values()), limit))
