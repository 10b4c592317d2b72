"""Each fast path against its plain twin, on generated inputs."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import golden
import plain
from golden import DEVICE, error
from ziphubert.data.batching import MaskConfig
from ziphubert.model import gradients
from ziphubert.model.config import FrontEndConfig, parse_conv_layers
from ziphubert.model.front_end import FrontEnd
from ziphubert.model.primitives import SWOOSH_L, SwooshLinear
from ziphubert.model.regularisers import Regularisers
from ziphubert.model.sites import Context
from ziphubert.train.bench import saved_bytes
from ziphubert.train.precision import autocast
from ziphubert.train.pretraining_data import masked_batch
from ziphubert.train.probes import front_end_peaks

pytestmark = pytest.mark.gpu

seeds = st.integers(0, 2**31)
blocks = st.lists(
    st.tuples(st.integers(4, 7), st.integers(1, 5), st.integers(1, 3)), min_size=1, max_size=5
)


@given(seeds, blocks, st.sampled_from(["default", "layer_norm"]), st.booleans(), st.floats(0.1, 1))
def test_any_front_end_on_any_set_of_frames(seed, blocks, mode, bias, share):
    torch.manual_seed(seed)
    config = FrontEndConfig(
        "waveform", ((6, 10, 5), *blocks[1:]), mode, bias, feature_grad_mult=1.0
    )
    module, frames = FrontEnd(config), 23
    wave = torch.randn(3, config.window + frames * config.hop - 1) + 0.3
    chosen = torch.rand(3, frames) < share
    chosen[0, seed % frames] = True

    got, expected = (
        module(wave, None, frames, module.packing.select(chosen)),
        plain.front_end(module, wave)[chosen],
    )
    assert error(got, expected) < 1e-4
    direction, parameters = torch.randn_like(got), list(module.parameters())
    ours, theirs = (torch.autograd.grad((y * direction).sum(), parameters) for y in (got, expected))
    assert (
        error(torch.cat([g.flatten() for g in ours]), torch.cat([g.flatten() for g in theirs]))
        < 1e-4
    )


def test_folded_group_norm_is_exact_for_a_high_pass_filter_on_a_hum():
    module = FrontEnd(FrontEndConfig("waveform", ((2, 10, 5),)))
    module.conv_layers[0].conv.weight.data[0, 0] = torch.tensor([1.0, -2, 1, 0, 0, 0, 0, 0, 0, 0])
    wave = (torch.sin(torch.arange(16000) * 0.02) + 1e-3 * torch.randn(16000))[None]
    got = module(wave, None, 3199, module.packing.select_all(1, 3199, wave.device))
    assert error(got, plain.front_end(module, wave)[0]) < 1e-4


def test_swoosh_linear():
    module, x = (
        SwooshLinear(9, 5, 1.0, SWOOSH_L, dropout=0.4),
        (5 * torch.randn(3, 7, 9)).requires_grad_(),
    )
    draws = Regularisers(module).draw(0, 0.0, 3)
    outputs = (
        module(x, Context(draws)),
        plain.swoosh_linear(module, x, draws.keep[module.dropout_p]),
    )
    direction = torch.randn(3, 7, 5)
    ours, theirs = (
        [y, *torch.autograd.grad(y, [x, *module.parameters()], direction)] for y in outputs
    )
    for got, expected in zip(ours, theirs, strict=True):
        assert error(got, expected.detach()) < 1e-5


def padded(x):
    return torch.cat([x, 100 * torch.ones(5, x.shape[1])]), (torch.arange(len(x) + 5) < len(x))[
        :, None
    ]


@given(seeds, st.booleans())
def test_closed_form_balancer_and_whiten_ignore_padding(seed, with_padding):
    torch.manual_seed(seed)
    x = torch.randn(40, 12) @ torch.randn(12, 12) * torch.rand(12) + torch.randn(12)
    grad = torch.randn(40, 12)
    seen, valid = padded(x) if with_padding else (x, None)
    seen_grad = torch.cat([grad, torch.zeros(len(seen) - 40, 12)])

    bounds = (0.4, 0.6), (0.5, 2.0)
    balanced = gradients.balance(
        seen, seen_grad, valid, gradients.balancer_bounds(*sum(bounds, ()))
    )
    whitened, metric = gradients.whiten(seen, seen_grad, valid, 3, [1.0], 0.025)
    expected, expected_metric = plain.whiten(x, grad, 3, 0.025)
    assert error(balanced[:40], plain.balance(x, grad, *bounds)) < 1e-5
    assert error(whitened[:40], expected) < 1e-5
    assert error(metric, expected_metric) < 1e-5
    assert not balanced[40:].any()
    assert not whitened[40:].any()


@pytest.mark.parametrize("value", [0.0, 1e-12, 3.0, -1e4])
def test_regularisers_stay_finite_on_constant_input(value):
    x, grad = torch.full((30, 8), value), torch.randn(30, 8)
    bounds = gradients.balancer_bounds(0.45, 0.55, 0.2, 4.0)
    assert gradients.balance(x, grad, None, bounds).isfinite().all()
    assert gradients.whiten(x, grad, None, 2, [1.0], 0.01)[0].isfinite().all()


def batch_for(model, rows=3, frames=40, **masks):
    wave, labels = 0.1 * torch.randn(rows, 320 * frames + 80), torch.randint(23, (rows, frames))
    batch = masked_batch(wave, labels, np.random.default_rng(0), model.config, MaskConfig(**masks))
    return {name: value.to(DEVICE) for name, value in batch.items()}


def step(model, batch, dtype=torch.float32):
    model.zero_grad()
    with autocast(DEVICE, dtype):
        loss, _ = model(batch, Regularisers(model).draw(5, 1000.0, len(batch["wave"])))
    loss.backward()
    return loss.detach(), golden.gradients(model)


def test_skipping_masked_frames_changes_neither_loss_nor_gradients():
    model = golden.model("tiny", loss_weights=[0], dropout_input=0)
    visible = batch_for(model, mask_channel_prob=0.5)
    every = model.feature_extractor.packing.select_all(3, 40, DEVICE)._asdict()
    assert visible["pieces"].numel() < 0.7 * every["pieces"].numel()
    (loss, ours), (expected, theirs) = step(model, visible), step(model, visible | every)
    assert error(loss, expected) < 1e-6
    golden.assert_gradients(ours, theirs)


def test_checkpointed_activations_are_recomputed_with_equal_gradients():
    models = [golden.model("tiny", checkpoint_activations=on) for on in (False, True)]
    batch = batch_for(models[0], frames=150)
    kept, recomputed = (step(model, batch)[1] for model in models)
    if DEVICE.type == "cpu":
        torch.testing.assert_close(recomputed, kept, rtol=0, atol=0)
    golden.assert_gradients(recomputed, kept)
    full, small = (saved_bytes(lambda m=m: m(batch), m.parameters()) for m in models)
    assert small < 0.6 * full


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("gain", [1.0, 1e6])
def test_half_precision_follows_float32_even_past_65504_inside_the_front_end(dtype, gain):
    model = golden.model("tiny")
    blocks, batch = model.feature_extractor.conv_layers, batch_for(model)
    blocks[2].conv.weight.data *= gain
    blocks[5].conv.weight.data /= gain
    expected, exact = step(model, batch)
    with front_end_peaks(model) as peaks:
        loss, got = step(model, batch, dtype)
    assert (peaks["2"] > 65504) == (gain > 1)
    assert peaks["6"] < 100
    assert error(loss, expected) < 0.02
    assert all(gradient.isfinite().all() for gradient in got.values())
    for name in (name for name in got if name.endswith(".0.weight")):
        assert torch.cosine_similarity(got[name].flatten(), exact[name].flatten(), dim=0) > 0.98, (
            name
        )


def test_float16_keeps_the_front_ends_products_in_float16():
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm_):
                seen.append(args[-1].dtype)
            return op(*args, **(kwargs or {}))

    module, seen = golden.model("tiny").feature_extractor, []
    selection = module.packing.select_all(1, 3, DEVICE)
    with Products():
        with autocast(DEVICE, torch.float16):
            features = module(torch.randn(1, 1040, device=DEVICE), None, 3, selection)
        features.sum().backward()
    # Three products for each of the ten groups of taps; float64 is for GroupNorm's statistics.
    assert [dtype for dtype in seen if dtype != torch.float64] == [torch.float16] * 30


def test_the_front_end_keeps_less_than_its_widest_tensor():
    layers = tuple(parse_conv_layers("[(512,10,5)] + [(32,3,2)] * 4 + [(32,2,2)] * 2"))
    module = FrontEnd(FrontEndConfig(conv_feature_layers=layers)).to(DEVICE)
    wave, selection = torch.randn(1, 16080, device=DEVICE), module.packing.select_all(1, 50, DEVICE)
    kept = saved_bytes(lambda: module(wave, None, 50, selection), module.parameters())
    assert 0 < kept < 0.5 * (16000 // 5 * 512 * 4)
