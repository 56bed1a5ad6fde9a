"""Run MLCommons' summarizer and convergence checker on each set of an `mlperf-score --json` result.

Everything runs in one process, so that the tools' import time counts only once.
"""

import json
import logging
import sys
from contextlib import suppress
from pathlib import Path

from mlperf_logging.rcp_checker.rcp_checker import RCP_Checker, check_directory
from mlperf_logging.result_summarizer import result_summarizer as summarizer


def main() -> None:
    logging.disable()
    RCP_Checker._reset_results_scaling = lambda *_: None  # It would delete scaling.json.
    for result in json.loads(Path(sys.argv[1]).read_bytes())["sets"]:
        folder, usage, ruleset = result["path"], result["usage"], result["ruleset"]
        weak = result["weak_scaling"]
        compute = summarizer._compute_weak_score_standalone if weak else summarizer._compute_strong_score_standalone
        with suppress(Exception):  # Both raise on some published sets.
            compute(result["benchmark"], "system", summarizer._has_power(folder), folder, usage, ruleset)
        with suppress(Exception):
            check_directory(folder, usage, ruleset, False, False, rcp_pass="pruned_rcps")


if __name__ == "__main__":
    main()
