"""The contracts of the language model's memory specification."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import kvmem
from kvmem.lm.splicing import choose_layer
from kvmem.studies.borrowing import definitions

notebook = definitions("anti-collapse")
IDS = torch.arange(2, 22).view(2, 10)


def test_size_and_defaults_are_as_specified():
    memory = kvmem.ExplicitKVMemory(hidden_size=1024)
    assert sum(parameter.numel() for parameter in memory.parameters()) == 739_456
    assert (memory.keys.shape, memory.values.shape, memory.temperature) == ((128, 128), (128, 512), 1.0)
    assert not memory(torch.randn(3, 1024)).any()


@pytest.mark.parametrize(("depth", "layer"), [(28, 18), (30, 19), (12, 8), (1, 0)])
def test_the_layer_is_18_of_28_or_that_share(tiny, depth, layer):
    model = tiny[0]("qwen3")
    model.config.num_hidden_layers, model.model.layers = depth, torch.nn.ModuleList([torch.nn.Identity()] * depth)
    assert choose_layer(model) == layer


def test_splicing_changes_logits_and_removal_restores_them_exactly(model):
    bare, weights = model(IDS).logits, list(model.state_dict())
    kvmem.splice(model, kvmem.ExplicitKVMemory(128, readout_init_std=0.5))
    assert not torch.equal(model(IDS).logits, bare)
    assert list(model.state_dict()) == weights and not any(p.requires_grad for p in model.parameters())
    with pytest.raises(ValueError, match="already"):
        kvmem.splice(model, kvmem.ExplicitKVMemory(128))
    kvmem.remove_memory(model)
    assert torch.equal(model(IDS).logits, bare)


@pytest.mark.parametrize(("memory", "layer", "cause"), [(64, 1, "hidden_size"), (128, 4, "layer")])
def test_a_splice_that_cannot_fit_is_refused(tiny, memory, layer, cause):
    with pytest.raises(ValueError, match=cause):
        kvmem.splice(tiny[0](), kvmem.ExplicitKVMemory(memory), layer)


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_the_utilisation_loss_trains_the_address_and_nothing_else(model, reentrant):
    memory, captured = kvmem.ExplicitKVMemory(128, readout_init_std=0.02), []
    kvmem.splice(model.train(), memory)
    memory.on_weights.register_forward_hook(lambda _, __, weights: captured.append(weights))

    def forward(embedded):
        return model(inputs_embeds=embedded, use_cache=False).logits

    embedded = model.get_input_embeddings()(IDS).requires_grad_()
    forward(embedded) if reentrant is None else checkpoint(forward, embedded, use_reentrant=reentrant)
    assert captured[0].requires_grad == (reentrant is not True)  # the trap
    torch.testing.assert_close(memory.usage_probs(), captured[0])
    notebook.utilisation_loss(memory.usage_probs()).backward()
    reached = {
        name for name, parameter in memory.named_parameters() if parameter.grad is not None and parameter.grad.any()
    }
    assert reached == {"keys", "query.weight", "query.bias", "norm.weight"}


def test_temperature_falls_to_one_and_stays():
    recipe = notebook.Recipe(start_temperature=4, anneal_epochs=4)
    assert [notebook.temperature_at(epoch, recipe) for epoch in range(1, 7)] == pytest.approx([4, 3, 2, 1, 1, 1])
