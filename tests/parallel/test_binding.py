"""Each rank binds itself to the CPUs near its device."""

import json
import os
import subprocess
import sys

import pytest

from mlperf_train.parallel import binding
from mlperf_train.parallel.placement import usable_cpus


@pytest.mark.skipif(sys.platform != "linux" or len(usable_cpus()) < 2, reason="needs Linux and two CPUs")
@pytest.mark.parametrize(
    ("near", "ranks", "switch", "bound"),
    [
        ("{last},9000-9003", 2, "", True),
        ("{last}", 2, "0", False),
        ("{last}", 1, "", False),
        ("9000-9003", 2, "", False),
        ("", 2, "", False),
    ],
)
def test_a_rank_and_its_threads_move_next_to_the_device(tmp_path, near, ranks, switch, bound):
    last = max(usable_cpus())
    (tmp_path / "0000:1b:00.0").mkdir()
    (tmp_path / "0000:1b:00.0/local_cpulist").write_text(near.format(last=last) + "\n")
    program = f"""
import os, pathlib, threading
from mlperf_train.parallel import binding
binding.PCI_DEVICES = pathlib.Path({str(tmp_path)!r})
(earlier := threading.Thread(target=threading.Event().wait, daemon=True)).start()
binding.bind_near("0000:1b:00.0", binding.Placement(0, {ranks}, 0, {ranks}))
print([sorted(os.sched_getaffinity(thread)) for thread in (0, earlier.native_id)])
"""
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"MLPERF_TRAIN_BIND": switch})
    assert json.loads(output) == [[last] if bound else sorted(usable_cpus())] * 2


def test_a_rank_counts_only_its_fraction_of_shared_cores():
    left, right = set(range(56)), set(range(56, 112))
    assert binding.cores_per_rank(left, [left] * 4 + [right] * 4) == 14
    assert binding.cores_per_rank(left | right, [left | right] * 8) == 14
    assert binding.cores_per_rank({0, 1, 2}, [{0, 1, 2}, {3, 4, 5}]) == 3
