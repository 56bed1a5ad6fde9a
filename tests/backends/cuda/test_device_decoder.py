"""DECODER=device with CUDA's decoder: on a GPU, and on a CPU, where libjpeg stands in for nvJPEG."""

import io
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain

import numpy as np
import pytest
import torch
from PIL import Image

from mlperf_train.backends.cpu.backend import CpuBackend
from mlperf_train.backends.cuda import decoder as cuda_decoder
from mlperf_train.backends.cuda.decoder import CudaDecoder
from mlperf_train.backends.select import open_backend
from mlperf_train.data.images import host_decoder
from mlperf_train.data.images.jpeg_batches import JpegBatch, Packer
from mlperf_train.data.images.pipeline import ImagePipeline
from mlperf_train.data.images.views import CenterCrop, Cut, RandomCrop
from mlperf_train.data.order import Shuffle, evaluation_requests, training_requests
from mlperf_train.engine.feed import Feed
from mlperf_train.errors import InputError
from mlperf_train.parallel.placement import Placement
from tests.support.helpers import make_benchmark
from tests.support.image_files import (
    FOR_THE_DEVICE,
    FOR_THE_HOST,
    KINDS,
    picture,
    truncated,
    without_its_tables,
    write_pictures,
)

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:The image decoding and encoding:DeprecationWarning")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ON_DEVICE = {"DECODER": "device"}


