"""TorchRL, unmodified: its subpackages, buffers, transforms, parallel environments and losses."""

import importlib
import pkgutil
import tempfile

import torch
import torchrl
from _parts import main, part, show
from torch import nn
from torchrl import collectors, data, envs, modules, objectives
from torchrl.data.llm import History

from tensordict import TensorDict, lazy_stack
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential


def pendulum():
    flat = envs.Compose(
        envs.UnsqueezeTransform(-1, in_keys=["th", "thdot"], in_keys_inv=["th", "thdot"]),
        envs.CatTensors(["th", "thdot"], "observation", del_keys=False),
        envs.StepCounter(5),
    )
    env = envs.TransformedEnv(envs.PendulumEnv(), flat)
    env.set_seed(0)
    return env


def cartpole():
    env = envs.TransformedEnv(envs.GymEnv("CartPole-v1"), envs.StepCounter(6))
    env.set_seed(0)
    return env


def rollout(env, steps=16, policy=None):
    return env.rollout(steps, policy, break_when_any_done=False)


def train(name, loss, batch, updater=None):
    optimizer = torch.optim.SGD(loss.parameters(), lr=1e-2)
    for _ in range(3):
        values = loss(batch.clone())
        optimizer.zero_grad()
        sum(value for key, value in values.items() if key.startswith("loss")).backward()
        optimizer.step()
        if updater is not None:
            updater.step()
    show(name, values.detach())
    print(sorted(loss.state_dict()))
    loss.load_state_dict(loss.state_dict())


def gaussian_actor(env):
    net = nn.Sequential(nn.Linear(2, 2), NormalParamExtractor())
    return modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=env.action_spec,
        distribution_class=modules.TanhNormal,
        return_log_prob=True,
    )


def critic():
    return modules.ValueOperator(modules.MLP(3, 1, num_cells=[8]), ["observation", "action"])


@part
def imports():
    for found in pkgutil.walk_packages(torchrl.__path__, "torchrl."):
        if found.ispkg:
            print(importlib.import_module(found.name).__name__)


@part
def buffers():
    batch = rollout(pendulum())
    with tempfile.TemporaryDirectory() as folder:
        storages = {
            "tensor": data.LazyTensorStorage(24),
            "memmap": data.LazyMemmapStorage(24, scratch_dir=f"{folder}/scratch"),
            "list": data.ListStorage(24),
            "lazy": data.LazyStackStorage(24),
        }
        for name, storage in storages.items():
            buffer = data.TensorDictReplayBuffer(storage=storage, batch_size=4)
            buffer.extend(batch.clone())
            buffer.extend(lazy_stack(batch.clone().unbind(0)))
            buffer.add(batch[0].clone())
            show(name, buffer.sample())
            if name in ("tensor", "memmap"):
                buffer.dumps(f"{folder}/{name}")
                again = data.TensorDictReplayBuffer(storage=type(storage)(24), batch_size=4)
                again.loads(f"{folder}/{name}")
                again.load_state_dict(buffer.state_dict())
                show("reloaded", again[:])


@part
def prioritised():
    storage = data.LazyMemmapStorage(32)
    buffer = data.TensorDictPrioritizedReplayBuffer(
        alpha=0.7, beta=0.9, storage=storage, batch_size=4
    )
    buffer.extend(rollout(pendulum()))
    for _ in range(3):
        batch = buffer.sample()
        buffer.update_tensordict_priority(batch.set("td_error", batch["action"].abs().sum(-1)))
    show("prioritised", batch)


@part
def slices():
    sampler = data.SliceSampler(num_slices=2, end_key=("next", "done"))
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(32), sampler=sampler, batch_size=6)
    buffer.extend(rollout(pendulum(), 20))
    show("slices", buffer.sample())


@part
def strings():
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(8), batch_size=3)
    buffer.extend(TensorDict(x=torch.arange(4), text=list("abcd"), batch_size=[4]))
    batch = buffer.sample()
    print(batch["x"].tolist(), list(batch["text"]))


@part
def chat_history():
    history = History(role="user", content="hi").unsqueeze(0)
    history.append(History(role="assistant", content="hello"))
    history.extend(history.clone())
    print(list(history.batch_size), list(history.role), list(history.content))


@part
def transforms():
    chain = envs.Compose(
        envs.ObservationNorm(0.5, 2.0, in_keys=["observation"]),
        envs.CatFrames(2, -1, in_keys=["observation"], out_keys=["frames"]),
        envs.RewardScaling(0.0, 0.1),
        envs.RewardSum(),
        envs.InitTracker(),
        envs.DoubleToFloat(),
        envs.RenameTransform(["frames"], [("nested", "frames")]),
        envs.VecNormV2(["observation"], ["normal"]),
    )
    env = envs.TransformedEnv(cartpole(), chain)
    envs.check_env_specs(env)
    env.set_seed(0)
    show("transforms", rollout(env))


@part
def batched_envs():
    for kind in (envs.SerialEnv, envs.ParallelEnv):
        env = kind(2, cartpole)
        env.set_seed(0)
        torch.manual_seed(0)
        show(kind.__name__, rollout(env, 8))
        env.close()


@part
def collectors_and_trajectories():
    policy = TensorDictModule(nn.Linear(2, 1), ["observation"], ["action"])
    options = {"frames_per_batch": 12, "total_frames": 24}
    for batch in collectors.Collector(pendulum, policy, split_trajs=True, **options):
        show("split", batch)
    many = collectors.MultiSyncCollector([pendulum] * 2, policy, cat_results="stack", **options)
    many.set_seed(0)
    for batch in many:
        show("multi", batch.exclude("collector"))  # The workers race for trajectory numbers.
    many.shutdown()


@part
def dqn():
    env = cartpole()
    actor = modules.QValueActor(nn.Linear(4, 2), spec=env.action_spec)
    batch = rollout(env, policy=TensorDictSequential(actor, modules.EGreedyModule(env.action_spec)))
    loss = objectives.DQNLoss(actor, action_space=env.action_spec, double_dqn=True)
    train("dqn", loss, batch, objectives.SoftUpdate(loss, eps=0.9))


@part
def sac():
    env = pendulum()
    loss = objectives.SACLoss(gaussian_actor(env), critic())
    train("sac", loss, rollout(env), objectives.SoftUpdate(loss, eps=0.9))


@part
def td3_and_ddpg():
    env = pendulum()
    actor = modules.Actor(nn.Linear(2, 1), spec=env.action_spec)
    loss = objectives.TD3Loss(actor, critic(), action_spec=env.action_spec)
    train("td3", loss, rollout(env), objectives.HardUpdate(loss, value_network_update_interval=2))
    loss = objectives.DDPGLoss(actor, critic())
    train("ddpg", loss, rollout(env), objectives.SoftUpdate(loss, eps=0.9))


@part
def recurrent():
    lstm = modules.LSTMModule(input_size=2, hidden_size=3, in_key="observation", out_key="embed")
    env = pendulum().append_transform(envs.InitTracker())
    env = env.append_transform(lstm.make_tensordict_primer())
    policy = TensorDictSequential(lstm, TensorDictModule(nn.Linear(3, 1), ["embed"], ["action"]))
    with torch.no_grad():
        batch = rollout(env, 12, policy)
        with modules.set_recurrent_mode(True):
            show("recurrent", policy(batch))


if __name__ == "__main__":
    main()
