"""The model against icefall's outputs and gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import golden
from golden import DEVICE, OUTPUTS, REGULARISERS, error
from ziphubert.data.crops import frame_labels
from ziphubert.model.attention import position_offsets, position_table
from ziphubert.model.config import FrontEndConfig
from ziphubert.model.draws import HostDraws
from ziphubert.model.front_end import standardise
from ziphubert.model.primitives import SWOOSH_L, SWOOSH_R
from ziphubert.model.regularisers import Regularisers
from ziphubert.model.sites import Balancer, Context, Limiter, ScorePenalty, Whiten

pytestmark = pytest.mark.gpu

SETS = ["tiny", "tiny_ln"]


def record_calls(model):
    calls = {}
    for name, module in model.named_modules():
        module.register_forward_hook(
            lambda _, args, out, name=name: calls.update({name: (args, out)})
        )
    return calls


@pytest.mark.parametrize("name", SETS)
def test_each_stage_of_inference(name):
    model, expected = golden.model(name), golden.tensors(f"{name}_forward")
    calls = record_calls(model)
    for utterance in golden.facts(name)["utterances"]:
        wave = expected[f"{utterance['name']}.wave"][None]
        encoded = model.encode(wave)
        got = {
            "extractor": encoded.features,
            "layer_norm": calls["layer_norm"][1],
            "encoder_in": calls["encoder"][0][0][0],
            "output": encoded.output[0],
            "logits": model.logits(encoded.output[0]),
        } | {f"stack{number}": stack[0] for number, stack in enumerate(encoded.stacks)}
        if model.config.front_end.do_normalize:
            got["wave_normalized"] = standardise(wave)[0]
        for key, value in got.items():
            assert error(value, expected[f"{utterance['name']}.{key}"]) < OUTPUTS, key


def test_each_module_of_a_layer():
    model, expected = golden.model("tiny"), golden.tensors("tiny_forward")
    calls = record_calls(model)
    model.encode(expected["utt2.wave"][None])
    stack = "encoder.encoders.1"
    layer = f"{stack}.encoder.layers.0"
    places = {"layer": layer} | {part: f"{stack}.{part}" for part in ("downsample", "out_combiner")}
    keys = [key for key in expected if key.startswith("utt2.detail.") and "pos_table" not in key]
    assert len(keys) == 29
    for key in keys:
        part, side = key.split(".")[2:]
        arguments, output = calls[places.get(part, f"{layer}.{part}")]
        bypass = "bypass" in part or part == "out_combiner"
        assert (
            error((output if side == "out" else arguments[bypass])[0], expected[key]) < OUTPUTS
        ), key
    table = position_table(position_offsets(19, DEVICE), 12)
    assert error(table[:-1], expected["utt2.detail.pos_table"]) < OUTPUTS
    block0 = F.gelu(calls["feature_extractor.conv_layers.0"][1])
    assert error(block0[:2380], expected["utt2.extractor_block0"][:2380]) < OUTPUTS


@pytest.mark.parametrize("name", SETS)
def test_a_padded_batch_gives_each_utterance_its_own_output(name):
    expected, utterances = golden.tensors(f"{name}_forward"), golden.facts(name)["utterances"]
    waves = [expected[f"{utterance['name']}.wave"] for utterance in utterances]
    samples = torch.tensor([len(wave) for wave in waves], device=DEVICE)
    encoded = golden.model(name).encode(pad_sequence(waves, True, padding_value=0.7), samples)
    assert encoded.lengths.tolist() == [utterance["frames"] for utterance in utterances]
    assert encoded.output.isfinite().all()
    for row, utterance in zip(encoded.output, utterances, strict=True):
        assert error(row[: utterance["frames"]], expected[f"{utterance['name']}.output"]) < OUTPUTS


def loss_batch(name, model):
    """The vectors count masked frames in the feature penalty, so every frame is selected."""
    given, config = golden.tensors(f"{name}_loss"), model.config.front_end
    frames = config.frames(given["wave"].shape[1])
    per_frame = golden.facts(name)["config"]["label_rate"] / 50
    labels = [frame_labels(row.cpu().numpy(), 0, frames, per_frame) for row in given["labels"]]
    batch = {
        "wave": standardise(given["wave"]) if config.do_normalize else given["wave"],
        "labels": torch.stack([torch.from_numpy(row) for row in labels]).long(),
        "mask": given["mask"],
    } | model.feature_extractor.packing.select(torch.ones_like(given["mask"]).cpu())._asdict()
    return {key: value.to(DEVICE) for key, value in batch.items()}


@pytest.mark.parametrize(
    ("name", "file", "batch_count"),
    [
        ("tiny", "tiny_loss", None),
        ("tiny_ln", "tiny_ln_loss", None),
        ("tiny", "tiny_regularised_2000", 2000),
        ("tiny", "tiny_regularised_176552", 176552),
    ],
)
def test_loss_and_gradients(name, file, batch_count):
    model = golden.model(name, feature_grad_mult=0.1 if batch_count else 1.0)
    draws = golden.forced_draws(model, 2, batch_count or 0, firing=batch_count is not None)
    loss, sums = model(loss_batch(name, model), draws)
    loss.backward()

    expected = golden.facts(name)["loss"]
    for ours, theirs in {
        "loss": "loss",
        "loss_m_0": "loss_masked",
        "loss_u_0": "loss_unmasked",
        "loss_features_pen": "feature_penalty_term",
        "frames": "sample_size",
        "count_m_0": "count_masked",
        "correct_m_0": "correct_masked",
        "count_u_0": "count_unmasked",
        "correct_u_0": "correct_unmasked",
    }.items():
        assert error(sums[ours], expected[theirs]) < OUTPUTS, ours
    stored = {k[5:]: v for k, v in golden.tensors(file).items() if k.startswith("grad.")}
    golden.assert_gradients(golden.gradients(model), stored)


def test_primitives():
    given = golden.tensors("primitives")
    for name, swoosh in {"swoosh_l": SWOOSH_L, "swoosh_r": SWOOSH_R}.items():
        assert error(swoosh.value(given["swoosh.x"]), given[f"{name}.y"]) < OUTPUTS
        assert (
            error(swoosh.value_and_derivative(given["swoosh.x"])[1], given[f"{name}.dy"]) < OUTPUTS
        )
    assert error(position_table(given["pos48.offsets"].float(), 48), given["pos48.table"]) < OUTPUTS
    for samples, frames in golden.facts("primitives")["frames_for_samples"].items():
        assert FrontEndConfig().frames(int(samples)) == frames


SITES = {
    "balancer": lambda c: Balancer(
        (c["min_positive"], c["max_positive"]), (c["min_abs"], c["max_abs"])
    ),
    "whiten": lambda c: Whiten(c["limit"], c["num_groups"], c["grad_scale"]),
    "score_penalty": lambda c: ScorePenalty(),
    "limiter": lambda c: Limiter(c["min"], c["max"]),
}
CASES = [(kind, case) for kind, cases in golden.facts("regularisers").items() for case in cases]


@pytest.mark.parametrize(("kind", "case"), CASES, ids=[case["name"] for _, case in CASES])
def test_single_regularisers(kind, case):
    given, site = golden.tensors("regularisers"), SITES[kind](case)
    x, grad_out, grad_in = (given[f"{case['name']}.{key}"] for key in ("x", "grad_out", "grad_in"))
    draws = HostDraws(0.0, {site}, {}, None, 1.0)
    output = site(x.requires_grad_(), Context(draws))
    assert torch.equal(output, x)
    output.backward(grad_out)
    assert error(x.grad, grad_in) < REGULARISERS
    assert torch.equal(x.grad, grad_out) != case.get("changes_gradient", True)
    if kind == "whiten":
        assert error(draws.metrics[site], case["metric"]) < REGULARISERS


@pytest.fixture(scope="module")
def base():
    with torch.device("meta"):
        return golden.model_from(golden.facts("base_tensors")["config"])


def test_base_has_icefalls_tensors_in_its_order(base):
    about = golden.facts("base_tensors")
    expected = [item for item in about["tensors"].items() if item[0] not in about["unused"]]
    assert [(name, list(value.shape)) for name, value in base.state_dict().items()] == expected
    assert sum(p.numel() for p in base.parameters() if p.requires_grad) == 94_554_876


def test_schedules(base):
    about, regularisers = golden.facts("schedules"), Regularisers(base)
    # Constant attention never fires in the published recipe, so it has no site.
    expected = {k: v for k, v in about["values"].items() if "const_attention" not in k}
    for column, batch_count in enumerate(about["batch_counts"]):
        got = regularisers.schedule_values(batch_count)
        for name, values in expected.items():
            assert got[name] == pytest.approx(values[column], abs=1e-9), name
