"""tdhook, unmodified: attribution, edits of activations, and edits of weights."""

import torch
from _parts import main, part, show
from tdhook import attribution, latent, metrics, weights
from tdhook.attribution.grad_cam import DimsConfig
from tdhook.attribution.lrp_helpers.rules import EpsilonPlus
from torch import nn

from tensordict import TensorDict


def network():
    return nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3))


def run(method, *further, batches=([], [4], [2, 3])):
    """Run a method on one row, on a batch, and on a batch of two dimensions."""
    for batch in batches:
        td = TensorDict(input=torch.randn(*batch, 5), batch_size=batch)
        for key in further:
            td[key, "input"] = torch.randn(*batch, 5)
        with method.prepare(network()) as hooked:
            show("result", hooked(td))
        show("input", td)


@part
def saliency():
    run(attribution.Saliency())
    run(attribution.Saliency(absolute=True, multiply_by_inputs=True, input_modules=["2"]))
    run(attribution.Saliency(use_outputs=False, target_modules=["2"]))


@part
def integrated_gradients():
    run(attribution.IntegratedGradients(n_steps=4), "baseline")
    options = {"compute_convergence_delta": True, "multiply_by_inputs": True}
    run(attribution.IntegratedGradients(n_steps=4, **options), "baseline")


@part
def guided_backpropagation():
    run(attribution.GuidedBackpropagation())


@part
def grad_cam():
    run(attribution.GradCAM({"2": DimsConfig(weight_pooling_dims=(-1,))}, absolute=True))


@part
def relevance():
    run(attribution.LRP(rule_mapper=EpsilonPlus(), warn_on_missing_rule=False))


@part
def activation_maximisation():
    run(attribution.ActivationMaximisation(["2"], n_steps=3))


@part
def attribution_metrics():
    with attribution.Saliency(clean_intermediate_keys=False).prepare(network()) as hooked:
        td = hooked(TensorDict(input=torch.randn(4, 5), batch_size=[4]))
        show("sensitivity", metrics.SensitivityMetric()(hooked, td))
        show("infidelity", metrics.InfidelityMetric(3)(hooked, td))


@part
def caching():
    run(latent.ActivationCaching(r"[02]"))
    cache = TensorDict({"0": torch.zeros(4, 6)}, [4]).memmap_()
    with latent.ActivationCaching("0", cache=cache, clear_cache=False).prepare(network()) as hooked:
        with torch.no_grad():
            hooked(TensorDict(input=torch.randn(4, 5), batch_size=[4]))
        show("cache", cache)


@part
def patching():
    run(latent.ActivationPatching(["2"]), "patched", batches=[[4]])


@part
def steering():
    run(latent.SteeringVectors(["2"], lambda output, **_: output + 1))
    td = TensorDict({(side, "input"): torch.randn(4, 5) for side in ("positive", "negative")}, [4])
    with latent.ActivationAddition(["2"]).prepare(network()) as hooked:
        show("addition", hooked(td))


@part
def estimators():
    td = TensorDict(data=torch.randn(2, 20, 4), batch_size=[2])
    td["data_a"], td["data_b"] = td["data"], td["data"].tanh()
    show("two neighbours", latent.TwoNnDimensionEstimator()(td))
    show("kernel alignment", latent.CkaEstimator("data_a", "data_b")(td))


@part
def pruning():
    model = network()
    with weights.Pruning(lambda parameter, **_: parameter.abs(), 0.5).prepare(model):
        show("pruned", TensorDict.from_module(model))
    show("restored", TensorDict.from_module(model))


@part
def task_vectors():
    model, td = network(), TensorDict(input=torch.randn(4, 5), batch_size=[4])
    method = weights.TaskVectors(
        [0.2, 0.8], lambda module: module(td.clone())["output"].sum().item(), lambda module: True
    )
    with method.prepare(model) as hooked:
        vectors = hooked.get_task_vector(network()), hooked.get_forget_vector(network())
        with hooked.with_applied_vectors(*vectors):
            show("edited", hooked(td.clone()))
    print([(name, type(tensor).__name__) for name, tensor in model.named_parameters()])
    show("restored", TensorDict.from_module(model))


if __name__ == "__main__":
    main()
