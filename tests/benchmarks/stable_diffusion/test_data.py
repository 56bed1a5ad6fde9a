"""Shards, captions, statistics and the order of samples."""

import io
import pickle
import shutil
import tarfile
from collections import Counter

import numpy as np
import pytest

from mlperf_train.benchmarks.stable_diffusion import mini
from mlperf_train.benchmarks.stable_diffusion.data import find_data
from mlperf_train.benchmarks.stable_diffusion.order import ResampledShards
from mlperf_train.config.registry import sources_of
from tests.support.helpers import read_all, settings_of

NAME = "stable_diffusion"
CAPTION = mini.CAPTIONS[0].encode()
VERSIONS = (2, 0), (1, 0), (3, 0)  # Of the .npy format.


def npy(array, version=None):
    np.lib.format.write_array(content := io.BytesIO(), array, version)
    return content.getvalue()


MOMENTS = npy(np.zeros((1, 8, 4, 4), np.float32))


@pytest.fixture
def data(tiny, tmp_path):
    return shutil.copytree(tiny[NAME]["DATADIR"], tmp_path / "data")


def pack(path, members):
    """Write an archive as the reference does, from a folder."""
    (folder := path.with_suffix(".members")).mkdir(parents=True)
    for name, content in members.items():
        (folder / name).write_bytes(content)
    with tarfile.open(path, "w") as archive:
        archive.add(folder, arcname="")
    shutil.rmtree(folder)


def test_the_references_layout_is_read_and_other_archives_are_left_out(data, capsys):
    shutil.rmtree(data / "train")
    arrays, texts = np.random.default_rng(0).normal(size=(3, 1, 8, 4, 4)).astype(np.float32), ["a café", "", "b\n c"]
    parts = {"npy": list(map(npy, arrays, VERSIONS)), "txt": [text.encode() for text in texts], "json": [b"{}"] * 3}
    members = {f"{key:09}.{suffix}": each for suffix, contents in parts.items() for key, each in enumerate(contents)}
    pack(data / "laion-400m/webdataset-moments-filtered/00000.tar", members | {"._000000000.npy": b"macOS"})
    pack(data / "laion-400m/webdataset-moments-filtered/val-0.tar", members)
    pack(data / "laion-400m/webdataset-filtered/00000.tar", {"0.jpg": b"", "0.txt": b""})
    (data / "val2014_30k.tsv").write_text('image_id\tid\tcaption\n1\t2\t"A ""big"" dog. \n"\n3\t4\tA 12" pizza\n')
    train, evaluation, size = find_data(data)
    samples = read_all(train)
    assert size == 4 and [each["text"] for each in samples] == texts and "left out 2 archive" in capsys.readouterr().err
    assert np.array_equal([each["moments"] for each in samples], arrays)
    assert [each["text"] for each in read_all(evaluation)] == ['A "big" dog.', 'A 12" pizza']


def test_a_shard_holds_nothing_for_each_sample_and_rebuilds_a_lost_index(data):
    few, many = sorted(find_data(data).train.shards, key=lambda shard: shard.count)[::2]
    assert few.count < many.count and len(pickle.dumps(few)) == len(pickle.dumps(many))
    many.index.unlink()
    assert len(many.open()(0, many.count)) == many.count


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"0.npy": MOMENTS}, "lacks 0.txt"),
        ({"0.npy": MOMENTS, "0.txt": CAPTION, "1.txt": CAPTION}, "lacks 1.npy"),
        ({"0.jpg": b"", "0.txt": CAPTION}, "no latent moments"),
        ({"0.npy": npy(np.zeros((1, 4, 4, 4))), "0.txt": CAPTION}, "[1, 4, 4, 4]"),
        ({"0.npy": npy(np.zeros((1, 8, 6, 6))), "0.txt": CAPTION}, "size 6"),
        ({"0.npy": MOMENTS, "0.txt": CAPTION, "1.npy": MOMENTS[:-4], "1.txt": CAPTION}, "1.npy"),
        ({"0.npy": npy(np.full((8, 4, 4), np.nan)), "0.txt": CAPTION}, "sample 0 holds NaN"),
        ({"0.npy": MOMENTS, "0.txt": b"caf\xe9"}, "sample 0"),
    ],
)
def test_a_bad_shard_is_named_before_the_clock(tiny, train, data, members, words):
    pack(data / "train/00009.tar", members)
    train(NAME, tiny[NAME] | {"DATADIR": data}).assert_refused("00009.tar", words)


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("train/00001.tar", lambda path: path.write_bytes(path.read_bytes()[:5000]), "truncated"),
        ("evaluation/captions.tsv", lambda path: path.write_text("image_id\tcaption\n1\ta\n2\t \n"), "row 2"),
        ("evaluation/captions.tsv", lambda path: path.write_text("id\ttext\n1\ta\n"), "image_id and caption"),
        ("evaluation/statistics.npz", lambda path: np.savez(path, mu=np.zeros(3)), "mu has shape [3]"),
        ("evaluation/statistics.npz", lambda path: path.write_text("<html>"), "cannot read"),
    ],
)
def test_another_bad_file_is_named_before_the_clock(tiny, train, data, name, damage, words):
    damage(data / name)
    train(NAME, tiny[NAME] | {"DATADIR": data}).assert_refused(name, words)


def test_each_loader_reads_whole_shards_that_it_draws_with_replacement():
    starts = np.arange(11) * 2000
    positions = (np.arange(2500)[:, None] * 128 * 8 + np.arange(8)).ravel()  # Those of the first loader.
    indices = ResampledShards(starts, 1).at(positions).reshape(10, 2000)
    shards = indices[:, 0] // 2000
    assert np.array_equal(np.sort(indices), starts[shards, None] + np.arange(2000)) and len({*shards}) < 10
    assert (indices[:, :1000] % 2000 < 1000).all() and abs(np.corrcoef(indices[0, :1000], range(1000))[0, 1]) < 0.1
    assert np.array_equal(ResampledShards(starts, 1).at(positions[-5:]), indices[-1, -5:])  # A resumed run starts here.
    assert not np.array_equal(ResampledShards(starts, 2).at(positions[:9]), indices[0, :9])


def test_the_samples_of_unequal_shards_are_equally_likely():
    counts = Counter(ResampledShards(np.array([0, 2, 20]), 0).at(np.arange(20_000)).tolist())
    assert sorted(counts) == list(range(20)) and 850 < min(counts.values()) < max(counts.values()) < 1150


def test_the_sources_list_every_official_file():
    found = sources_of(settings_of(NAME, {}))
    assert list(found[0].checksums)[::831] == ["00000.tar", "00831.tar"]
    assert found[0].checksums["00003.tar"] == "69ba3d5e8e34c05dcaddc85045439bf7"
    assert Counter(source.place for source in found for _ in source.checksums) == {"DATADIR": 834, "MODEL": 4}
