"""Evicting the data from the page cache."""

import os
import shutil
import subprocess

import pytest

from mlperf_train.host import page_cache


def test_without_root_the_data_leaves_the_page_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(page_cache, "DROP_CACHES", tmp_path / "proc/drop_caches")
    if not shutil.which("fincore") or "tmpfs" in subprocess.getoutput(f"stat -fc %T '{tmp_path}'"):
        pytest.skip("needs util-linux's fincore, and a temporary folder on a disk")
    files = [tmp_path / f"part{index}" for index in range(21)]
    for file in files:
        file.write_bytes(os.urandom(20_000))

    def cached():
        return [int(pages) > 0 for pages in subprocess.check_output(["fincore", "-no", "PAGES", *files]).split()]

    assert all(cached())
    assert page_cache.clear_page_cache(iter(files[1:])) == "posix_fadvise"
    assert cached() == [True] + [False] * 20
