"""torch.compile takes the model and its loss as one graph, and gives the eager gradients."""

import numpy as np
import pytest
import torch

import golden
from golden import DEVICE, error
from ziphubert.data.batching import MaskConfig
from ziphubert.model.config import EncoderConfig
from ziphubert.model.hubert import SpeechEncoder
from ziphubert.model.mel import log_mel
from ziphubert.model.regularisers import Regularisers
from ziphubert.model.tensor_draws import Tables, TensorDraws, report_metrics
from ziphubert.settings import build, read_preset
from ziphubert.train.pretraining_data import masked_batch

pytestmark = pytest.mark.gpu

ONE_LAYER = {
    "num_encoder_layers": [1],
    "downsampling_factor": [2],
    "encoder_dim": [16],
    "encoder_unmasked_dim": [12],
    "feedforward_dim": [24],
    "num_heads": [2],
    "cnn_module_kernel": [5],
    "query_head_dim": [4],
    "value_head_dim": [4],
    "pos_head_dim": [2],
}


def assert_same_step(model, forward, seed, batch_count, *, every_site=False):
    """`forward` with tensor draws, against the model with the host's."""
    wave, labels = 0.1 * torch.randn(3, 320 * 40 + 80), torch.randint(23, (3, 40))
    batch = masked_batch(wave, labels, np.random.default_rng(0), model.config, MaskConfig())
    batch = {name: value.to(DEVICE) for name, value in batch.items()}
    regularisers = Regularisers(model)
    eager, host = (regularisers.draw(seed, batch_count, 3) for _ in range(2))
    if every_site:
        eager.firing = host.firing = set(regularisers.gates)

    results, draws = [], TensorDraws(Tables.of(host, regularisers))
    draws.dropout, draws.zipformer = host.dropout, None
    for run, given in ((model, eager), (forward, draws)):
        model.zero_grad()
        loss, _ = run(batch, given)
        loss.backward()
        results.append((loss, golden.gradients(model)))
    report_metrics(host, draws.probes.grad)
    (expected_loss, expected), (loss, got) = results
    assert error(loss, expected_loss) < golden.OUTPUTS
    golden.assert_gradients(got, expected)
    assert eager.metrics
    assert host.metrics.keys() == eager.metrics.keys()
    for site, metric in host.metrics.items():
        assert error(metric, eager.metrics[site]) < golden.REGULARISERS


def test_one_graph_serves_every_draw_and_every_point_of_the_schedules():
    model = golden.model_from(golden.facts("tiny")["config"] | ONE_LAYER).to(DEVICE)
    model.get_parameter("encoder.encoders.0.encoder.layers.0.norm.log_scale").data.fill_(2.0)
    for name, parameter in model.named_parameters():
        if "self_attn_weights.in_proj" in name:
            parameter.data *= 8  # so that the score penalty has work to do
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same_step(model, compiled, 1, 0.0, every_site=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(model, compiled, 2, 3000.0)
        assert_same_step(model, compiled, 3, 1e5, every_site=True)


def test_the_mel_front_end_is_one_graph_too():
    front_end = SpeechEncoder(build(EncoderConfig, read_preset("tiny-mel"))).feature_extractor
    wave, mask = torch.randn(2, 320 * 20 + 80), torch.rand(2, 20) < 0.2

    def features(wave):
        return front_end(*log_mel(wave), mask)

    compiled = torch.compile(features, backend="aot_eager", fullgraph=True)
    weight = front_end.conv_layers[0].weight
    got, expected = (torch.autograd.grad(f(wave).sum(), weight)[0] for f in (compiled, features))
    assert error(got, expected) < golden.GRADIENTS
