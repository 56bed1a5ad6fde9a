"""What a device's matrix units can do at most. Figures with sparsity, as in advertisements, are twice these."""

import re

# Dense TFLOP/s in 16, 8 and 4 bits, by a pattern for the name that the driver reports. The first match counts.
_PEAKS: dict[str, tuple[float, ...]] = {
    "GB300": (2500, 5000, 15000),
    "GB200": (2500, 5000, 10000),
    "B300": (2250, 4500, 13100),
    "B200": (2250, 4500, 9000),
    "H100 PCIe": (756, 1513),
    "H[12]00 NVL": (835, 1671),
    "G?H[12]00": (989, 1979),
    "A100": (312,),
    "Gaudi ?2": (432, 865),
}
_COLUMNS = {"bfloat16": 0, "fp8": 1, "mxfp8": 1, "nvfp4": 2, "fp4": 2}


def peak_tflops(device_name: str, precision: str) -> float | None:
    """`precision` is spelt as in the rules. None for a device or a precision that the table lacks."""
    matching = (peaks for name, peaks in _PEAKS.items() if re.search(rf"\b{name}\b", device_name, re.IGNORECASE))
    return dict(enumerate(next(matching, ()))).get(_COLUMNS.get(precision, -1))
