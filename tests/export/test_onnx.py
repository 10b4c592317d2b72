import json
import shutil

import numpy as np
import pytest
import sherpa_onnx
import soundfile
import torch
from torch.testing import assert_close

import spoken
import ziphubert
from synthetic import RATE
from ziphubert.cli.main import main
from ziphubert.data.index import open_split
from ziphubert.errors import UserError
from ziphubert.export.checking import check_graphs
from ziphubert.export.sherpa import ARGUMENTS, WAVEFORM_CTC
from ziphubert.inference.onnx_graphs import layer_name
from ziphubert.inference.runtime import open_encoder
from ziphubert.labels.store import open_labels
from ziphubert.train.models import open_model

CPU = torch.device("cpu")


def open_sherpa(folder, recogniser):
    files = {key: str(folder / file) for key, file in ARGUMENTS[recogniser].items()}
    return getattr(sherpa_onnx.OfflineRecognizer, f"from_{recogniser}")(**files)


def description(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", ["waveform", "mel"])
def test_every_length_matches_pytorch(checkpoint, onnx_folder, name, rows):
    graph, model = (open_encoder(open_model(f(name)), CPU) for f in (onnx_folder, checkpoint))
    layers = [None, *range(1, len(model.config.zipformer.stacks) + 1)]
    for frames in range(17):
        width = model.config.front_end.window - 320 + 337 * frames
        wave, samples = 0.1 * torch.randn(rows, width), torch.tensor([width, width // 2, 1][:rows])
        found, lengths = graph.batch(wave, samples, [layer_name(layer) for layer in layers])
        expected, true_lengths = model(wave, samples, layers)
        assert lengths.tolist() == true_lengths.tolist() and lengths[0] == frames
        for one, other in zip(found, expected, strict=True):
            for row, length in enumerate(lengths):
                torch.testing.assert_close(
                    one[row, :length], other[row, :length], rtol=1e-4, atol=1e-4
                )


@pytest.mark.parametrize("name", ["waveform", "mel"])
@pytest.mark.parametrize(
    "method",
    ["greedy_search", "modified_beam_search", "ctc_greedy_search", "ctc_prefix_beam_search"],
)
def test_every_search_gives_pytorchs_text(checkpoint, onnx_folder, transcribe, name, method):
    flags = ["--decoding-method", method]
    assert transcribe(onnx_folder(name), *flags) == transcribe(checkpoint(name), *flags)


@pytest.mark.parametrize(
    ("name", "recogniser", "method"),
    [
        ("waveform", "omnilingual_asr_ctc", "ctc_greedy_search"),
        ("mel", "zipformer_ctc", "ctc_greedy_search"),
        ("mel", "transducer", "greedy_search"),
    ],
)
def test_sherpa_onnx_gives_our_text(onnx_folder, transcribe, clips, name, recogniser, method):
    folder = onnx_folder(name)
    assert f"from_{recogniser}(" in (folder / "README.md").read_text()
    sherpa = open_sherpa(folder, recogniser)
    streams = [sherpa.create_stream() for _ in clips]
    for stream, clip in zip(streams, clips, strict=True):
        stream.accept_waveform(RATE, soundfile.read(clip, dtype="float32")[0])
    sherpa.decode_streams(streams)
    ours = transcribe(folder, "--decoding-method", method, "--max-sym-per-frame", 1)
    assert [" ".join(stream.result.text.split()) for stream in streams] == ours


def test_sherpa_onnx_is_offered_only_what_it_gets_right(onnx_folder):
    assert description(onnx_folder("waveform"))["onnx"]["sherpa_onnx"] == ["omnilingual_asr_ctc"]
    unnormalised = onnx_folder("int8")
    assert description(unnormalised)["onnx"]["sherpa_onnx"] == []
    assert not {"model.onnx", "tokens.txt"} & {path.name for path in unnormalised.iterdir()}
    assert "not for sherpa-onnx" in (unnormalised / "README.md").read_text()


def test_int8_is_small_and_close_whatever_else_is_in_the_batch(checkpoint, onnx_folder):
    folder, stored = onnx_folder("int8"), open_model(checkpoint("int8"))
    float32 = sum(weight.nbytes for weight in stored.weights.values())
    assert (folder / "encoder.onnx").stat().st_size < 0.6 * float32
    graph, wave = open_encoder(open_model(folder)), 0.01 * torch.randn(1, 9000)
    samples = torch.tensor([9000, 20000])
    (alone,), _ = graph(wave, samples[:1])
    (expected,), _ = open_encoder(stored, CPU)(wave, samples[:1])
    assert 1e-4 < (alone - expected).norm() / expected.norm() < 0.03

    batch = torch.randn(2, 20000)
    batch[0, :9000] = wave
    (beside,), _ = graph(batch, samples)
    torch.testing.assert_close(beside[:1, : alone.shape[1]], alone, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("weight", "output"),
    [
        ("encoder.encoder.encoders.0.layers.1.norm.log_scale", "output"),
        ("ctc_output.1.weight", "log_probs"),
        ("joiner.decoder_proj.bias", "decoder"),
        ("joiner.output_linear.bias", "joiner"),
    ],
)
def test_the_check_notices_a_wrong_graph(checkpoint, onnx_folder, weight, output):
    stored = open_model(checkpoint("mel"))
    model = stored.build().eval().requires_grad_(False)
    model.get_parameter(weight).mul_(1.1)
    with pytest.raises(UserError, match=f"graph's {output} differs"):
        check_graphs(model, onnx_folder("mel"), stored.settings, int8=False)


@pytest.mark.parametrize("name", ["waveform", "mel", "int8"])
def test_graphs_hold_no_paths(onnx_folder, name):
    for path in onnx_folder(name).iterdir():
        for trace in (b"private-folder", b"site-packages", b"ziphubert/model"):
            assert trace not in path.read_bytes()


@pytest.mark.parametrize("file", ["model.onnx", "decoder.onnx", "joiner.onnx"])
def test_a_truncated_graph_gets_one_line(onnx_folder, transcribe, tmp_path, file):
    path = shutil.copytree(onnx_folder("mel"), tmp_path / "copy") / file
    path.write_bytes(path.read_bytes()[:500])
    for config in (description(path.parent), description(path.parent) | {"files": {}}):
        (path.parent / "config.json").write_text(json.dumps(config))  # with and without checksums
        with pytest.raises(SystemExit, match=rf"{file}: truncated or damaged [^\n]*$"):
            transcribe(path.parent)


def test_graphs_cannot_stand_in_for_weights(onnx_folder, tmp_path):
    with pytest.raises(SystemExit, match="holds ONNX graphs, which can only be run"):
        main(["export", str(onnx_folder("mel")), "--out", str(tmp_path / "again")])


@pytest.mark.parametrize("recogniser", ARGUMENTS)
def test_sherpa_onnx_hears_nothing_in_less_than_a_frame(onnx_folder, recogniser):
    sherpa = open_sherpa(
        onnx_folder("waveform" if recogniser == WAVEFORM_CTC else "mel"), recogniser
    )
    stream = sherpa.create_stream()
    stream.accept_waveform(RATE, [0.1] * 300)
    sherpa.decode_stream(stream)
    assert stream.result.text == ""


def run(*arguments):
    main(list(map(str, arguments)))


@pytest.mark.parametrize("variant", ["waveform", "mel"])
def test_onnx_gives_the_features_and_text_of_its_checkpoint(
    checkpoint, onnx_folder, clips, tmp_path, variant
):
    model, original = ziphubert.load(onnx_folder(variant)), ziphubert.load(checkpoint(variant))
    assert model.network is None
    found, expected = (each.embed(clips, layer="all") for each in (model, original))
    assert_close(found, expected, atol=1e-3, rtol=0)
    assert model.transcribe(clips) == original.transcribe(clips)
    with pytest.raises(ziphubert.UserError, match="ONNX models give no gradients"):
        model.embed(clips, differentiable=True)

    run("embed", onnx_folder(variant), *clips, "--out", tmp_path, "--layer", 1)
    with pytest.raises(SystemExit, match="--use-bf16 cannot change"):
        run("embed", onnx_folder(variant), *clips, "--out", tmp_path / "half", "--use-bf16", 1)
    alone = original.embed(clips[1], layer=1).values.numpy()
    assert_close(np.load(tmp_path / "1.npy"), alone, atol=1e-3, rtol=0)


def test_exported_folders_teach(onnx_folder, folder, tmp_path):
    splits = {"train": spoken.utterances(3), "dev": spoken.utterances(1, 1)}
    corpus = spoken.write_corpus(tmp_path / "corpus", **splits)
    for number, model in enumerate([folder, onnx_folder("waveform")]):
        run("label", "--manifest-dir", corpus, "--teacher", model, "--num-clusters", 4)
        out = tmp_path / f"ids-{number}"
        run("embed", model, corpus / "1-0.wav", "--out", out, "--codebook", corpus / "labels")
        labels = open_labels(open_split(corpus, "dev"), corpus / "labels")[0]
        assert len(set(labels)) > 1
        # This model's window is under 25 ms, so it can have a frame more than there are labels.
        np.testing.assert_array_equal(np.load(out / "1-0.npy")[: len(labels)], labels)