def views(size):
    crops = [RandomCrop(size, kind, 0.05, True) for kind in ("bilinear", "bicubic")]
    return [*crops, CenterCrop(size, "bilinear", size * 8 // 7), CenterCrop(size, "bicubic", size)]


def differences(pixels, files, view, seeds):
    """Return each image's distance from the reference."""
    for found, file, seed in zip(pixels.cpu(), files, seeds, strict=True):
        image = host_decoder.decode(file)
        yield (found.float() - host_decoder.reference_view(image, view, view.cut(*image.shape[:2], (), seed))).abs()


def without_a_gpu(patch):
    patch(cuda_decoder, "_side_stream", lambda _: ThreadPoolExecutor(1))
    patch(cuda_decoder, "_drain_stream", lambda: None)


def resize_one_by_one(pixels, rows, whole, cuts, view):
    for row, image, cut in zip(rows, whole, cuts, strict=True):
        pixels[row] = host_decoder.reference_view(image.permute(1, 2, 0), view, Cut(*cut))


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("pictures"))


@pytest.fixture
def settings(request, tiny, pictures, monkeypatch):
    """The kernel is too slow in the interpreter for whole runs, and has a test of its own."""
    if request.param == "cpu":
        without_a_gpu(monkeypatch.setattr)
        monkeypatch.setattr("mlperf_train.backends.cuda.triton_resize.resize_into", resize_one_by_one)
        monkeypatch.setattr(CpuBackend, "open_decoder", lambda self, view, size: CudaDecoder(view, size, self.device))
    changes = {"DATADIR": pictures, "DEVICE": request.param, "COMPILE": 0, "IMAGE_SIZE": 32, "RESNET_WIDTH": 8}
    return tiny["resnet"] | changes | {"BATCHSIZE": 12, "GRADIENT_STEPS": 2}


on_each_device = pytest.mark.parametrize("settings", DEVICES, indirect=True)


def open_feed(settings, training):
    benchmark = make_benchmark("resnet", settings)
    split = benchmark.inputs.train if training else benchmark.inputs.evaluation
    feed = Feed(benchmark, open_backend(benchmark.settings, Placement()), split, 16, training)
    if training:
        return feed, lambda steps=3: training_requests(Shuffle(len(split), 1, 5), benchmark.batching, 0, steps)
    return feed, lambda: evaluation_requests(len(split), benchmark.batching, 0)


def fallbacks(feed):
    return feed.stage.counts()["host_fallbacks"]


# What a worker sends


def rows_on_the_device(files, min_window=1):
    view = CenterCrop(8, "bilinear", 8)
    samples = [{"image": file, "origin": "a file"} for file in files]
    packer = Packer(ImagePipeline("device", view, view).collate, view, min_window)
    return JpegBatch(packer(samples, None)).device_rows.tolist()


def test_a_scan_that_was_overwritten_does_not_reach_the_device():
    file = bytearray(picture(0, 500, 375))
    file[2000:4000] = np.random.default_rng(0).bytes(2000)
    with pytest.raises(InputError, match="cannot read a file"):
        rows_on_the_device([bytes(file)])


def test_only_plain_jpegs_within_the_limits_go_to_the_device():
    assert rows_on_the_device([picture(0, 64, 48, kind) for kind in KINDS]) == list(range(len(FOR_THE_DEVICE)))
    assert rows_on_the_device([picture(0, 4097, 8), picture(0, 4096, 8), picture(0, 64, 48) + b"trailer"]) == [1, 2]
    assert rows_on_the_device([picture(0, 64, 47), picture(0, 64, 48)], min_window=48) == [1]


# The kernel


def by_pillow(file):
    return host_decoder.decode(file.tobytes()).permute(2, 0, 1).contiguous()


def kernel_errors(device, size):
    """Return each view's largest and mean difference. The images are noise, which shows a sub-pixel shift."""
    shapes = [(size + 3, size + 3), (5 * size + 1, 3 * size), (size // 2, size), (3, 2), (size, size)]
    files = [picture(seed, *shape, "444", grain=1) for seed, shape in enumerate(shapes)]
    files.insert(1, picture(0, 30, 20, "png"))
    errors = []
    for view in views(size):
        with closing(CudaDecoder(view, len(files), torch.device(device))) as decoder:
            decoder._nvjpeg = lambda files: [by_pillow(file).to(device) for file in files]
            pixels, _ = decoder.decode_now(files, range(len(files)))
            found = torch.stack(list(differences(pixels, files, view, range(len(files)))))
        errors.append((found.max().item(), found.mean().item()))
    return errors


@pytest.mark.slow
def test_the_kernel_in_the_interpreter():
    pytest.importorskip("triton", "3.8")  # Older interpreters do not run with today's NumPy.
    output = subprocess.check_output([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"})
    errors = json.loads(output)
    assert len(errors) == 4 and all(most <= 2 and mean < 0.1 for most, mean in errors), errors


@pytest.mark.parametrize(("capability", "cubic", "crops_first"), [(90, False, True), (100, True, False)])
def test_the_kernel_compiles_for_a_gpu(capability, cubic, crops_first, monkeypatch, tmp_path):
    """The interpreter accepts code that the compiler rejects."""
    import triton
    from triton.backends.compiler import GPUTarget

    from mlperf_train.backends.cuda.triton_resize import TILE, _resize

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"SIZE": 224, "CUBIC": cubic, "CROPS_FIRST": crops_first, "HIGH": TILE[0], "WIDE": TILE[1]}
    types = {"places": "*i64", "cuts": "*fp32", "pixels": "*u8"} | dict.fromkeys(constants, "constexpr")
    source, target = triton.compiler.ASTSource(_resize, types, constants), GPUTarget("cuda", capability, 32)
    assert triton.compile(source, target, {"num_warps": TILE[2]}).asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("size", [224, 294])
def test_the_kernel_on_a_gpu(size):
    errors = kernel_errors("cuda:0", size)
    print("largest and mean difference for each view:", errors)
    assert all(most <= 2 and mean < 0.1 for most, mean in errors), errors


@pytest.mark.gpu
@pytest.mark.parametrize("view", views(224), ids=str)
def test_nvjpeg_matches_the_host_in_a_full_batch(view):
    files = [picture(seed, 500 - seed, 375 + seed, kind, grain=6) for seed, kind in enumerate(list(KINDS) * 4)] * 11
    seeds = range(len(files))
    with closing(CudaDecoder(view, len(files), torch.device("cuda", 0))) as decoder:
        pixels, fallbacks = decoder.decode_now(files, seeds)
    means = torch.stack([each.mean() for each in differences(pixels, files, view, seeds)]).view(-1, len(KINDS))
    errors = dict(zip(KINDS, means.amax(0).tolist(), strict=True))
    print("mean difference of the worst image of each kind:", errors)
    assert max(errors.values()) < CudaDecoder.tolerance and fallbacks == 44 * len(FOR_THE_HOST), (errors, fallbacks)


@pytest.mark.gpu
def test_decoding_ahead_spoils_no_batch_that_the_step_has_yet_to_read(tiny):
    view, files = RandomCrop(224, "bilinear", 0.05, True), [picture(seed, 500, 375) for seed in range(32)]
    backend = open_backend(make_benchmark("resnet", tiny["resnet"] | {"DEVICE": "cuda"}).settings, Placement())
    with closing(backend.open_decoder(view, 32)) as decoder:
        pack = decoder.packer(ImagePipeline("device", view, view).collate)
        samples = [{"image": file, "origin": "a file"} for file in files]
        steps = [[pack(samples, range(n, n + 32)) | {"real": torch.ones(32, dtype=torch.bool)}] for n in range(24)]
        expected, found = [batch["pixels"].cpu() for [batch], _ in decoder.finish(steps)], []
        for [batch], _ in decoder.finish(steps, ahead=2):
            torch.cuda._sleep(50_000_000)
            found.append(backend.upload(batch)["pixels"].clone())
    spoilt = [step for step, pixels in enumerate(found) if not torch.equal(pixels.cpu(), expected[step])]
    assert spoilt == []


# The feed


@on_each_device
@pytest.mark.parametrize(("training", "workers", "epochs"), [(True, 2, 2 * 2), (False, 0, 1)])
def test_the_device_gets_the_hosts_batches_and_counts_what_it_left(settings, training, workers, epochs):
    """The evaluation set ends in padding, and is loaded again after a load that was abandoned."""
    settings |= {"NUM_WORKERS": workers}
    (host, requests), (device, _) = open_feed(settings, training), open_feed(settings | ON_DEVICE, training)
    with host, device:
        next(device.load(requests()))
        before, expected, found = fallbacks(device), list(host.load(requests())), list(device.load(requests()))
    assert list(map(len, found)) == list(map(len, expected))
    assert (fallbacks(host), fallbacks(device) - before) == (0, epochs * len(FOR_THE_HOST))
    for ours, theirs in zip(chain(*found), chain(*expected), strict=True):
        assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ("labels", "real"))
        assert (ours["pixels"].dtype, ours["pixels"].device.type) == (torch.uint8, settings["DEVICE"])
        error = (ours["pixels"].cpu().float() - theirs["pixels"]).abs().mean((1, 2, 3)).max().item()
        assert error <= (0 if settings["DEVICE"] == "cpu" else CudaDecoder.tolerance), error


@on_each_device
def test_a_set_without_a_jpeg_goes_through_the_host(settings, tiny):
    feed, requests = open_feed(settings | ON_DEVICE | {"DATADIR": tiny["resnet"]["DATADIR"], "NUM_WORKERS": 1}, False)
    with feed:
        shapes = [batch["pixels"].shape for [batch] in feed.load(requests())]
    assert (shapes, fallbacks(feed)) == ([(5, 32, 32, 3)] * 3, 15)


@pytest.mark.parametrize("settings", ["cpu"], indirect=True)
def test_fewer_workers_read_than_decode(settings):
    counts = []
    for decoder in ("host", "device"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("mlperf_train.engine.feed.Loader", lambda *_: io.BytesIO())
            with open_feed(settings | {"NUM_WORKERS": "", "DECODER": decoder}, training=True)[0] as feed:
                counts.append(feed.workers)
    assert counts == [15, 6]


@pytest.mark.slow
@on_each_device
def test_a_dead_worker_ends_the_feed(settings):
    before = set(multiprocessing.active_children())
    feed, requests = open_feed(settings | ON_DEVICE | {"NUM_WORKERS": 1}, training=True)
    [worker] = set(multiprocessing.active_children()) - before
    with pytest.raises(InputError, match="a loader worker was killed by SIGKILL"), feed:
        for _ in feed.load(requests(1000)):
            worker.kill()
            worker.join()


# Runs


@on_each_device
def test_a_run_follows_the_hosts_and_reads_nothing_before_the_clock(settings, train, on_marker, monkeypatch):
    expected, events, read = train("resnet", settings), [], host_decoder.decode_view
    monkeypatch.setattr(host_decoder, "decode_view", lambda file, *rest: events.append("host") or read(file, *rest))
    monkeypatch.setattr(Packer, "__call__", noting_origins(Packer.__call__, events))
    on_marker("run_start", lambda: events.append("run_start"))
    found = train("resnet", settings | ON_DEVICE)
    tolerance = 1e-6 if settings["DEVICE"] == "cpu" else 0.15  # So small a network amplifies any other rounding.
    assert found.curve()[:2] == pytest.approx(expected.curve()[:2], abs=tolerance), (found.curve(), expected.curve())
    assert set(events[: events.index("run_start")]) == {"generated", "host"} and "file" in events


def noting_origins(pack, events):
    def noting(self, samples, seeds):
        events.extend("generated" if "generated" in sample["origin"] else "file" for sample in samples)
        return pack(self, samples, seeds)

    return noting


@pytest.mark.gpu
def test_a_replayed_run_takes_the_devices_pixels(tiny, pictures, train):
    settings = tiny["resnet"] | {"DATADIR": pictures, "DEVICE": "cuda", "COMPILE": 0, "BATCHSIZE": 6, "NUM_WORKERS": 2}
    plain, replayed = (train("resnet", settings | ON_DEVICE | {"CUDA_GRAPHS": graphs}) for graphs in (0, 1))
    assert replayed.curve()[:2] == pytest.approx(plain.curve()[:2], abs=0.03), (replayed.curve(), plain.curve())


@pytest.mark.parametrize(
    ("settings", "damage"),
    [("cpu", truncated), ("cpu", without_its_tables), pytest.param("cuda", truncated, marks=pytest.mark.gpu)],
    indirect=["settings"],
)
def test_a_corrupt_image_is_named_and_stops_the_run(settings, train, tmp_path, damage):
    path = shutil.copytree(settings["DATADIR"], tmp_path / "own") / "val/a/00_420.JPEG"
    path.write_bytes(damage(path.read_bytes()))
    result = train("resnet", settings | ON_DEVICE | {"DATADIR": tmp_path / "own"})
    assert result.status == 2 and f"cannot read {path}" in result.err and "Traceback" not in result.err, result.err
    assert result.log().first("run_stop").metadata["status"] == "aborted"


@pytest.mark.parametrize("settings", ["cpu"], indirect=True)
def test_a_sound_file_that_the_device_refuses_is_named(settings, train, monkeypatch):
    decode = CudaDecoder._nvjpeg

    def refusing_grey(self, files):
        if any(Image.open(io.BytesIO(file.tobytes())).mode == "L" for file in files):
            raise RuntimeError("Failed to decode batch: 6")
        return decode(self, files)

    monkeypatch.setattr(CudaDecoder, "_nvjpeg", refusing_grey)
    result = train("resnet", settings | ON_DEVICE)
    assert result.status == 2 and "_grey.JPEG: Failed to decode batch: 6. DECODER=host" in result.err, result.err


@pytest.mark.parametrize("settings", ["cpu"], indirect=True)
def test_a_library_that_is_missing_or_has_no_nvjpeg_is_refused_before_the_clock(settings, train, monkeypatch):
    def not_compiled(*_):
        raise RuntimeError("torchvision not compiled with nvJPEG support")

    monkeypatch.setattr(CudaDecoder, "_nvjpeg", not_compiled)
    train("resnet", settings | ON_DEVICE).assert_refused("DECODER=device", "not compiled with nvJPEG")
    monkeypatch.setitem(sys.modules, "torchvision.io", None)
    train("resnet", settings | ON_DEVICE).assert_refused("DECODER=device", "torchvision", "--no-deps")


def test_a_cpu_is_refused_and_prepare_needs_no_device(tiny, pictures, train, tmp_path):
    settings = tiny["resnet"] | ON_DEVICE | {"DATADIR": shutil.copytree(pictures, tmp_path / "own")}
    train("resnet", settings).assert_refused("DECODER=device", "DEVICE=cpu")
    assert train("resnet", settings, command="prepare").status == 0
    path = settings["DATADIR"] / "train/a/00_420.JPEG"
    path.write_bytes(without_its_tables(path.read_bytes()))
    train("resnet", settings, command="prepare").assert_refused(path)


if __name__ == "__main__":
    without_a_gpu(setattr)
    print(json.dumps(kernel_errors("cpu", 11)))
