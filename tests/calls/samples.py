"""The variables of the table's rows, made with whichever `tensordict` is imported.

Only the API that this package has in common with PyPI's tensordict is used.
"""

import collections
import copy
import dataclasses
import io
import pickle
import tempfile
import types
from functools import cache, cached_property, lru_cache
from pathlib import Path

import numpy
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

import tensordict
from tensordict import LazyStackedTensorDict, NonTensorData, TensorClass, TensorDict, nn
from tests.calls.processes import second_process, second_rank

MEMBERS = 4
COLUMNS = {"tiny": 6, "large": 256}
LARGE = 2**20  # The numbers in a large container: 4 MiB.
PATHS = {
    "flat": [(name,) for name in "abcdefgh"],
    "deep": [("a",), ("b",), *[("n",) * level + ("x",) for level in range(1, 9)]],
    "wide": [("a",), ("b",), *[(f"k{number}",) for number in range(2, 100)]],
}
GLOBALS = {
    **{name: getattr(tensordict, name) for name in ("TensorDict", "LazyStackedTensorDict")},
    **{name: getattr(tensordict, name) for name in ("NonTensorData", "NonTensorStack")},
    **dict(tensordict=tensordict, torch=torch, nn=nn, F=torch.nn.functional, numpy=numpy),
    **dict(copy=copy, io=io, pickle=pickle, pytree=pytree, dataclasses=dataclasses),
}


def nest(leaves):
    tree = {}
    for (*parents, name), leaf in leaves.items():
        level = tree
        for parent in parents:
            level = level.setdefault(parent, {})
        level[name] = leaf
    return tree


def define(name, fields, **defaults):
    """A tensorclass that pickle finds in this module."""
    body = {"__annotations__": fields, "__module__": __name__, **defaults}
    globals()[name] = types.new_class(name, (TensorClass,), exec_body=lambda ns: ns.update(body))
    return globals()[name]


@cache
def level_class(level):
    below = {"n": level_class(level + 1)} if level < 8 else {}
    return define(f"Level{level}", {"x": Tensor, **below})


@cache
def root_class(layout, contents):
    fields = {path[0]: Tensor if len(path) == 1 else level_class(1) for path in PATHS[layout]}
    strings = {"note": str, "label": str} if contents == "strings" else {}
    name = f"{layout.title()}{contents.title()}"
    return define(name, {**fields, **strings, "extra": Tensor | None}, extra=None)


@cache
def drawn(layout, size, seed):
    """Numbers between 0.1 and 0.9, on which every function of the table is defined."""
    paths, batch = PATHS[layout], (MEMBERS, COLUMNS[size])
    features = 2 if size == "tiny" else LARGE // (len(paths) * batch[0] * batch[1])
    generator = torch.Generator().manual_seed(seed)
    return {p: torch.rand(*batch, features, generator=generator) * 0.8 + 0.1 for p in paths}


def same(value):
    return value


class Stacked(torch.nn.Module):
    """A module with a parameter at each path."""

    def __init__(self, tree):
        super().__init__()
        for name, value in tree.items():
            child = Stacked(value) if isinstance(value, dict) else torch.nn.Parameter(value)
            setattr(self, name, child)

    def forward(self, x):
        return x * self.a


