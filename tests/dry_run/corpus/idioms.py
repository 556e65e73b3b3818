"""Right programs whose spelling a dry run could trip over. None may draw a report."""

# fmt: off

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NotRequired, Self, TypedDict, TypeVar

import numpy as np
import torch
from beartype import beartype
from jaxtyping import BFloat16, Bool, Float, Int, Shaped, jaxtyped
from torch import Tensor, distributions, nn
from torch.nn import functional as F

import tensordict
from tensordict import PerRow, TensorClass, TensorDict, TypedTensorDict, tensorclass
from tensordict import dry_run as checked
from tensordict.nn import TensorClassModuleBase, TensorDictModule, TensorDictSequential

if TYPE_CHECKING:
    from jaxtyping import Float32


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


class Next(TensorClass):
    reward: Float[Tensor, "*batch"]
    done: Bool[Tensor, "*batch"]


class Step(TensorClass):
    obs: Float[Tensor, "*batch obs"]
    action: Int[Tensor, "*batch"]
    next: Next
    note: PerRow[str]
    hidden: Float[Tensor, "*batch memory"] | None = None
    gamma: float = 0.99

    @checked
    def chosen(self: Shaped[Step, "b"], q: Float[Tensor, "b actions"]) -> Float[Tensor, "b"]:
        return q.gather(-1, self.action[:, None])[:, 0]

    @checked
    def centred(self) -> Self:
        return self.replace(obs=self.obs - self.obs.mean(0))

    @property
    @checked
    def norms(self) -> Float[Tensor, "*batch"]:
        return self.obs.norm(dim=-1)

    @staticmethod
    @checked
    def outer(a: Float[Tensor, "n"], b: Float[Tensor, "m"]) -> Float[Tensor, "n m"]:
        return a[:, None] * b

    @checked
    @classmethod
    def width(cls, x: Float[Tensor, "b d"]) -> int:
        return x.shape[-1]


@tensorclass
class Point:
    xyz: Float[Tensor, "*batch 3"]
    kind: Literal["a", "b"]


class Text(TypedTensorDict):
    tokens: Int[Tensor, "*batch seq"]
    attention_mask: Int[Tensor, "*batch seq"]
    score: NotRequired[Float[Tensor, "*batch"]]


class Parts(TypedDict):
    mean: Float[Tensor, "b d"]
    extra: NotRequired[float]


@dataclass
class Config:
    d_model: int = 16
    heads: int = 4
    vocab: int = 50
    max_len: int = 64
    sizes: list[int] = field(default_factory=list)


T = TypeVar("T", bound=Step)


@checked
def relative_positions(x: Float32[Tensor, "b t d"]) -> Float[Tensor, "b t d"]:
    bias = -(torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])).abs()
    return (x @ x.mT + bias).softmax(-1) @ x


@checked
def ranking_loss(score: Float[Tensor, "b"], label: Int[Tensor, "b"]) -> Float[Tensor, ""]:
    better = label.unsqueeze(1) > label
    return (F.softplus(score.unsqueeze(1) - score) * better).mean()


@checked
def kernel_distance(x: Float[Tensor, "n d"]) -> Float[Tensor, ""]:
    squares = x.square().sum(-1)
    return (squares[:, None] + squares - 2 * x @ x.T).mean()


@checked
def pair_costs(a: Float[Tensor, "n"], b: Float[Tensor, "n"]) -> Float[Tensor, "n n"]:
    return (a[:, None] - b).abs()


@checked
def outer_of_literals(v: Float[Tensor, "b 3"]) -> Float[Tensor, "3 3"]:
    return v.mean(0, keepdim=True).T * v.std(0)


@checked
def gaussian(x: Float[Tensor, "b d"], cov: Float[Tensor, "d d"]) -> Float[Tensor, "b"]:
    return distributions.MultivariateNormal(x.mean(0), cov).log_prob(x)


@checked
def mixture(x: Float[Tensor, "b"], loc: Float[Tensor, "b k"], p: Float[Tensor, "b k"]) -> Float[Tensor, "b"]:
    parts = distributions.Normal(loc, p)
    return distributions.MixtureSameFamily(distributions.Categorical(p), parts).log_prob(x)


