"""Where the data of the published comparison is. No checksums are published for it."""

from mlperf_train.benchmarks.bridgetower.settings import BridgeTowerSettings
from mlperf_train.interface.sources import Source

_ADVICE = (
    "Run `hf download jmhessel/newyorker_caption_contest --repo-type dataset --include 'matching/*' "
    '--local-dir "$DATADIR"`.'
)


def sources(settings: BridgeTowerSettings) -> list[Source]:
    return [Source("DATADIR", {}, advice=_ADVICE)]


SOURCES = sources
