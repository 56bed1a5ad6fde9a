"""The header of the resolved config that a run stores beside its log."""

import re

# The group captures the version that wrote the file.
HEADER_PATTERN = re.compile(r"# Resolved by mlperf-train (\d[\w.+]{0,20})\. ", re.ASCII)


def config_header(version: str, family: str, log_name: str, config_name: str) -> str:
    command = f"mlperf-train run {family} --config {config_name}"
    return f"# Resolved by mlperf-train {version}. To repeat {log_name}:\n#   {command}\n"
