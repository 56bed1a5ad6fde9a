import pytest

from mlperf_train.download.client import RETRY
from tests.support.mirror import serving


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """Every test here downloads from this server alone. Pieces are small, so that a small file takes many requests."""
    with serving(tmp_path / "server") as server:
        monkeypatch.setenv("MLPERF_TRAIN_MIRROR", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("mlperf_train.download.ranges._PIECE_BYTES", 10_000)
        monkeypatch.setattr(RETRY, "backoff_factor", 0)
        for name in ("CF_ACCESS_CLIENT_ID", "CF_ACCESS_CLIENT_SECRET"):
            monkeypatch.delenv(name, raising=False)
        yield server
