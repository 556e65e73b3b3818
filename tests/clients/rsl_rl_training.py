"""rsl-rl-lib, unmodified, trains PPO (MLP and GRU) and SAC on a tiny point-mass environment."""

import contextlib
import hashlib
import io
import os

os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OffPolicyRunner, OnPolicyRunner

from tensordict import TensorDict

torch.set_num_threads(1)


class PointMass(VecEnv):
    def __init__(self, n=16):
        self.num_envs, self.num_actions, self.max_episode_length = n, 2, 10
        self.device, self.cfg = "cpu", {}
        self.rng = torch.Generator().manual_seed(1)
        self.episode_length_buf = torch.arange(n) % 7
        self.pos, self.vel = torch.randn(n, 2, generator=self.rng), torch.zeros(n, 2)

    def get_observations(self):
        clock = self.episode_length_buf[:, None] / self.max_episode_length
        groups = {"pos": self.pos.clone(), "vel": self.vel.clone(), "clock": clock}
        return TensorDict(groups, batch_size=[self.num_envs])

    def step(self, actions):
        self.vel = 0.8 * self.vel + 0.2 * actions.clamp(-1, 1)
        self.pos = self.pos + self.vel
        self.episode_length_buf = self.episode_length_buf + 1
        reward = -self.pos.norm(dim=-1)
        timeout = self.episode_length_buf >= self.max_episode_length
        done = timeout | (reward < -3)
        final = self.get_observations()
        fresh = torch.randn(self.num_envs, 2, generator=self.rng)
        self.pos = torch.where(done[:, None], fresh, self.pos)
        self.vel = self.vel * ~done[:, None]
        self.episode_length_buf = self.episode_length_buf * ~done
        return self.get_observations(), reward, done, {"time_outs": timeout, "final_obs": final}


def train(name, runner_cls, algorithm, actor, critic):
    torch.manual_seed(0)
    cfg = {
        "num_steps_per_env": 16,
        "save_interval": 10**6,
        "obs_groups": {"actor": ["pos", "vel"], "critic": ["pos", "vel", "clock"]},
        "algorithm": algorithm,
        "actor": {"hidden_dims": [16], **actor},
        "critic": {"hidden_dims": [16], **critic},
    }
    with contextlib.redirect_stdout(io.StringIO()):
        runner = runner_cls(PointMass(), cfg, log_dir=None, device="cpu")

        def flat():
            return torch.cat([p.detach().flatten() for p in runner.alg.get_policy().parameters()])

        before = flat()
        runner.learn(4)
    after = flat()
    assert after.isfinite().all() and not torch.equal(before, after), "the policy did not train"
    digest = hashlib.sha256(after.numpy().tobytes()).hexdigest()[:16]
    print(f"{name} abs_sum={after.double().abs().sum():.6f} sha={digest}")


if __name__ == "__main__":
    ppo = {"class_name": "PPO", "num_learning_epochs": 2, "num_mini_batches": 2}
    gauss = {"distribution_cfg": {"class_name": "GaussianDistribution"}}
    mlp = {"class_name": "MLPModel", "obs_normalization": True}
    gru = {"class_name": "RNNModel", "rnn_type": "gru", "rnn_hidden_dim": 8}
    train("ppo_mlp", OnPolicyRunner, dict(ppo), mlp | gauss, mlp)
    train("ppo_gru", OnPolicyRunner, dict(ppo), gru | gauss, gru)
    sac = {
        "class_name": "SAC",
        "num_updates": 4,
        "batch_size": 32,
        "num_warmup_transitions": 64,
        "replay_buffer_capacity": 512,
    }
    squashed = {"distribution_cfg": {"class_name": "SquashedGaussianDistribution"}}
    train("sac", OffPolicyRunner, sac, mlp | squashed, {"class_name": "QMLPModel"})
