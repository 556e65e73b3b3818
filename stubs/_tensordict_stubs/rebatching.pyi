"""Keeping pyrefly's shape types true after an operation that changes the batch size.

Under `@static_jaxtyping` the shapes are type arguments of the class, so `-> Self` would claim
that `steps[0]` has the batch size of `steps`. No annotation can say "this class, with other
arguments". So where the stubs of torch carry shapes, these operations give what the class's own
`_any_shape` method gives, and else `Any`.
"""

from collections.abc import Iterator
from typing import Any, Final, Protocol, TypeVar, overload

from torch import Tensor

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)

class _HasGetattr(Protocol):
    """The `Tensor` of pyrefly-torch-stubs matches this, and torch's own does not."""

    def __getattr__(self, name: str, /) -> Any: ...

class _Forgets(Protocol[_T_co]):
    def _any_shape(self) -> _T_co: ...

class _Forgetting:
    def _any_shape(self) -> Any: ...
    def _one_(self: _Forgets[_T], *args: Any, **kwargs: Any) -> _T: ...
    def _several_(self: _Forgets[_T], *args: Any, **kwargs: Any) -> tuple[_T, ...]: ...
    def _unknown_(self, *args: Any, **kwargs: Any) -> Any: ...
    def __iter__(self: _Forgets[_T]) -> Iterator[_T]: ...
    @overload
    def __getitem__(self, index: str | tuple[str, *tuple[Any, ...]]) -> Any: ...
    @overload
    def __getitem__(self: _Forgets[_T], index: Any) -> _T: ...

    atleast_1d = atleast_2d = atleast_3d = broadcast_to = expand = _one_
    expand_as = flatten = gather = masked_select = moveaxis = _one_
    movedim = narrow = new_empty = new_full = new_ones = _one_
    new_zeros = pad = permute = repeat = repeat_interleave = _one_
    reshape = rot90 = squeeze = swapaxes = swapdims = _one_
    tile = transpose = unflatten = unsqueeze = view = _one_
    chunk = split = tensor_split = unbind = _several_
    # Their arguments decide whether these give a container, a tensor or a pair.
    all = all_gather = amax = amin = any = _unknown_
    apply = gather_and_stack = logsumexp = max = mean = _unknown_
    min = named_apply = nanmean = nansum = norm = _unknown_
    prod = quantile = scatter = std = sum = _unknown_
    var = _unknown_

class _Unchanged: ...

@overload
def _choose(tensor: _HasGetattr) -> type[_Forgetting]: ...  # type: ignore[overload-overlap]  # The second is the fallback.
@overload
def _choose(tensor: object) -> type[_Unchanged]: ...

_tensor: Tensor

# Only pyrefly takes this name for true. mypy, which knows no computed base, keeps the first class.
TYPE_CHECKING_WITH_PYREFLY: Final = False

if not TYPE_CHECKING_WITH_PYREFLY:
    class Rebatching: ...  # pyright: ignore[reportRedeclaration]

else:
    class Rebatching(_choose(_tensor)): ...  # type: ignore[misc,no-redef]
