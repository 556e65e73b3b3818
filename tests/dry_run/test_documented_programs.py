"""The programs of the manual: they pass their dry runs, and not with a mistake planted in them."""

import re
import runpy
from pathlib import Path

import pytest

from tensordict._dry_run import search, sources
from tensordict._dry_run.command import check

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"

# For each marked function or class: some text of its own, and what it becomes.
PLANTED = {
    "audio_clips": {
        "Audio.spectrum": ("rfft(self.wave)", "rfft(self.wave, dim=0)"),
        "Listener": ("samples // 2 + 1, notes", "samples, notes"),
        "record": ("torch.randn(samples)", "torch.randn(samples, 1)"),
    },
    "cartpole": {
        "Policy": ("nn.Linear(64, 2)", "nn.Linear(64, 1)"),
        "Policy.act": (".argmax(-1)", ".argmax(0)"),
        "at_random": ("randint(2, ())", "randint(2, (1,))"),
        "play": ("tensordict.stack(steps)", "tensordict.stack(steps).unsqueeze(0)"),
        "mean_return": ("tensordict.cat(played)", "tensordict.cat(played, 1)"),
        "train": ("(-1)).squeeze(-1)", "(-1))"),
    },
    "ensemble": {
        "Regressor": ("(-1)).squeeze(-1)", "(-1))"),
        "Ensemble": ("torch.vmap(run_member)", "torch.vmap(run_member, out_dims=1)"),
        "between": (", batch_size=[count]", ""),
    },
    "text_batches": {
        "Corpus.__getitem__": ("following=ids[1:]", "following=ids"),
        "Model": ("/ real.sum(-1)", "/ real.sum(-1, keepdim=True)"),
    },
    "resumable_rl": {
        "Critic": ("nn.Linear(arms, arms)", "nn.Linear(arms, 1)"),
        "collect": ("obs[torch.arange(rows), action]", "obs[:, action]"),
        "loss_of": ("None]).squeeze(-1)", "None])"),
    },
    "post_training": {
        "Model": ("None]).squeeze(-1)", "None])"),
        "sample": (".float().mean()", ".sum()"),
        "score": ("reward - baseline", "reward[:, None] - baseline"),
        "loss_of": ("real[:, 1:]", "real"),
    },
}


@pytest.mark.parametrize("name", PLANTED)
def test_each_program_is_clean_and_each_planted_mistake_is_caught(name, tmp_path):
    source = (EXAMPLES / f"{name}.py").read_text()
    (tmp_path / "clean.py").write_text(source)
    assert check([str(tmp_path / "clean.py")]) == ([], len(PLANTED[name]))
    for number, (target, (old, new)) in enumerate(PLANTED[name].items()):
        assert source.count(old) == 1, old
        path = tmp_path / f"planted_{number}.py"
        path.write_text(source.replace(old, new))
        (subject,) = [s for s in sources.load(path, 60)[0] if s.name == target]
        assert search.run(subject), target


def figures(name, pattern, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name=name)["main"]()
    return [float(figure) for figure in re.findall(pattern, capsys.readouterr().out)]


def test_the_resumed_run_ends_with_the_same_loss(capsys):
    straight, stopped, resumed = figures("resumable_rl", r"loss (\S+)", capsys)
    assert resumed == straight < stopped / 2


def test_post_training_learns_what_is_rewarded(capsys):
    (chance,) = figures("post_training", r"0\.125 to (\S+)", capsys)
    assert chance > 0.3
