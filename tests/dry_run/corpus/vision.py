"""Right programs about images. A comment `# old => new` plants a mistake in its line."""

# fmt: off

import torch
from jaxtyping import Bool, Float, Float32, Int64, Shaped, UInt8
from torch import Tensor, nn
from torch.nn import functional as F

from tensordict import PerRow, TensorClass, dry_run


class Photos(TensorClass):
    pixels: Float[Tensor, "*batch 3 h w"]
    label: Int64[Tensor, "*batch"]
    path: PerRow[str]


@dry_run
def to_float(image: UInt8[Tensor, "h w 3"]) -> Float32[Tensor, "3 h w"]:
    return image.permute(2, 0, 1) / 255  # permute(2, 0, 1) => reshape(3, *image.shape[:2])


@dry_run
def normalise(photos: Shaped[Photos, "b"]) -> Shaped[Photos, "b"]:
    mean = torch.tensor([0.485, 0.456, 0.406])
    return photos.replace(pixels=photos.pixels - mean[:, None, None])  # mean[:, None, None] => mean


@dry_run
def patches(images: Float[Tensor, "b c h w"], patch: int) -> Float[Tensor, "b (h//patch)*(w//patch) c*patch*patch"]:
    b, c, h, w = images.shape
    grid = images.reshape(b, c, h // patch, patch, w // patch, patch)
    return grid.permute(0, 2, 4, 1, 3, 5).reshape(b, -1, c * patch * patch)  # .permute(0, 2, 4, 1, 3, 5) => .contiguous()


@dry_run
def box_iou(a: Float[Tensor, "n 4"], b: Float[Tensor, "m 4"]) -> Float[Tensor, "n m"]:
    area_a, area_b = (a[:, 2:] - a[:, :2]).prod(-1), (b[:, 2:] - b[:, :2]).prod(-1)
    sides = torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])
    overlap = sides.clamp(min=0).prod(-1)
    return overlap / (area_a[:, None] + area_b - overlap)  # area_a[:, None] => area_a


@dry_run
def dice_loss(logits: Float[Tensor, "b classes h w"], target: Int64[Tensor, "b h w"]) -> Float[Tensor, "classes"]:
    truth = F.one_hot(target, logits.shape[1]).permute(0, 3, 1, 2)  # (0, 3, 1, 2) => (0, 3, 2, 1)
    scores = logits.softmax(1)
    return 1 - 2 * (scores * truth).sum((0, 2, 3)) / (scores + truth).sum((0, 2, 3))


@dry_run
def accuracy(logits: Float[Tensor, "b classes"], photos: Shaped[Photos, "b"]) -> float:
    guess = logits.argmax(-1)  # argmax(-1) => argmax(-1, keepdim=True)
    return (guess == photos.label).float().mean().item()


@dry_run
def mixup(photos: Shaped[Photos, "b"], weight: Float[Tensor, "b"]) -> Float[Tensor, "b 3 h w"]:
    share = weight.view(-1, 1, 1, 1)  # (-1, 1, 1, 1) => (-1, 1, 1)
    return share * photos.pixels + (1 - share) * photos[torch.randperm(len(photos))].pixels


@dry_run
def bright(images: Float[Tensor, "b c h w"], level: float = 0.5) -> Bool[Tensor, "b h w"]:
    return images.mean(1) > level  # mean(1) => mean(-1)


@dry_run
class Classifier(nn.Module):
    def __init__(self, classes: int, width: int = 8) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, width, 7, stride=2), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2),
            nn.Conv2d(width, 2 * width, 3), nn.GroupNorm(4, 2 * width), nn.ReLU(), nn.MaxPool2d(2),
        )
        self.head = nn.Linear(2 * width, classes)  # (2 * width, => (width,

    def forward(self, photos: Shaped[Photos, "b"]) -> Float[Tensor, "b classes"]:
        return self.head(self.features(photos.pixels).mean((2, 3)))


@dry_run
class UNet(nn.Module):
    def __init__(self, c: int, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(c, width, 3, padding=1)
        self.down = nn.ModuleList([nn.Conv2d(width, width, 4, 2, 1) for _ in range(4)])
        self.up = nn.ModuleList([nn.Conv2d(2 * width, width, 1) for _ in range(4)])
        self.last = nn.Conv2d(width, c, 1)

    def forward(self, x: Float[Tensor, "b c h w"]) -> Float[Tensor, "b c h w"]:
        x, skips = self.first(x), []
        for down in self.down:
            skips.append(x)
            x = down(x).relu()
        for up in self.up:
            x = up(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], 1))  # ], 1) => ], 0)
        return self.last(x)


@dry_run
class VisionTransformer(nn.Module):
    def __init__(self, size: int, patch: int, dim: int, heads: int, classes: int) -> None:
        super().__init__()
        assert size % patch == 0
        self.embed = nn.Conv2d(3, dim, patch, patch)
        self.positions = nn.Parameter(torch.zeros(1, (size // patch) ** 2, dim))
        self.block = nn.TransformerEncoderLayer(dim, heads, 2 * dim, batch_first=True)
        self.head = nn.Linear(dim, classes)

    def forward(self, x: Float[Tensor, "b 3 size size"]) -> Float[Tensor, "b classes"]:
        tokens = self.embed(x).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.block(tokens).mean(1))  # mean(1) => mean(0)


@dry_run
def depth_loss(predicted: Float[Tensor, "b 1 h w"], depth: Float[Tensor, "b h w"]) -> Float[Tensor, ""]:
    return F.l1_loss(predicted.squeeze(1), depth)  # predicted.squeeze(1) => predicted
