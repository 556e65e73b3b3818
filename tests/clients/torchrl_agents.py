"""TorchRL, unmodified: several agents, unlike agents, strings, transforms and worker processes."""

from functools import partial

import torch
from _parts import main, part, show
from torch import nn
from torchrl import collectors, data, envs, modules, objectives
from torchrl.envs import transforms
from torchrl.objectives.multiagent import QMixerLoss
from torchrl.testing import mocking_classes as mocks

from tensordict import NonTensorData, TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule

ENVIRONMENTS = {
    "groups": partial(mocks.MultiAgentCountingEnv, 3, max_steps=3),
    "unlike agents": mocks.HeterogeneousCountingEnv,
    "several keys": partial(mocks.MultiKeyCountingEnv, max_steps=3),
    "nested": partial(mocks.NestedCountingEnv, max_steps=3),
    "growing": mocks.EnvWithDynamicSpec,
    "metadata": mocks.EnvWithMetadata,
    "strings": partial(mocks.CountingEnvWithString, max_steps=3),
    "tensorclass": mocks.EnvWithTensorClass,
    "board game": envs.TicTacToeEnv,
}


def rollout(env, steps=6, policy=None):
    env.set_seed(0)
    torch.manual_seed(0)
    return env.rollout(steps, policy, break_when_any_done=False, return_contiguous=False)


def counting(steps=3):
    return mocks.CountingEnv(max_steps=steps)


def pendulum():
    return envs.TransformedEnv(envs.PendulumEnv(), envs.StepCounter(4))


@part
def environments():
    for name, make in ENVIRONMENTS.items():
        show(name, rollout(make()))


@part
def serial_environments():
    for name in ("groups", "unlike agents", "several keys", "nested", "metadata", "growing"):
        show(name, rollout(envs.SerialEnv(2, ENVIRONMENTS[name])))


@part
def parallel_environments():
    for name in ("groups", "unlike agents", "metadata"):
        env = envs.ParallelEnv(2, ENVIRONMENTS[name], mp_start_method="fork")
        try:
            show(name, rollout(env))
        finally:
            env.close(raise_if_closed=False)


@part
def specs():
    for name in ("groups", "unlike agents", "several keys", "metadata"):
        env = ENVIRONMENTS[name]()
        envs.check_env_specs(env, return_contiguous=name != "unlike agents")
        show(name, env.fake_tensordict())


@part
def steps_of_unlike_agents():
    env = mocks.HeterogeneousCountingEnv(batch_size=(2,))
    td = env.rand_step(env.reset())
    for keep_other in (False, True):
        keys = {"action_keys": env.action_keys, "keep_other": keep_other}
        show("stepped", envs.step_mdp(td, exclude_action=False, **keys))


@part
def partial_resets():
    makers = [partial(mocks.CountingEnvWithString, max_steps=steps) for steps in (2, 4)]
    env = envs.SerialEnv(2, makers)
    show("strings", rollout(env, 8, mocks.CountingEnvCountPolicy(env.action_spec)))
    env = mocks.CountingBatchedEnv(max_steps=torch.tensor([2, 4]), batch_size=(2,))
    show("batched", rollout(env, 8))


@part
def buffers_of_unlike_agents():
    batch = rollout(mocks.HeterogeneousCountingEnv())
    for storage in (data.LazyTensorStorage, data.LazyMemmapStorage, data.LazyStackStorage):
        buffer = data.ReplayBuffer(storage=storage(8), batch_size=3)
        buffer.extend(batch.clone())
        buffer.extend(batch.clone())
        show(storage.__name__, buffer.sample())


@part
def hashes():
    transform = transforms.Hash(["text"], ["hash"])
    show("one", transform(TensorDict(text=NonTensorData("one"))))
    show("another", transform(TensorDict(text=NonTensorData("another"))))
    env = envs.TransformedEnv(ENVIRONMENTS["strings"](), transforms.Hash(["string"], ["hash"]))
    show("rollout", rollout(env))


@part
def environment_transforms():
    made = [
        transforms.ActionDiscretizer(5),
        transforms.ClipTransform(["th"], low=-1.0, high=1.0),
        transforms.FrameSkipTransform(2),
        transforms.NoopResetEnv(2),
        transforms.TensorDictPrimer(memory=data.Unbounded(3), default_value=1.0),
        transforms.TrajCounter(),
        transforms.TimeMaxPool(["th"], T=2),
        transforms.TargetReturn(5.0),
        transforms.RewardClipping(-1.0, 0.0),
        transforms.SignTransform(["thdot"], ["sign"]),
        transforms.Stack(["th", "thdot"], "both", del_keys=False),
        transforms.UnaryTransform(["th"], ["sine"], fn=torch.sin),
        transforms.RenameTransform(["th"], [("copy", "th")], create_copy=True),
        transforms.DTypeCastTransform(torch.float32, torch.float64, in_keys=["reward"]),
        transforms.DeviceCastTransform("cpu"),
        transforms.FiniteTensorDictCheck(),
        transforms.RemoveEmptySpecs(),
        transforms.VecNormV2(["th"], ["normal"]),
    ]
    for transform in made:
        show(type(transform).__name__, rollout(pendulum().append_transform(transform)))