@checked
def entropy(p: Float[Tensor, "b k"]) -> Float[Tensor, "b"]:
    assert torch.allclose(p.sum(-1), torch.tensor(1.0))
    return -(p * p.log()).sum(-1)


@checked
def group_advantage(reward: Float[Tensor, "b"], group: int) -> Float[Tensor, "b"]:
    groups = reward.view(-1, group)
    return (groups - groups.mean(1, keepdim=True)).flatten()


@checked
def rotary(x: Float[Tensor, "b heads t d"]) -> Float[Tensor, "b heads t d"]:
    angle = torch.arange(x.shape[-2])[:, None] * 10000 ** -torch.linspace(0, 1, x.shape[-1] // 2)
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * angle.cos() - odd * angle.sin(), even * angle.sin() + odd * angle.cos()], -1).flatten(-2)


@checked
def time_distributed(x: Float[Tensor, "b t d"]) -> Float[Tensor, "t b d"]:
    b, t, d = x.shape
    return x.transpose(0, 1).reshape(t * b, d).tanh().view(t, b, d)


@checked
def channel_shuffle(x: Float[Tensor, "b c h w"], groups: int = 2) -> Float[Tensor, "b c h w"]:
    b, c, h, w = x.shape
    return x.view(b, groups, c // groups, h, w).transpose(1, 2).reshape(b, c, h, w)


@checked
def principal_axes(x: Float[Tensor, "n d"]) -> Float[Tensor, "d d"]:
    return torch.linalg.svd(x, full_matrices=False).Vh


@checked
def masked_mean(x: Float[Tensor, "*batch t"], mask: Bool[Tensor, "*batch t"] | None = None) -> Float[Tensor, "*batch"]:
    return x.mean(-1) if mask is None else (x * mask).sum(-1) / mask.sum(-1)


@checked
def scaled(x: Float[Tensor, "b d"], scale: Float[Tensor, "#b #d"] | float) -> Float[Tensor, "b d"]:
    return x * scale


@checked
def either(ids: Int[Tensor, "b t"] | None = None, vectors: Float[Tensor, "b t d"] | None = None) -> int:
    if ids is None and vectors is None:
        raise ValueError("Give ids or vectors.")
    return len(ids if ids is not None else vectors)


@checked
def insists(steps: Shaped[Step, "b"]) -> Float[Tensor, "b memory"]:
    assert steps.hidden is not None
    return steps.hidden


@checked
def reduced(x: Float[Tensor, "b d"], mode: Mode, how: Literal["rows", "all"], keep: bool) -> Tensor:
    total = x.sum(-1, keepdim=keep) if how == "rows" else x.sum()
    return total if mode is Mode.SUM else total / len(x)


@checked
def truncated(text: Text, length: int) -> Text:
    return text.replace(tokens=text.tokens[:, :length], attention_mask=text.attention_mask[:, :length])


@checked
def additive_mask(text: Shaped[Text, "b"], x: BFloat16[Tensor, "b seq d"]) -> BFloat16[Tensor, "b seq"]:
    return (1 - text.attention_mask.to(x.dtype)) * F.one_hot(text.tokens, 4).to(x.dtype).sum(-1)


@checked
def first_step(steps: Step) -> Step:
    return steps[:, 0]


@checked
def weighted(steps: Step, weight: Float[Tensor, "b"]) -> Float[Tensor, "b"]:
    return steps.next.reward * weight


@checked
def same_class(steps: T) -> T:
    return steps.clone()


@checked
def collated(steps: Sequence[Shaped[Step, "t"]]) -> Shaped[Step, "b t"]:
    return tensordict.stack(list(steps))


@checked
def minibatches(steps: Shaped[Step, "b"], size: int = 4) -> Iterator[Shaped[Step, "rows"]]:
    yield from steps.split(size)


@checked
def moved(points: Shaped[Point, "n"], device: torch.device, dtype: torch.dtype) -> Shaped[Point, "n"]:
    return points.to(device, dtype)


@checked
def on_the_gpu(x: Float[Tensor, "b d"], device: str = "cuda") -> Float[Tensor, "b d"]:
    return x.cuda() + torch.ones(x.shape[-1], device="cuda:0").to(device)


@checked
def pinned(points: Shaped[Point, "n"], x: Float[Tensor, "n"]) -> Shaped[Point, "n"]:
    torch.empty(x.shape, pin_memory=True).copy_(x.pin_memory())
    moved = points.pin_memory().to("cuda", non_blocking=True)
    torch.cuda.synchronize()
    return moved.cuda()


@checked
def parts(x: Float[Tensor, "b t d"]) -> tuple[Parts, dict[str, Float[Tensor, ""]], list[Float[Tensor, "b d"]]]:
    return {"mean": x.mean(1)}, {"top": x.max()}, list(x.unbind(1))


@checked
def from_numpy(x: Float[np.ndarray, "n d"]) -> tuple[Float[Tensor, "d"], float]:
    return torch.from_numpy(x.mean(0)), x.mean()


@checked
def filled(size: int, fill: float) -> Float[Tensor, "{size} {size}+1"]:
    return torch.full((size, size + 1), fill)


@checked
def resized(x: Float[Tensor, "b c h w"], size: tuple[int, int]) -> Float[Tensor, "b c new_h new_w"]:
    return F.interpolate(x, size)


@checked
def error(predicted: Tensor, target: Float[Tensor, "..."], *more: object, **options: object) -> Tensor:
    return (predicted - target).abs().mean()


@torch.no_grad()
@checked
def to_numpy(x: Float[Tensor, "b 4"]) -> Float[np.ndarray, "b 2"]:
    return nn.Linear(4, 2)(x).numpy()


@checked
@jaxtyped(typechecker=beartype)
def already_checked(x: Float[Tensor, "b d"]) -> Float[Tensor, "d"]:
    return x.sum(0)


@checked
@functools.lru_cache
def sinusoids(length: int, width: int) -> Float[Tensor, "length width"]:
    table = torch.zeros(length, width)
    angle = torch.arange(length).unsqueeze(1) * torch.exp(torch.arange(0, width, 2) * -math.log(1e4) / width)
    table[:, 0::2], table[:, 1::2] = angle.sin(), angle.cos()
    return table


@checked
def per_row(x: Float[Tensor, "b d"], y: Float[Tensor, "b"]) -> Float[Tensor, "b d"]:
    return torch.vmap(lambda row, scale: row * scale)(x, y)


@checked
def optional_input(x: Float[Tensor, "b 4"]) -> Float[Tensor, "b 4"]:
    net = TensorDictSequential(TensorDictModule(nn.GRUCell(4, 4), ["x", "state"], ["state"]))
    return net(TensorDict(x=x, batch_size=len(x)))["state"]


@checked
class Attention(nn.Module):
    def __init__(self, d: int, heads: int, kv_heads: int, dropout: float = 0.1) -> None:
        super().__init__()
        if d % heads or heads % kv_heads:
            raise ValueError("The heads must divide the width.")
        self.heads, self.kv_heads = heads, kv_heads
        self.q, self.kv = nn.Linear(d, d), nn.Linear(d, 2 * kv_heads * (d // heads))

    def forward(self, x: Float[Tensor, "b t d"], mask: Bool[Tensor, "b t"] | None = None) -> Float[Tensor, "b t d"]:
        b, t, d = x.shape
        q = self.q(x).view(b, t, self.heads, -1).transpose(1, 2)
        k, v = self.kv(x).view(b, t, 2, self.kv_heads, -1).permute(2, 0, 3, 1, 4)
        allowed = None if mask is None else mask[:, None, None]
        return F.scaled_dot_product_attention(q, k, v, allowed, enable_gqa=True).transpose(1, 2).reshape(b, t, d)


@checked
class Language(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed = nn.Embedding(config.vocab, config.d_model)
        self.positions = nn.Embedding(config.max_len, config.d_model)
        self.mix = nn.MultiheadAttention(config.d_model, config.heads, batch_first=True)

    def forward(self, text: Shaped[Text, "b"]) -> Float[Tensor, "b seq {self.config.vocab}"]:
        return self.features(text.tokens) @ self.embed.weight.T

    @checked
    def features(self, tokens: Int[Tensor, "b t"]) -> Float[Tensor, "b t d_model"]:
        x = self.embed(tokens) + self.positions(torch.arange(tokens.shape[1]))
        return self.mix(x, x, x)[0]


@checked
class Learned(nn.Module):
    def __init__(self, vocab: int, width: int, layers: int, max_len: int) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(vocab, width), nn.Parameter(torch.zeros(max_len, width))
        self.blocks = nn.Sequential(*[nn.TransformerEncoderLayer(width, 6, 8, batch_first=True) for _ in range(layers)])

    def forward(self, tokens: Int[Tensor, "b t"]) -> Float[Tensor, "b t width"]:
        return self.blocks(self.embed(tokens) + self.positions[: tokens.shape[1]])


@checked
class Fixed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = 12
        self.layers = nn.Linear(self.features, 2)

    def forward(self, x: Float[Tensor, "b features"]) -> Float[Tensor, "b 2"]:
        return self.layers(x)


@checked
class Critic(TensorClassModuleBase[Step, Next]):
    def __init__(self, obs: int, hidden: Sequence[int]) -> None:
        super().__init__()
        sizes = [obs, *hidden, 1]
        self.layers = nn.Sequential(*map(nn.Linear, sizes, sizes[1:]))

    def forward(self, steps):
        return steps.next.replace(reward=self.layers(steps.obs)[..., 0])


@checked
def train_step(critic: Critic, optimizer: torch.optim.Optimizer, steps: Shaped[Step, "b"]) -> float:
    loss = F.mse_loss(critic(steps).reward, steps.next.reward)
    loss.backward()
    optimizer.step()
    return loss.item()


class Normaliser:
    def __init__(self, d: int, rate: float = 0.1) -> None:
        self.mean, self.rate = torch.zeros(d), rate

    @checked
    def __call__(self, x: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
        self.mean.lerp_(x.reshape(-1, x.shape[-1]).mean(0), self.rate)
        return x - self.mean


@checked
def contrast(a: Float[Tensor, "b d"], c: Float[Tensor, "b d"]) -> Float[Tensor, ""]:
    return F.cross_entropy(-(a[:, None] - c).norm(dim=-1), torch.arange(len(a)))


@checked
def decayed(x: Float[Tensor, "b t"]) -> Float[Tensor, "b t"]:
    rows, columns = torch.arange(x.shape[1]).float(), torch.arange(x.shape[1]).float()
    return x @ (0.9 ** (rows[:, None] - columns)).tril()


@checked
def cropped(x: Float[Tensor, "c h w"], size: int = 224) -> Float[Tensor, "c size size"]:
    return x[:, :size, :size]


@checked
def sorted_out(x: Float[Tensor, "b"]) -> dict[str, Float[Tensor, "n"]]:
    x.sum().backward()
    return {"high": x[x > 0.5], "low": x[x <= 0.5]}


@checked
class GroupNormed(nn.Module):
    def __init__(self, c: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(c, width, 1), nn.GroupNorm(32, width))

    def forward(self, x: Float[Tensor, "b c h w"]) -> Float[Tensor, "b width h w"]:
        return self.layers(x)


class Named(TensorClass):
    x: Float[Tensor, "b t d"]
    mask: Bool[Tensor, "b t"]
    extras: TensorDict
    n: int = 3


@checked
def without_first_row(named: Named) -> Named:
    return named[1:]


@checked
def without_first_step(named: Named) -> Named:
    return named[:, 1:]


@checked
def kept(named: Shaped[Named, "b t"]) -> Shaped[Named, "n t"]:
    return tensordict.lazy_stack([row for row in named if row.mask[1]])


@checked
def windows(x: Float[Tensor, "b h w c"], size: int = 7) -> Float[Tensor, "n size size c"]:
    b, h, w, c = x.shape
    return x.view(b, h // size, size, w // size, size, c).permute(0, 1, 3, 2, 4, 5).reshape(-1, size, size, c)


@checked
class Dilated(nn.Module):
    def __init__(self, words: int, d: int, padding_idx: int, kernel_size: int, dilation: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, d, padding_idx)
        self.mix = nn.Conv1d(d, d, kernel_size, dilation=dilation, padding=dilation * (kernel_size // 2))

    def forward(self, ids: Int[Tensor, "b t"]) -> Float[Tensor, "b d t"]:
        return self.mix(self.embed(ids).mT)
