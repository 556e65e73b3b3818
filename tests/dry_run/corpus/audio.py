"""Right programs about sound. A comment `# old => new` plants a mistake in its line."""

# fmt: off

from typing import NamedTuple

import torch
from jaxtyping import Bool, Complex, Float, Float32, Int16, Int64, Shaped
from torch import Tensor, nn
from torch.nn import functional as F

from tensordict import TypedTensorDict, dry_run


class Speech(TypedTensorDict):
    features: Float[Tensor, "*batch frames mels"]
    lengths: Int64[Tensor, "*batch"]
    text: Int64[Tensor, "*batch letters"]


class Quantised(NamedTuple):
    vectors: Float[Tensor, "b t d"]
    codes: Int64[Tensor, "b t"]


@dry_run
def spectrogram(wave: Float[Tensor, "b samples"], n_fft: int = 400, hop: int = 160) -> Complex[Tensor, "b n_fft//2+1 samples//hop+1"]:
    return torch.stft(wave, n_fft, hop, window=torch.hann_window(n_fft), return_complex=True)  # True) => True).abs()


@dry_run
def mel(power: Float[Tensor, "b bins frames"], bank: Float[Tensor, "bins mels"]) -> Float[Tensor, "b frames mels"]:
    return (power.transpose(1, 2) @ bank).log()  # power.transpose(1, 2) => power.view(len(power), -1, len(bank))


@dry_run
def mono(wave: Int16[Tensor, "b channels samples"]) -> Float32[Tensor, "b samples"]:
    return (wave / 32768).mean(1)  # mean(1) => mean(2)


@dry_run
def peak_normalise(wave: Float[Tensor, "*batch samples"]) -> Float[Tensor, "*batch samples"]:
    return wave / wave.abs().amax(-1, keepdim=True)  # , keepdim=True) => )


@dry_run
def pre_emphasis(wave: Float[Tensor, "b samples"], strength: float = 0.97) -> Float[Tensor, "b samples"]:
    return torch.cat([wave[:, :1], wave[:, 1:] - strength * wave[:, :-1]], -1)  # wave[:, :1], wave => wave


@dry_run
def si_snr(estimate: Float[Tensor, "b samples"], target: Float[Tensor, "b samples"]) -> Float[Tensor, ""]:
    scale = (estimate * target).sum(-1, keepdim=True) / target.square().sum(-1, keepdim=True)  # square().sum(-1, keepdim=True) => square().sum(-1)
    signal = scale.mean(-1, keepdim=True) * target
    return (signal.square().sum(-1) / (estimate - signal).square().sum(-1)).log10().mean()


@dry_run
def frame_mask(speech: Shaped[Speech, "b"]) -> Bool[Tensor, "b frames"]:
    return torch.arange(int(speech.lengths.max())) < speech.lengths[:, None]  # [:, None] => [:, None, None]


@dry_run
def ctc(scores: Float[Tensor, "b frames vocab"], speech: Shaped[Speech, "b"]) -> Float[Tensor, "b"]:
    time_first = scores.log_softmax(-1).transpose(0, 1)  # .transpose(0, 1) => .contiguous()
    return F.ctc_loss(time_first, speech.text, speech.lengths, (speech.text > 0).sum(-1), reduction="none")


@dry_run
def quantise(z: Float[Tensor, "b t d"], book: Float[Tensor, "codes d"]) -> Quantised:
    codes = torch.cdist(z.flatten(0, 1), book).argmin(-1).view(z.shape[:2])  # view(z.shape[:2]) => view(z.shape[1], -1).T
    return Quantised(book[codes], codes)


@dry_run
class Encoder(nn.Module):
    def __init__(self, mels: int, hidden: int) -> None:
        super().__init__()
        self.rnn = nn.LSTM(mels, hidden, batch_first=True, bidirectional=True)

    def forward(self, speech: Shaped[Speech, "b"]) -> Float[Tensor, "b 2*hidden"]:
        packed = nn.utils.rnn.pack_padded_sequence(speech.features, speech.lengths, True, False)
        _, (last, _) = self.rnn(packed)
        return last.transpose(0, 1).reshape(len(speech.lengths), -1)  # last.transpose(0, 1) => last


@dry_run
class FrontEnd(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        steps = [(10, 5), (8, 4), (4, 2), (4, 2), (4, 2)]
        self.layers = nn.Sequential(*[nn.Conv1d(width if at else 1, width, *step) for at, step in enumerate(steps)])
        self.norm = nn.LayerNorm(width)

    def forward(self, wave: Float[Tensor, "b samples"]) -> Float[Tensor, "b frames width"]:
        return self.norm(self.layers(wave[:, None]).transpose(1, 2))  # .transpose(1, 2) => .relu()