@part
def transforms_of_agents():
    made = [
        transforms.StepCounter(2),
        transforms.RewardSum(),
        transforms.InitTracker(),
    ]
    for transform in made:
        for name in ("several keys", "unlike agents"):
            show(name, rollout(envs.TransformedEnv(ENVIRONMENTS[name](), transform.clone())))


@part
def transforms_of_batches():
    skip = transforms.ConditionalSkip(lambda td: td["observation"].squeeze(-1) > 1)
    show("skip", rollout(envs.TransformedEnv(envs.SerialEnv(2, counting), skip)))
    reshape = transforms.BatchSizeTransform(reshape_fn=lambda td: td.reshape(2, 2))
    env = envs.TransformedEnv(mocks.CountingEnv(batch_size=[4]), reshape)
    show("reshape", env.reset())


@part
def buffer_transforms():
    batch = rollout(pendulum(), 12).contiguous()
    for transform in (transforms.MultiStepTransform(3, 0.9), transforms.Reward2GoTransform(0.9)):
        buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(16), transform=transform)
        buffer.extend(batch.clone())
        show(type(transform).__name__, buffer[:])
    show("crop", transforms.RandomCropTensorDict(3)(batch.reshape(2, 6)))
    show("steps", data.MultiStep(0.9, 3)(batch.reshape(2, 6)))


def team_batch():
    def agents(**entries):
        return TensorDict(observation=torch.randn(8, 3, 4), **entries, batch_size=[8, 3])

    ends = {key: torch.zeros(8, 1, dtype=torch.bool) for key in ("done", "terminated")}
    following = {"agents": agents(), "reward": torch.randn(8, 1), **ends}
    return TensorDict(agents=agents(), next=following, batch_size=[8])


def team_network(outputs, shared, centralized=False):
    return modules.MultiAgentMLP(
        4, outputs, 3, centralized=centralized, share_params=shared, depth=1, num_cells=8
    )


def train(loss, batch):
    values = loss(batch)
    sum(value for key, value in values.items() if key.startswith("loss")).backward()
    show("losses", values.detach())
    show("gradients", {n: p.grad for n, p in loss.named_parameters() if p.grad is not None})


@part
def team_ppo():
    for shared in (False, True):
        network = nn.Sequential(team_network(4, shared), NormalParamExtractor())
        parameters = [("agents", "loc"), ("agents", "scale")]
        actor = modules.ProbabilisticActor(
            TensorDictModule(network, [("agents", "observation")], parameters),
            parameters,
            [("agents", "action")],
            distribution_class=modules.TanhNormal,
            return_log_prob=True,
        )
        value = ("agents", "value")
        critic = TensorDictModule(
            team_network(1, shared, True), [("agents", "observation")], [value]
        )
        loss = objectives.ClipPPOLoss(actor, critic, entropy_bonus=False)
        keys = {key: ("agents", key) for key in ("action", "reward", "done", "terminated")}
        loss.set_keys(value=value, sample_log_prob=actor.log_prob_keys[0], **keys)
        with torch.no_grad():
            batch = actor(team_batch())
        for key in ("reward", "done", "terminated"):
            batch["next", "agents", key] = batch["next", key][:, None].expand(8, 3, 1)
        train(loss, batch)


@part
def value_mixing():
    values, chosen = ("agents", "action_value"), ("agents", "chosen_action_value")
    choose = modules.QValueModule(
        "categorical", action_value_key=values, out_keys=[("agents", "action"), values, chosen]
    )
    network = TensorDictModule(team_network(2, False), [("agents", "observation")], [values])
    actor = modules.SafeSequential(network, choose)
    mixer = TensorDictModule(modules.VDNMixer(3, "cpu"), [chosen], ["chosen_action_value"])
    with torch.no_grad():
        batch = actor(team_batch())
    train(QMixerLoss(actor, mixer, action_space="categorical"), batch)


def collect(collector):
    try:
        collector.set_seed(0)
        for batch in collector:
            show("batch", batch.exclude("collector"))  # Workers race for trajectory numbers.
    finally:
        collector.shutdown()


FRAMES = {"frames_per_batch": 8, "total_frames": 16}


@part
def collectors_of_agents():
    for name in ("groups", "unlike agents", "several keys", "metadata", "tensorclass"):
        collect(collectors.Collector(ENVIRONMENTS[name], **FRAMES))


@part
def collectors_in_processes():
    for name, joined in (("unlike agents", "stack"), ("several keys", -1)):
        makers = [ENVIRONMENTS[name]] * 2
        collect(collectors.MultiSyncCollector(makers, cat_results=joined, **FRAMES))


@part
def asynchronous_collectors():
    # With one worker, the order of the batches is fixed.
    collect(collectors.MultiAsyncCollector([ENVIRONMENTS["metadata"]], **FRAMES))


@part
def collectors_that_fill_a_buffer():
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(32), shared=True)
    policy = TensorDictModule(nn.Linear(1, 1), ["th"], ["action"])
    unsqueezed = partial(transforms.UnsqueezeTransform, -1, in_keys=["th"], in_keys_inv=["th"])
    collector = collectors.MultiSyncCollector(
        [lambda: pendulum().append_transform(unsqueezed())], policy, replay_buffer=buffer, **FRAMES
    )
    try:
        collector.set_seed(0)
        for _ in collector:
            nn.init.ones_(policy.module.weight)
            collector.update_policy_weights_()
    finally:
        collector.shutdown()
    show("buffer", buffer[:].exclude("collector"))


if __name__ == "__main__":
    main()
