"""The parameters of modules, and state dicts."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING, ClassVar, Literal, Self, TypeVar, cast, overload

from torch import Tensor, nn

from tensordict._core import context, locking
from tensordict._core.layout import numel
from tensordict._core.node import Node
from tensordict._core.types import Value
from tensordict._modules import parameters, state_dicts, swapping
from tensordict._tree import walk
from tensordict._tree.write import assign

if TYPE_CHECKING:
    from tensordict._containers.base import TensorDictBase
    from tensordict._containers.dense import TensorDict
    from tensordict._containers.params import TensorDictParams

Destination = TypeVar("Destination", bound=MutableMapping[str, Value])


class Later:
    """A class that inherits the methods here, and so fills its slot when it is imported."""

    params: ClassVar[type[TensorDictParams]]


@overload
def from_module(
    module: nn.Module,
    as_module: Literal[False] = False,
    lock: bool = True,
    use_state_dict: bool = False,
    filter_empty: bool = True,
) -> TensorDict: ...
@overload
def from_module(
    module: nn.Module,
    as_module: Literal[True],
    lock: bool = True,
    use_state_dict: bool = False,
    filter_empty: bool = True,
) -> TensorDictParams: ...
@overload
def from_module(
    module: nn.Module,
    as_module: bool,
    lock: bool = True,
    use_state_dict: bool = False,
    filter_empty: bool = True,
) -> TensorDictBase: ...
def from_module(
    module: nn.Module,
    as_module: bool = False,
    lock: bool = True,
    use_state_dict: bool = False,
    filter_empty: bool = True,
) -> TensorDictBase:
    """Return the parameters and buffers of a module, uncopied, nested as its submodules are.

    Args:
        module: The module.
        as_module: Return a `TensorDictParams`, which another module can hold and train.
        lock: Lock the result.
        use_state_dict: Read `module.state_dict()`, so that its hooks run. That detaches.
        filter_empty: Leave out the submodules that hold no tensor.
    """
    return _finished(parameters.collect(module, use_state_dict, filter_empty), as_module, lock)


@overload
def from_modules(
    *modules: nn.Module,
    as_module: Literal[True],
    lock: bool = True,
    use_state_dict: bool = False,
    lazy_stack: bool = False,
    expand_identical: bool = False,
) -> TensorDictParams: ...
@overload
def from_modules(
    *modules: nn.Module,
    as_module: Literal[False] = False,
    lock: bool = True,
    use_state_dict: bool = False,
    lazy_stack: Literal[False] = False,
    expand_identical: bool = False,
) -> TensorDict: ...
@overload
def from_modules(
    *modules: nn.Module,
    as_module: bool = False,
    lock: bool = True,
    use_state_dict: bool = False,
    lazy_stack: bool = False,
    expand_identical: bool = False,
) -> TensorDictBase: ...
def from_modules(
    *modules: nn.Module,
    as_module: bool = False,
    lock: bool = True,
    use_state_dict: bool = False,
    lazy_stack: bool = False,
    expand_identical: bool = False,
) -> TensorDictBase:
    """Stack the parameters and buffers of like modules, with one row for each, for `torch.vmap`.

    The stacked parameters are new ones: train those, and not the modules' own.

    Args:
        *modules: The modules.
        as_module: Return a `TensorDictParams`.
        lock: Lock the result.
        use_state_dict: Read each `state_dict()`.
        lazy_stack: Return a lazy stack of the modules' own tensors, which get the gradients.
        expand_identical: Expand a tensor that all modules share, instead of copying it.
    """
    if as_module and lazy_stack:
        raise RuntimeError(
            "A lazy stack cannot be a module. Pass as_module or lazy_stack, not both."
        )
    trees = [parameters.collect(module, use_state_dict) for module in modules]
    return _finished(parameters.stack(trees, lazy_stack, expand_identical), as_module, lock)


def _finished(tree: Node, as_module: bool, lock: bool) -> TensorDictBase:
    result = cast("TensorDictBase", tree)
    if as_module:
        result = Later.params(result, no_convert=True)
    return locking.lock(result) if lock else result


class ModuleOps(Node):
    """The parameters of modules, and state dicts."""

    @overload
    @staticmethod
    def from_module(
        module: nn.Module,
        as_module: Literal[False] = False,
        lock: bool = False,
        use_state_dict: bool = False,
        filter_empty: bool = True,
    ) -> TensorDict: ...
    @overload
    @staticmethod
    def from_module(
        module: nn.Module,
        as_module: Literal[True],
        lock: bool = False,
        use_state_dict: bool = False,
        filter_empty: bool = True,
    ) -> TensorDictParams: ...
    @overload
    @staticmethod
    def from_module(
        module: nn.Module,
        as_module: bool,
        lock: bool = False,
        use_state_dict: bool = False,
        filter_empty: bool = True,
    ) -> TensorDictBase: ...
    @staticmethod
    def from_module(
        module: nn.Module,
        as_module: bool = False,
        lock: bool = False,
        use_state_dict: bool = False,
        filter_empty: bool = True,
    ) -> TensorDictBase:
        """The same as `tensordict.from_module`, except that it does not lock by default."""
        return from_module(module, as_module, lock, use_state_dict, filter_empty)

    @overload
    @staticmethod
    def from_modules(
        *modules: nn.Module,
        as_module: Literal[True],
        lock: bool = True,
        use_state_dict: bool = False,
        lazy_stack: bool = False,
        expand_identical: bool = False,
    ) -> TensorDictParams: ...
    @overload
    @staticmethod
    def from_modules(
        *modules: nn.Module,
        as_module: Literal[False] = False,
        lock: bool = True,
        use_state_dict: bool = False,
        lazy_stack: Literal[False] = False,
        expand_identical: bool = False,
    ) -> TensorDict: ...
    @overload
    @staticmethod
    def from_modules(
        *modules: nn.Module,
        as_module: bool = False,
        lock: bool = True,
        use_state_dict: bool = False,
        lazy_stack: bool = False,
        expand_identical: bool = False,
    ) -> TensorDictBase: ...
    @staticmethod
    def from_modules(
        *modules: nn.Module,
        as_module: bool = False,
        lock: bool = True,
        use_state_dict: bool = False,
        lazy_stack: bool = False,
        expand_identical: bool = False,
    ) -> TensorDictBase:
        """The same as `tensordict.from_modules`."""
        return from_modules(
            *modules,
            as_module=as_module,
            lock=lock,
            use_state_dict=use_state_dict,
            lazy_stack=lazy_stack,
            expand_identical=expand_identical,
        )

    @overload
    def to_module(
        self,
        module: nn.Module,
        *,
        inplace: bool | None = None,
        return_swap: Literal[True] = True,
        swap_dest: TensorDictBase | None = None,
        use_state_dict: bool = False,
        non_blocking: bool = False,
        preserve_module_state: bool = True,
        memo: None = None,
    ) -> TensorDictBase: ...
    @overload
    def to_module(
        self,
        module: nn.Module,
        *,
        inplace: bool | None = None,
        return_swap: bool,
        swap_dest: TensorDictBase | None = None,
        use_state_dict: bool = False,
        non_blocking: bool = False,
        preserve_module_state: bool = True,
        memo: None = None,
    ) -> TensorDictBase | None: ...
    def to_module(
        self,
        module: nn.Module,
        *,
        inplace: bool | None = None,
        return_swap: bool = True,
        swap_dest: TensorDictBase | None = None,
        use_state_dict: bool = False,
        non_blocking: bool = False,
        preserve_module_state: bool = True,
        memo: None = None,
    ) -> TensorDictBase | None:
        """Make these tensors the parameters and buffers of a module, and return the former ones.

        In a `with` statement, the module has them only for the block.

        Args:
            module: A module with the structure that the keys describe.
            inplace: Copy the values into the module's own tensors.
            return_swap: False returns None.
            swap_dest: A container to receive the former tensors, and to be returned.
            use_state_dict: First run the hooks that come before `load_state_dict`.
            non_blocking: Let in-place copies between devices run asynchronously.
            preserve_module_state: Keep each parameter registered, and as trainable as it was.
                With False, a plain tensor takes its place as an ordinary attribute.
            memo: Refused. Shared submodules are found without it.
        """
        if memo is not None:
            raise RuntimeError("to_module() takes no memo: it finds shared submodules by itself.")
        if not isinstance(module, nn.Module):
            raise TypeError(f"Expected an nn.Module, but got a {type(module).__name__}.")
        source = swapping.through_load_hooks(self, module) if use_state_dict else self
        swap = swapping.Swap(bool(inplace), preserve_module_state, non_blocking)
        former = cast("TensorDictBase", swap.plan(source, module))
        if swap_dest is not None:
            assign.Update().run(swap_dest, former)
            former = swap_dest
        swap.run()
        # The block must hold even if `self` was a temporary, so the result is its own origin.
        return (
            context.reversible(former, former, swapping.begin_block, swap) if return_swap else None
        )

    @overload
    def state_dict(
        self,
        destination: None = None,
        prefix: str = "",
        keep_vars: bool = False,
        flatten: bool = True,
    ) -> OrderedDict[str, Value]: ...
    @overload
    def state_dict(
        self,
        destination: Destination,
        prefix: str = "",
        keep_vars: bool = False,
        flatten: bool = True,
    ) -> Destination: ...
    def state_dict(
        self,
        destination: MutableMapping[str, Value] | None = None,
        prefix: str = "",
        keep_vars: bool = False,
        flatten: bool = True,
    ) -> MutableMapping[str, Value]:
        """Return the tensors by name, as a module does.

        Batch sizes, non-tensor values and fields that are None go in its `_metadata` attribute.

        Args:
            destination: The dict to fill.
            prefix: Text to put before each name.
            keep_vars: Do not detach the tensors.
            flatten: Join nested keys with dots. False gives nested dicts.
        """
        state: MutableMapping[str, Value] = OrderedDict() if destination is None else destination
        state_dicts.save(self, state, prefix, keep_vars, flatten)
        return state

    def load_state_dict(
        self,
        state_dict: Mapping[str, Value],
        strict: bool = True,
        assign: bool = False,
        from_flatten: bool | None = None,
    ) -> Self:
        """Take over the values and batch sizes that `state_dict` saved.

        Args:
            state_dict: A flat or a nested state dict.
            strict: Require the same keys. Otherwise new ones are added, and the others are kept.
            assign: Keep the tensors of the state dict, instead of copying them in place.
            from_flatten: False never reads a dot in a name as nesting.
        """
        loader = state_dicts.Loader(self, from_flatten)
        loader.read(state_dict)
        if strict:
            loader.check_keys()
        loader.write(in_place=not assign)
        return self

    def param_count(self, *, count_duplicates: bool = True) -> int:
        """Count the elements of all tensors. A tensor under several keys can be counted once."""
        stored = walk.stored_tensors(self)
        if not count_duplicates:
            stored = list({id(tensor): tensor for tensor in stored}.values())
        return sum(t.numel() if isinstance(t, Tensor) else numel(t.shape) for t in stored)
