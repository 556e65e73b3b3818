"""Right programs about graphs. A comment `# old => new` plants a mistake in its line."""

# fmt: off

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn
from torch.nn import functional as F

import tensordict
from tensordict import TensorClass


class Graph(TensorClass):
    x: Float[Tensor, "n d"]
    edges: Int64[Tensor, "2 e"]
    weight: Float[Tensor, "e"] | None = None


@dataclass
class Molecule:
    positions: Float[Tensor, "atoms 3"]
    charges: Float[Tensor, "atoms"]


@tensordict.dry_run
def degrees(graph: Graph) -> Int64[Tensor, "n"]:
    return torch.bincount(graph.edges[0], minlength=len(graph.x))  # len(graph.x) => graph.x.shape[1]


@tensordict.dry_run
def gather_messages(graph: Graph) -> Float[Tensor, "n d"]:
    source, target = graph.edges
    messages = graph.x[source]
    if graph.weight is not None:  # graph.weight is not None => True
        messages = messages * graph.weight[:, None]
    return torch.zeros_like(graph.x).index_add(0, target, messages)


@tensordict.dry_run
def normalised_adjacency(adjacency: Float[Tensor, "n n"]) -> Float[Tensor, "n n"]:
    scale = adjacency.sum(-1).rsqrt()
    return scale[:, None] * adjacency * scale  # * scale => @ scale


@tensordict.dry_run
def with_self_loops(graph: Graph) -> Graph:
    loops = torch.arange(len(graph.x)).expand(2, -1)
    weight = None if graph.weight is None else F.pad(graph.weight, (0, len(graph.x)), value=1.0)
    return Graph(graph.x, torch.cat([graph.edges, loops], 1), weight)  # , weight) => , graph.weight)


@tensordict.dry_run
def nearest(points: Float[Tensor, "n 3"], k: int = 16) -> Int64[Tensor, "n k"]:
    return torch.cdist(points, points).topk(k, dim=1, largest=False).indices  # dim=1 => dim=0


@tensordict.dry_run
def coulomb_energy(molecule: Molecule) -> Float[Tensor, ""]:
    gaps = (molecule.positions[:, None] - molecule.positions).norm(dim=-1)  # dim=-1 => dim=0
    pairs = molecule.charges[:, None] * molecule.charges
    return (pairs / (gaps + 1e-6)).triu(1).sum()


@tensordict.dry_run
def mean_pool(x: Float[Tensor, "n d"], member: Int64[Tensor, "n"], graphs: int) -> Float[Tensor, "graphs d"]:
    totals = x.new_zeros(graphs, x.shape[1]).index_add_(0, member, x)
    return totals / torch.bincount(member, minlength=graphs).clamp(min=1)[:, None]  # [:, None] => [None]


@tensordict.dry_run
def link_loss(z: Float[Tensor, "n d"], edges: Int64[Tensor, "2 e"], real: Float[Tensor, "e"]) -> Float[Tensor, ""]:
    scores = (z[edges[0]] * z[edges[1]]).sum(-1)  # sum(-1) => sum(-1, keepdim=True)
    return (scores.sigmoid() - real).square().mean()


@tensordict.dry_run
def to_half(graph: Graph) -> tuple[Tensor, Tensor]:
    return graph.x.bfloat16(), graph.edges  # graph.edges => graph.edges.bfloat16()


@tensordict.dry_run
def spectral_positions(adjacency: Float[Tensor, "n n"], k: int) -> Float[Tensor, "n k"]:
    laplacian = adjacency.sum(-1).diag() - adjacency
    return torch.linalg.eigh(laplacian).eigenvectors[:, 1 : k + 1]  # [:, 1 : k + 1] => [1 : k + 1]


@tensordict.dry_run
class GraphAttention(nn.Module):
    def __init__(self, d: int, out: int, heads: int = 2) -> None:
        super().__init__()
        self.heads, self.project = heads, nn.Linear(d, heads * out)
        self.score = nn.Parameter(torch.randn(2, heads, out))

    def forward(self, x: Float[Tensor, "n d"], linked: Bool[Tensor, "n n"]) -> Float[Tensor, "n heads*out"]:
        h = self.project(x).view(len(x), self.heads, -1).transpose(0, 1)
        left, right = torch.einsum("hnf,shf->shn", h, self.score)
        scores = F.leaky_relu(left[:, :, None] + right[:, None]).masked_fill(~linked, -1e9)
        return (scores.softmax(-1) @ h).transpose(0, 1).reshape(len(x), -1)  # .transpose(0, 1).reshape => .reshape
