"""The places where torch has no hook for a container. Programs without one run as before."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch._functorch import apis, predispatch, vmap
from torch.nn.parallel import distributed
from torch.utils.data._utils.collate import default_collate_fn_map

from tensordict._torch import checkpoints, higher_order

# Any: it takes `func, in_dims, out_dims, randomness, chunk_size`, and then the call's arguments.
Vmap = Callable[..., Any]

plain_vmap: Vmap = vmap.vmap_impl
"""What `torch.vmap` runs when it is not patched."""


# Any: arguments and results, nested in any way that torch knows.
def in_vmap(
    function: Vmap, args: Any, kwargs: Any, size: int, randomness: str, out_dim: int
) -> Any:
    """`plain_vmap` for a function that maps its arguments itself, which saves torch's sorting."""
    predispatch.lazy_load_decompositions()
    with vmap.vmap_increment_nesting(size, randomness) as level:
        result = function(*args, **kwargs)
        if _is_empty_list(result):
            return result
        return vmap._unwrap_batched(result, out_dim, level, size, function)


def _is_empty_list(result: object) -> bool:
    return type(result) is list and not result


vmap_name_of: Callable[[Callable[..., object]], str] = vmap._get_name
"""How the error messages of `torch.vmap` call a function."""


def is_jacfwd_step(function: object) -> bool:
    """Whether this is the function that `torch.func.jacfwd` maps over its basis vectors."""
    return (
        getattr(function, "__name__", None) == "push_jvp"
        and getattr(function, "__module__", None) == "torch._functorch.eager_transforms"
    )


def install(
    container: type,
    *,
    vmap: Vmap,
    tensors_of: Callable[[Any], Iterable[Tensor]],  # Any: a `container`.
    collate: Callable[..., object],
    to_save: Callable[[checkpoints.StateDict], checkpoints.StateDict],
    loading: checkpoints.Loading,
) -> None:
    """Teach torch about a class and its subclasses.

    Args:
        container: The class.
        vmap: Takes the place of `plain_vmap`, under all names of `torch.vmap`.
        tensors_of: Lists the tensors of an instance. `DistributedDataParallel` looks only into
            lists, tuples, dicts and dataclasses, and would take every parameter for unused.
        collate: Batches instances for the default `collate_fn` of a `DataLoader`.
        to_save: Rewrites a state before `torch.distributed.checkpoint` saves it.
        loading: Surrounds the loading of one.
    """
    find_in_builtins = distributed._find_tensors

    def find_tensors(obj: object) -> Iterable[Tensor]:
        return tensors_of(obj) if isinstance(obj, container) else find_in_builtins(obj)  # type: ignore[no-untyped-call]  # torch has no annotations here.

    distributed._find_tensors = find_tensors
    apis.vmap_impl = vmap  # type: ignore[attr-defined]  # Imported there, and not exported.
    default_collate_fn_map[container] = collate
    higher_order.install(container)
    checkpoints.install(to_save, loading)
