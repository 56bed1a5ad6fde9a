"""The frozen networks in their official formats, and a user's pictures from `prepare` to saved weights."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import diffusers
import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_pil_image

from mlperf_train.backends.select import open_backend
from mlperf_train.benchmarks.stable_diffusion import libraries, sources
from mlperf_train.benchmarks.stable_diffusion.benchmark import StableDiffusionBenchmark, make_inputs
from mlperf_train.benchmarks.stable_diffusion.data import Data
from mlperf_train.benchmarks.stable_diffusion.frozen import OFFICIAL_SIZES, find_frozen
from mlperf_train.benchmarks.stable_diffusion.shape import Shape
from mlperf_train.data.split import Split
from mlperf_train.parallel.placement import Placement
from mlperf_train.weights.lightning import LightningFile
from tests.benchmarks.stable_diffusion.frozen_files import latent_diffusion_state, stock_vae, write_frozen
from tests.support.helpers import make_benchmark, read_all, relative_error, settings_of

pytestmark = pytest.mark.slow
NAME = "stable_diffusion"
CAPTIONS = ["A Café &amp; a   dog!", "", "long " * 99]


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    vae, clip, inception = write_frozen(folder)
    return SimpleNamespace(folder=folder, vae=vae, clip=clip, inception=inception)


@torch.no_grad()
def test_the_context_is_openclips_last_layer_but_one_and_the_stored_unet_is_not_used(frozen):
    settings = settings_of(f"{NAME}/mini", {"MODEL": frozen.folder, "DEVICE": "cpu"})
    inputs = make_inputs(settings, Data(Split([]), Split([]), 4), find_frozen(settings.model))
    benchmark, clip = StableDiffusionBenchmark(settings, inputs, 1), frozen.clip
    tokens = benchmark.collate([{"text": text, "number": 0} for text in CAPTIONS], None)["tokens"]
    assert torch.equal(tokens, open_clip.tokenize(CAPTIONS)) and tokens[1].tolist() == [49406, 49407] + [0] * 75
    x = clip.token_embedding(tokens) + clip.positional_embedding
    for block in clip.transformer.resblocks[:-1]:
        x = block(x, attn_mask=clip.attn_mask)
    model = benchmark.build_model(open_backend(settings, Placement()))
    assert relative_error(model.text(tokens), clip.ln_final(x)) < 1e-5
    assert not model.unet.conv_out.bias.any() and not any(each.requires_grad for each in model.text.parameters())


def test_the_tokenizer_forgets_words(monkeypatch):
    monkeypatch.setattr(libraries, "_CACHED_WORDS", 5)
    for word in "abcdefghijklmnop":
        assert torch.equal(libraries.tokenize([word * 9], 77), open_clip.tokenize([word * 9]))
    assert len(libraries._tokenizer()[0].cache) <= 6


@torch.no_grad()
def test_pictures_features_and_embeddings_are_made_as_in_the_reference(frozen):
    judges, latents = libraries.LibraryJudges(find_frozen(str(frozen.folder)), "cpu"), 3 * torch.randn(1, 4, 20, 20)
    pictures, tokens = judges.decode(latents), open_clip.tokenize(CAPTIONS[:1])
    assert torch.equal(pictures, ((frozen.vae.decode(latents).sample + 1) / 2).clamp(0, 1))
    assert torch.equal(judges.encode(pictures)[:, :4], frozen.vae.encode(2 * pictures - 1).latent_dist.mean)
    frozen.inception.fc = torch.nn.Identity()
    resized = torch.nn.functional.interpolate(pictures, 299, mode="bilinear")
    assert relative_error(judges.features(pictures), frozen.inception(2 * resized - 1)) < 1e-5
    small = np.asarray(to_pil_image(pictures[0]).resize((28, 28), Image.Resampling.BICUBIC)) / 255
    pixels = torch.tensor((small - open_clip.OPENAI_DATASET_MEAN) / open_clip.OPENAI_DATASET_STD).float()
    expected = frozen.clip.encode_image(pixels.permute(2, 0, 1)[None]), frozen.clip.encode_text(tokens)
    assert max(map(relative_error, judges.embed(pictures, tokens), expected)) < 1e-5


def test_files_with_the_official_shapes_give_the_official_model(frozen):
    config = open_clip.get_model_config("ViT-H-14")
    with torch.device("meta"):
        vae = stock_vae((128, 256, 512, 512), 2)
        state = latent_diffusion_state(vae, open_clip.CLIP(**config))
    file = SimpleNamespace(path=frozen.folder, shapes={name: tuple(each.shape) for name, each in state.items()})
    files = replace(find_frozen(str(frozen.folder)), diffusion=file, clip_config=config)
    assert files.with_text_sizes(Shape()) == Shape() and files.sizes() == OFFICIAL_SIZES
    assert sum(each.numel() for each in vae.parameters()) == 83_653_863


def test_a_checkpoints_code_never_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    torch.save({"state_dict": {"weight": torch.ones(2)}, "callbacks": Trap()}, tmp_path / "x.ckpt")
    assert LightningFile(tmp_path / "x.ckpt").shapes == {"weight": (2,)} and not (tmp_path / "ran").exists()


@pytest.fixture
def own(frozen, tiny, tmp_path):
    """Return settings for a folder of pictures as people have them, each with a caption beside it."""
    pictures = {
        "train/Red one.JPG": Image.new("CMYK", (30, 20), (0, 255, 255, 0)),
        "train/more/clear.png": Image.new("RGBA", (9, 40)),
        "train/grey.webp": Image.new("L", (16, 16), 90),
        "val/a.png": Image.new("RGB", (20, 20), "blue"),
        "val/b.jpeg": Image.new("RGB", (20, 20), "green"),
    }
    for (name, picture), encoding in zip(pictures.items(), ("utf-8", "utf-16", "utf-8-sig") * 2, strict=False):
        (path := tmp_path / "my pictures" / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(path)
        path.with_suffix(".TXT").write_text(f'é "{path.stem}",\r\n\tdrawn\r\n', encoding)
    (tmp_path / "my pictures/Thumbs.db").touch()
    return tiny[NAME] | {"DATADIR": tmp_path / "my pictures", "MODEL": frozen.folder, "IMAGE_SIZE": 8}


def test_a_folder_of_pictures_is_prepared_trained_on_and_evaluated(frozen, own, train, tmp_path):
    before = sorted(own["DATADIR"].rglob("*"))
    train(NAME, own).assert_refused("is not prepared")
    summary = json.loads(train(NAME, own, "--json", command="prepare").out)
    assert (summary["tier"], summary["train_samples"], summary["eval_samples"]) == ("custom", 3, 2)
    samples = {each["text"]: each["moments"] for each in read_all(make_benchmark(NAME, own).inputs.train)}
    assert sorted(samples) == [f'é "{name}", drawn' for name in ("Red one", "clear", "grey")]
    white = frozen.vae.encode(torch.ones(1, 3, 8, 8)).latent_dist.parameters
    assert relative_error(torch.from_numpy(samples['é "clear", drawn']), white) < 1e-3

    reachable = {"TARGET": 1e8, "CLIP_TARGET": -1, "MAX_STEPS": 1, "SAVE_DIR": tmp_path / "saved"}
    result = train(NAME, own | reachable)
    assert result.status == 0 and result.log().value("submission_benchmark") == f"{NAME}_custom", result.err
    assert Image.open(result.logdir / "samples_0/step_1.png").size == (2 * 8, 8)
    assert diffusers.UNet2DConditionModel.from_pretrained(tmp_path / "saved").config.cross_attention_dim == 128
    assert sorted(own["DATADIR"].rglob("*")) == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda folder: (folder / "train/grey.TXT").unlink(), "grey.webp"),
        (lambda folder: (folder / "train/grey.TXT").write_text("\n"), "grey.TXT is empty"),
        (lambda folder: (folder / "val/a.png").write_text("<html>"), "a.png"),
        (lambda folder: shutil.copy(folder / "val/a.png", folder / "train/grey.webp"), "identical to training"),
        (lambda folder: (folder / "test.txt").write_text("grey.webp"), "seems to list splits"),
    ],
)
def test_a_fault_in_the_folder_is_named(own, train, change, words):
    change(own["DATADIR"])
    train(NAME, own, command="prepare").assert_refused(words)


def test_missing_networks_and_a_missing_extra_are_named(own, tiny, train, tmp_path, monkeypatch):
    train(NAME, own | {"MODEL": ""}, command="prepare").assert_refused("MODEL is not set")
    train(NAME, own | {"MODEL": tmp_path}, command="prepare").assert_refused(f"lacks {sources.CHECKPOINT}")
    train(NAME, own | {"IMAGE_SIZE": 10}, command="prepare").assert_refused("IMAGE_SIZE=10", "multiple of 4")
    monkeypatch.setattr(libraries, "find_spec", lambda _: None)
    train(NAME, tiny[NAME] | {"MODEL": own["MODEL"]}).assert_refused("diffusion extra", "pip install")
