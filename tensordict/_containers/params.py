"""`TensorDictParams`: a tensordict that is also a module."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, ItemsView, Mapping, ValuesView
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from tensordict._api import modules
from tensordict._api.collection import TensorCollection
from tensordict._containers.base import TensorDictBase
from tensordict._containers.dense import TensorDict
from tensordict._containers.wrapper import Wrapper
from tensordict._core import locking
from tensordict._core.errors import show_key
from tensordict._core.node import Entry, Node, Plan, Reason, as_child, unwrapped
from tensordict._core.types import KeyPath, Value
from tensordict._modules import state_dicts
from tensordict._modules.registry import Registry, is_parameter
from tensordict._pickle import pickled_as
from tensordict._transforms.restore import class_reference
from tensordict._tree import resize, walk
from tensordict._tree.write import coerce

P = TypeVar("P", bound="TensorDictParams")
ReadHook: TypeAlias = "Callable[[TensorDictParams, Tensor], Tensor | None]"

_TRAINED_DTYPES = (torch.float16, torch.float32, torch.float64)
# What the metadata of a module's state dict holds beside non-tensor values.
_NOT_LOADED = ("assign_to_params_buffers", "batch_size", "device", "version")


def _in_place(method: Callable[..., Value]) -> Callable[..., Value]:
    """Let a method write into parameters."""

    @functools.wraps(method)
    def write(self: TensorDictParams, *args: Value, **kwargs: Value) -> Value:
        with torch.no_grad():  # On the source, as no tensor is added that would need converting.
            method(self._source_, *args, **kwargs)
        return self

    return write


def _writing(method: Callable[..., Value]) -> Callable[..., Value]:
    """Let a method write into parameters, and change keys past the lock of `lock=True`."""

    @functools.wraps(method)
    def write(self: TensorDictParams, *args: Value, **kwargs: Value) -> Value:
        guarded, former = self._guards_source_ and self._locked_, walk.leaves(self)
        if guarded:
            locking.unlock(self)
        try:
            with torch.no_grad():
                result = method(self._source_, *args, **kwargs)
        finally:
            if guarded:
                locking.lock(self)
        self._convert_(former)
        return self if result is self._source_ else result

    return write


def _keeping_class(method: Callable[..., Value]) -> Callable[..., Value]:
    """Make the result of a method a module too, with parameters where this one has them."""

    @functools.wraps(method)
    def derive(self: TensorDictParams, *args: Value, **kwargs: Value) -> Value:
        result = method(self, *args, **kwargs)
        return result if result is self else self._like_self_(result)

    return derive


def _with_read_hooks(method: Callable[..., Value]) -> Callable[..., Value]:
    """Pass the tensors that a method reads through the hooks."""

    @functools.wraps(method)
    def read(self: TensorDictParams, *args: Value, **kwargs: Value) -> Value:
        found = method(self, *args, **kwargs)
        if not self._read_hooks_:
            return found
        if isinstance(found, ItemsView):
            return [(key, self._hooked_(value)) for key, value in found]
        return (
            [*map(self._hooked_, found)] if isinstance(found, ValuesView) else self._hooked_(found)
        )

    return read


class TensorDictParams(Wrapper, TensorDictBase, nn.Module):  # type: ignore[misc]  # Where both have a method, it acts as a container.
    """A tensordict whose tensors a module can hold, train, move and save as its own.

    It wraps its argument without a copy, and converts the leaves in place: those in float16,
    float32 or float64 to parameters, all others to buffers. Their names are the nested keys,
    joined with dots. `clone`, `copy`, `rename` and `to` keep the class. Other operations return
    a `TensorDict` that is still connected to the parameters.

    Args:
        parameters: A container in memory, or a dict.
        no_convert: Make a buffer of every tensor that is not a parameter yet.
        lock: Lock the wrapped container, so that its keys change only through this one.
        **kwargs: The entries, instead of `parameters`.
    """

    __module__ = "tensordict.nn.params"  # Pickles and pytree specs name the class by this path.

    no_convert: bool
    _guards_source_: bool = False
    _read_hooks_: tuple[ReadHook, ...] = ()

    def __init__(
        self,
        parameters: TensorCollection | Mapping[Any, Value] | None = None,  # Any: any kind of key.
        *,
        no_convert: bool = False,
        lock: bool = False,
        **kwargs: Value,
    ) -> None:
        if parameters is not None and kwargs:
            raise TypeError(
                f"Pass parameters or entries, not both. Got the entries {list(kwargs)}."
            )
        source = parameters if isinstance(parameters, Node) else TensorDict(kwargs or parameters)
        _check_in_memory(source)
        self._attach_(
            unwrapped(source) if isinstance(source, TensorDictParams) else source, no_convert
        )
        self._convert_({})
        if lock:
            locking.lock(source)
        self._guards_source_ = self._locked_

    def _attach_(self, source: Node, no_convert: bool) -> Self:
        self._adopt_(source)
        nn.Module.__init__(self)
        self.__dict__.update(_parameters=Registry(source, True), _buffers=Registry(source, False))
        self.no_convert = no_convert
        return self

    def _convert_(self, former: Mapping[KeyPath, object]) -> None:
        """Make a parameter or a buffer of each plain tensor, unless it is among the former ones."""
        for path, leaf in walk.leaves(self).items():
            if isinstance(leaf, Tensor) and former.get(path) is not leaf and _is_plain(leaf):
                trained = not self.no_convert and leaf.dtype in _TRAINED_DTYPES
                converted = nn.Parameter(leaf.detach()) if trained else _as_buffer(leaf)
                walk.holder_of(self, path)._bind_(path[-1], converted)

    def _like_self_(self, result: Node) -> Self:
        models = walk.leaves(self)
        made: dict[int, Tensor] = {}  # By the `id` of the model, so that tied tensors stay tied.
        for path, leaf in walk.leaves(result).items():
            if isinstance(leaf, Tensor) and _is_plain(leaf):
                model = models.get(path, leaf)
                if id(model) not in made:
                    made[id(model)] = _in_role_of(model, leaf)
                walk.holder_of(result, path)._bind_(path[-1], made[id(model)])
        like = object.__new__(type(self))._attach_(result, self.no_convert)
        like._undo_, like._read_hooks_ = result._undo_, self._read_hooks_
        return like

    # As a container.

    def _wrap_(self, source: Node, reason: Reason = Reason.REBUILD) -> Self:
        return source  # type: ignore[return-value]  # A result is no leaf, so it has no parameters.

    def _transact_(self, make_plan: Callable[[Plan], object]) -> None:
        Node._transact_(self, make_plan)  # Through `_commit_` here, and not that of the source.

    def _commit_(self, plan: Plan) -> None:
        former = walk.leaves(self)
        super()._commit_(plan)
        self._convert_(former)

    def register_get_post_hook(self, hook: ReadHook) -> None:
        """Call `hook(self, tensor)` on each tensor that is read. A result replaces the tensor."""
        self._read_hooks_ = (*self._read_hooks_, hook)

    def _hooked_(self, value: Value) -> Value:
        for hook in self._read_hooks_ if isinstance(value, Tensor) else ():
            changed = hook(self, value)
            value = value if changed is None else changed
        return value

    if not TYPE_CHECKING:  # The signatures are the inherited ones.
        __getitem__ = _with_read_hooks(TensorDictBase.__getitem__)
        get = _with_read_hooks(TensorDictBase.get)
        items = _with_read_hooks(TensorDictBase.items)
        values = _with_read_hooks(TensorDictBase.values)

        copy = _keeping_class(TensorDictBase.copy)
        cpu = _keeping_class(TensorDictBase.cpu)
        cuda = _keeping_class(TensorDictBase.cuda)
        rename = _keeping_class(TensorDictBase.rename)
        to = _keeping_class(TensorDictBase.to)

        @functools.wraps(TensorDictBase.clone)
        def clone(self, recurse=True):
            if recurse and any(map(nn.parameter.is_lazy, walk.tensors(self))):
                return locking.unlock(copy.deepcopy(self))  # torch refuses to clone them.
            return self._like_self_(TensorDictBase.clone(self, recurse))

        @functools.wraps(TensorDictBase.share_memory_)
        def share_memory_(self):
            # Sharing locks the wrapped container, as `lock=True` does.
            self._guards_source_ = not self.is_locked
            return TensorDictBase.share_memory_(self)

        @classmethod
        @functools.wraps(TensorDictBase.from_dict.__func__)
        def from_dict(cls, *args, **kwargs):
            return cls(TensorDict.from_dict(*args, **kwargs))

        apply_ = _in_place(TensorDictBase.apply_)
        copy_ = _in_place(TensorDictBase.copy_)
        fill_ = _in_place(TensorDictBase.fill_)
        masked_fill_ = _in_place(TensorDictBase.masked_fill_)
        set_ = _in_place(TensorDictBase.set_)
        set_at_ = _in_place(TensorDictBase.set_at_)
        update_ = _in_place(TensorDictBase.update_)
        update_at_ = _in_place(TensorDictBase.update_at_)
        zero_ = _in_place(TensorDictBase.zero_)

        __delitem__ = _writing(TensorDictBase.__delitem__)
        __setitem__ = _writing(TensorDictBase.__setitem__)
        del_ = _writing(TensorDictBase.del_)
        pop = _writing(TensorDictBase.pop)
        rename_key_ = _writing(TensorDictBase.rename_key_)
        set = _writing(TensorDictBase.set)
        update = _writing(TensorDictBase.update)

        @TensorDictBase.is_locked.getter
        def is_locked(self):
            """Whether writes through this container are refused too."""
            return self._locked_ and not self._guards_source_

        def lock_(self):
            """Lock this container, for writes through it as well."""
            self._guards_source_ = False
            return TensorDictBase.lock_(self)

        def __setattr__(self, name, value):
            if "." in name:  # As `load_state_dict(assign=True)` does. torch would refuse the name.
                self._buffers[name] = value
            else:
                nn.Module.__setattr__(self, name, value)

        def __getattr__(self, name):
            source = self.__dict__.get("_source_")
            if source is None or name not in source._keys_():
                return nn.Module.__getattr__(self, name)
            child = walk.child_of(source, name)
            # torch follows a dotted name through attributes, and expects a module at each step.
            return (
                self[name]
                if child is None
                else object.__new__(type(self))._attach_(child, self.no_convert)
            )

    def __hash__(self) -> int:  # torch keeps modules in sets.
        return id(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(params={self._source_!r})"

    def __copy__(self) -> Self:
        return self._like_self_(coerce.shallow_copy(self))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return _restore(type(self), copy.deepcopy(self._state_(), memo))

    def __reduce_ex__(
        self, protocol: SupportsIndex
    ) -> tuple[Callable[..., Value], tuple[Value, ...]]:
        return _restore, (class_reference(type(self), protocol), self._state_())

    def _state_(self) -> dict[str, Value]:
        derived = ("_parameters", "_buffers", "_undo_", "_open_blocks_")
        return {name: value for name, value in self.__dict__.items() if name not in derived}

    # As a module.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        nn.Module._apply(self, fn, recurse)  # type: ignore[no-untyped-call]  # In torch.
        devices = set()
        for path, holder, entry in walk.entries(self):
            if isinstance(entry, Tensor):
                devices.add(entry.device)
                if (marked := _as_buffer(entry)) is not entry:
                    holder._bind_(path[-1], marked)
        if self._device_ is not None and len(devices) == 1:
            resize.record_device(self, devices.pop())
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Value],
        prefix: str,
        local_metadata: dict[str, Value],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # torch takes each dotted name for that of a submodule, and would report it.
        doubted: list[str] = []
        nn.Module._load_from_state_dict(
            self, state_dict, prefix, local_metadata, strict, missing_keys, doubted, error_msgs
        )
        known = {prefix + ".".join(path) for path, _, e in walk.entries(self) if walk.is_tensor(e)}
        layout = ("__batch_size", "__device")  # PyPI's tensordict 0.10 saved these as entries.
        unexpected_keys += [n for n in doubted if n not in known and not n.endswith(layout)]
        record = {name: v for name, v in local_metadata.items() if name not in _NOT_LOADED}
        if record:
            loader = state_dicts.Loader(self, None)
            loader.read_record(record, ())
            loader.write(in_place=True)


@pickled_as("params", safe=True)
def _restore(cls: type[P], state: dict[str, Value]) -> P:
    if not (issubclass(cls, TensorDictParams) and isinstance(state["_source_"], Node)):
        raise TypeError(f"Expected a pickled TensorDictParams, but got a {cls.__name__}.")
    params = object.__new__(cls)._attach_(state["_source_"], state["no_convert"])
    params.__dict__.update(state)
    return params


def _is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is neither a parameter nor a buffer, and can be made one."""
    if is_parameter(tensor) or is_compiling() or nn.parameter.is_lazy(tensor):
        return False
    return not isinstance(tensor, nn.Buffer)


def _in_role_of(model: Entry, tensor: Tensor) -> Tensor:
    """A parameter where the model is one and the dtype allows it, and else a buffer."""
    if isinstance(model, nn.Parameter) and (tensor.is_floating_point() or tensor.is_complex()):
        return nn.Parameter(tensor.detach(), model.requires_grad)
    return nn.Buffer(tensor.detach())


def _as_buffer(tensor: Tensor) -> Tensor:
    # nn.Buffer detaches, which would cut off the gradient of an expanded parameter.
    return nn.Buffer(tensor) if _is_plain(tensor) and not tensor.requires_grad else tensor


def _check_in_memory(node: Node) -> None:
    below = [(path, as_child(entry)) for path, _, entry in walk.entries(node)]
    for path, container in [((), node), *below]:
        if container is not None and not isinstance(unwrapped(container), TensorDict):
            place = f" at {show_key(path)}" if path else ""
            raise RuntimeError(
                f"Parameters must be in a dense container in memory, but found a "
                f"{type(unwrapped(container)).__name__}{place}. Convert it with to_tensordict()."
            )


modules.Later.params = TensorDictParams
