"""Public names."""

from tensordict._algo.equality import assert_close
from tensordict._algo.grouping import group_by
from tensordict._algo.merge import merge_tensordicts
from tensordict._algo.packing import PackLayout

assert_allclose_td = assert_close

__all__ = ["PackLayout", "assert_allclose_td", "assert_close", "group_by", "merge_tensordicts"]
