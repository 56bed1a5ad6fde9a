#!/usr/bin/env bash
# Usage: install.sh PIP_ARGUMENT...
# Run `pip install` in a vendor's image, and fail rather than replace its torch or the libraries that are built with it.
set -euo pipefail

# Versions come from pip's metadata, since NVIDIA's torch.__version__ is spelled differently.
list_versions() {
    python3 - <<'PYTHON'
import re
from importlib.metadata import distributions, version

KEPT = r"numpy|torch(vision|audio)?|(pytorch-)?triton|(intel-)?transformer-engine.*|habana-.*|nvidia-.*"
for name in sorted({re.sub(r"[-_.]+", "-", each.metadata["Name"] or "").lower() for each in distributions()}):
    if re.fullmatch(KEPT, name):
        print(f"{name}=={version(name)}")
PYTHON
}

pins=$(mktemp)
trap 'rm -f "$pins"' EXIT
list_versions >"$pins"
if ! grep -q '^torch==' "$pins"; then
    echo "install.sh: $(command -v python3) has no torch, so this is not a vendor's PyTorch image" >&2
    exit 1
fi

# pip adds these to the image's own constraints, such as NVIDIA's /etc/pip/constraint.txt.
python3 -m pip install --no-cache-dir --constraint "$pins" "$@"

if replaced=$(grep -vxF -f <(list_versions) "$pins"); then
    echo "install.sh: pip has replaced the image's ${replaced//$'\n'/, }" >&2
    exit 1
fi
