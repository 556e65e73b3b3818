"""TorchRL, unmodified, collects from Pendulum, estimates advantages, replays and trains PPO."""

import torch
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import PendulumEnv, StepCounter, TransformedEnv
from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from tensordict.nn import NormalParamExtractor, TensorDictModule


class Net(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, angle, speed):
        return self.layers(torch.stack([angle, speed], -1))


torch.set_num_threads(1)
torch.manual_seed(0)
env = TransformedEnv(PendulumEnv(), StepCounter(10))
env.set_seed(0)
state = ["th", "thdot"]
policy = TensorDictModule(Net(nn.Linear(2, 2), NormalParamExtractor()), state, ["loc", "scale"])
actor = ProbabilisticActor(
    policy, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True
)
critic = ValueOperator(Net(nn.Linear(2, 1)), in_keys=state)
objective = ClipPPOLoss(actor, critic)
advantage = GAE(gamma=0.9, lmbda=0.9, value_network=critic)
buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(64), batch_size=8)
optimizer = torch.optim.SGD(objective.parameters(), lr=1e-3)
for batch in Collector(env, actor, frames_per_batch=16, total_frames=64):
    with torch.no_grad():
        advantage(batch)
    buffer.extend(batch)
    losses = objective(buffer.sample())
    optimizer.zero_grad()
    (losses["loss_objective"] + losses["loss_critic"]).backward()
    optimizer.step()
    print(f"loss {losses['loss_objective'].item():.4f} {losses['loss_critic'].item():.4f}")