class Samples:
    """The variables of one scene, each made on first use.

    The batch size is `[4, columns]`, and a lazy stack has 4 members. With strings, `note` is one
    value for the whole batch, and `label` differs along the first dimension. A tensorclass has an
    optional field `extra`, so that rows can add that key to any container.
    """

    def __init__(self, scene):
        self.scene = scene
        self.columns = COLUMNS[scene.size]
        self.batch = (MEMBERS, self.columns)
        self.paths = PATHS[scene.layout]
        self.key = self.paths[-1] if scene.layout == "deep" else self.paths[-1][0]
        self.parent = self.paths[-1][:-1]
        self.same = same

    def scope(self, call):
        wanted = [name for name in call.variables if name in vars(self) or name in vars(Samples)]
        return {**GLOBALS, **{name: getattr(self, name) for name in wanted}}

    def _leaves(self, seed, change=Tensor.clone):
        numbers = drawn(self.scene.layout, self.scene.size, seed)
        return {path: change(leaf) for path, leaf in numbers.items()}

    def _strings(self, member):
        return {"note": "note", "label": f"r{member}"} if self.scene.contents == "strings" else {}

    def _member(self, seed, member, change=Tensor.clone):
        tree = nest(self._leaves(seed, lambda leaf: change(leaf[member])))
        return TensorDict({**tree, **self._strings(member)}, self.batch[1:])

    def _dense(self, seed, change=Tensor.clone):
        td = TensorDict(nest(self._leaves(seed, change)), self.batch)
        if self.scene.contents == "strings":
            labels = [NonTensorData(f"r{i}", batch_size=self.batch[1:]) for i in range(MEMBERS)]
            td["note"], td["label"] = "note", torch.stack(labels)
        if self.scene.variant == "unbatched":
            td["scale"] = change(tensordict.UnbatchedTensor(torch.linspace(0.2, 0.6, 5)))
        return td

    def _typed(self, td, level=0):
        if "n" in td.keys():  # noqa: SIM118
            td["n"] = self._typed(td["n"], level + 1)
        return (level_class(level) if level else self.cls).from_tensordict(td)

    def _column(self, seed, column, change):
        return TensorDict(nest(self._leaves(seed, lambda leaf: change(leaf[:, column]))), [MEMBERS])

    def _container(self, seed, change=Tensor.clone):
        if self.scene.variant == "sideways":
            columns = [self._column(seed, column, change) for column in range(self.columns)]
            return LazyStackedTensorDict(*columns, stack_dim=1)
        if self.scene.container == "lazy":
            return LazyStackedTensorDict(*[self._member(seed, i, change) for i in range(MEMBERS)])
        td = self._dense(seed, change)
        return self._typed(td) if self.scene.container == "tensorclass" else td

    # Containers of the scene's kind.

    @cached_property
    def cls(self):
        if self.scene.container == "tensorclass":
            return root_class(self.scene.layout, self.scene.contents)
        return TensorDict if self.scene.container == "dense" else LazyStackedTensorDict

    @cached_property
    def td(self):
        return self._container(0)

    @cached_property
    def other(self):
        return self._container(1)

    @cached_property
    def third(self):
        return self._container(2)

    @cached_property
    def locked(self):
        return self._container(0).lock_()

    @cached_property
    def named(self):
        td = self._container(0)
        td.names = ["row", "column"]
        return td

    @cached_property
    def flags(self):
        return self._container(0, lambda leaf: leaf > 0.5)

    @cached_property
    def other_flags(self):
        return self._container(1, lambda leaf: leaf > 0.5)

    @cached_property
    def trainable(self):
        return self._container(0, lambda leaf: leaf.clone().requires_grad_())

    @cached_property
    def trained(self):
        def with_gradient(leaf):
            leaf = leaf.clone().requires_grad_()
            leaf.grad = torch.ones_like(leaf)
            return leaf

        return self._container(0, with_gradient)

    @cached_property
    def steps(self):
        """Four containers of one batch dimension. The members of a lazy stack are dense."""
        members = [self._member(1, member) for member in range(MEMBERS)]
        return list(map(self._typed, members)) if self.scene.container == "tensorclass" else members

    @cached_property
    def row(self):
        td = self._member(2, 1)
        return self._typed(td) if self.scene.container == "tensorclass" else td

    @cached_property
    def pair(self):
        """Two rows."""
        return self._container(1)[:2]

    @cached_property
    def uneven(self):
        """Four containers whose one batch dimension differs in length."""
        return [step[: self.columns - place] for place, step in enumerate(self.steps)]

    @cached_property
    def unlike(self):
        """A lazy stack whose members differ in the last dimension of `a`."""
        members = [self._member(0, member) for member in range(MEMBERS)]
        for place, member in enumerate(members):
            member["a"] = torch.cat([member["a"]] * (place + 1), -1)
        return LazyStackedTensorDict(*members)

    @cached_property
    def partial(self):
        """A lazy stack whose first member lacks `b`."""
        members = [self._member(0, member) for member in range(MEMBERS)]
        del members[0]["b"]
        return LazyStackedTensorDict(*members)

    @cached_property
    def word(self):
        return NonTensorData("word", batch_size=[3])

    @cached_property
    def words(self):
        return tensordict.NonTensorStack("a", "b", "c")

    # Tensors and plain data.

    @cached_property
    def value(self):
        """A tensor that fits any entry."""
        return drawn(self.scene.layout, self.scene.size, 2)[("a",)].clone()

    @cached_property
    def value_row(self):
        return self.value[0]

    @cached_property
    def index(self):
        return torch.tensor([2, 0])

    @cached_property
    def mask(self):
        return drawn(self.scene.layout, self.scene.size, 1)[("a",)][..., 0] > 0.5

    @cached_property
    def row_mask(self):
        return torch.tensor([True, False, False, True])

    @cached_property
    def weights(self):
        """A tensor of the batch size."""
        return self.value[..., 0].clone()

    @cached_property
    def picks(self):
        """An index for `gather` along the second dimension."""
        return torch.arange(MEMBERS * 3).reshape(MEMBERS, 3) % 5

    @cached_property
    def tensors(self):
        return nest(self._leaves(1))

    @cached_property
    def plain(self):
        return {**nest(self._leaves(1)), **self._strings(0)}

    @cached_property
    def fields(self):
        """The arguments of a tensorclass's constructor."""
        return {**dict(self._dense(1).items()), **self._strings(0)}

    @cached_property
    def dotted(self):
        leaves = {".".join(path): leaf for path, leaf in self._leaves(0).items()}
        return TensorDict({**leaves, **self._strings(0)}, self.batch)

    @cached_property
    def named_tuple(self):
        return collections.namedtuple("Record", self.plain)(**self.plain)

    @cached_property
    def record(self):
        return dataclasses.make_dataclass("Record", list(self.plain))(**self.plain)

    @cached_property
    def state(self):
        return self._container(1).state_dict()

    @cached_property
    def flattened(self):
        """The leaves and the specification of a pytree."""
        return pytree.tree_flatten(self._container(0))

    @cached_property
    def pickled(self):
        return pickle.dumps(self._container(0))

    # Tables: one batch dimension, and a number or a string in each cell.

    @cached_property
    def table(self):
        columns = self._leaves(0, lambda leaf: leaf[..., 0].flatten().clone())
        td = TensorDict(nest(columns), [MEMBERS * self.columns])
        if self.scene.contents == "strings":
            td["label"] = tensordict.NonTensorStack(*[f"r{row}" for row in range(len(td))])
        return td

    @cached_property
    def frame(self):
        import pandas

        columns = {
            ".".join(p): leaf[..., 0].flatten().numpy() for p, leaf in self._leaves(0).items()
        }
        if self.scene.contents == "strings":
            columns["label"] = [f"r{row}" for row in range(MEMBERS * self.columns)]
        return pandas.DataFrame(columns)

    @cached_property
    def arrow(self):
        import pyarrow

        return pyarrow.Table.from_pandas(self.frame)

    @cached_property
    def structured(self):
        return numpy.asarray(self.frame.select_dtypes("number").to_records(index=False))

    @cached_property
    def grouped(self):
        """A table whose entry `a` holds four distinct integers."""
        return self.table.set("a", torch.arange(MEMBERS * self.columns) % 4)

    @cached_property
    def ragged(self):
        """Four rows of two jagged tensors."""

        def jagged(leaf):
            rows = [row[: self.columns - place] for place, row in enumerate(leaf)]
            return torch.nested.nested_tensor(rows, layout=torch.jagged)

        first = {path: leaf for path, leaf in self._leaves(0).items() if path[0] in ("a", "b")}
        return TensorDict(nest({path: jagged(leaf) for path, leaf in first.items()}), [MEMBERS])

    # Modules.

    @cached_property
    def module(self):
        return Stacked(nest(self._leaves(0)))

    @cached_property
    def other_module(self):
        return Stacked(nest(self._leaves(1)))

    @cached_property
    def params(self):
        return TensorDict(nest(self._leaves(1, lambda leaf: torch.nn.Parameter(leaf.clone()))))

    @cached_property
    def held(self):
        return nn.TensorDictParams(self.params)

    @cached_property
    def step(self):
        return nn.TensorDictModule(torch.add, in_keys=["a", self.key], out_keys=["extra"])

    @cached_property
    def sequence(self):
        last = nn.TensorDictModule(torch.neg, in_keys=["extra"], out_keys=["b"])
        return nn.TensorDictSequential(self.step, last)

    @cached_property
    def policy(self):
        return nn.ProbabilisticTensorDictModule(
            in_keys={"loc": "a", "scale": self.key},
            out_keys=["extra"],
            distribution_class=torch.distributions.Normal,
        )

    # Files and processes.

    @cached_property
    def _folder(self):
        return tempfile.TemporaryDirectory()

    @cached_property
    def path(self):
        """A name that does not exist yet."""
        return str(Path(self._folder.name, "new"))

    def _written(self, name, write):
        path = str(Path(self._folder.name, name))
        write(path)
        return path

    @cached_property
    def directory(self):
        return self._written("directory", self._container(1).memmap)

    @cached_property
    def mapped(self):
        return self._container(0).memmap_(str(Path(self._folder.name, "mapped")))

    @cached_property
    def archive(self):
        return self._written("saved.tdz", self._container(1).save)

    @cached_property
    def block(self):
        return self._written("block.bin", self._container(1).consolidate)

    @cached_property
    def safetensors(self):
        td = self._container(1)
        return self._written("saved.safetensors", lambda path: tensordict.to_safetensors(td, path))

    @cached_property
    def h5(self):
        return self._written("saved.h5", lambda path: self._dense(1).to_h5(path).close())

    @cached_property
    def zarr(self):
        return self._written("saved.zarr", self._dense(1).to_zarr)

    @cached_property
    def csv(self):
        return self._written("saved.csv", lambda path: self.frame.to_csv(path, index=False))

    @cached_property
    def json(self):
        return self._written("saved.json", lambda path: self.frame.to_json(path, orient="records"))

    @cached_property
    def parquet(self):
        return self._written("saved.parquet", self.frame.to_parquet)

    @cached_property
    def pool(self):
        return second_process()

    @cached_property
    def partner(self):
        """A function that runs source text on rank 1, while this rank makes a call."""
        pool = second_rank()

        def together(source, call):
            theirs = pool.apply_async(run_as_partner, (self.scene, source))
            result = call()
            theirs.get()
            return result

        return together


@lru_cache(maxsize=1)
def partner_samples(scene, source):
    """The same for each repeat of a row, and new for the next row."""
    return Samples(scene)


def run_as_partner(scene, source):
    exec(source, {**GLOBALS, "td": partner_samples(scene, source).other})
