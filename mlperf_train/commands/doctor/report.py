"""Format the result of `doctor`. The fields of `Row` are those of a check in `--json`."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal

Result = Literal["pass", "FAIL", "not offered"]


@dataclass(frozen=True)
class Row:
    group: str
    name: str
    result: Result
    error: float | None = None
    tolerance: float | None = None
    remark: str = ""


def as_json(versions: dict[str, str], devices: dict[str, int], rows: list[Row]) -> str:
    fields = {"passed": passed(rows), "versions": versions, "devices": devices, "checks": list(map(asdict, rows))}
    return json.dumps(fields, indent=2)


def passed(rows: list[Row]) -> bool:
    return all(row.result != "FAIL" for row in rows)


def heading(versions: dict[str, str], devices: dict[str, int]) -> Iterator[str]:
    facts = versions | {"devices": "; ".join(f"{count} x {name}" for name, count in devices.items())}
    yield from (f"{name:<20}{text}" for name, text in facts.items())
    yield ""
    yield _columns("", "check", "result", "error", "tolerance", "")


def line(row: Row, earlier: list[Row]) -> str:
    """Format a row. If an earlier row was not offered for the same reason, refer to it."""
    remark = row.remark
    first = next((other for other in earlier if (other.result, other.remark) == ("not offered", remark)), None)
    if first and row.result == "not offered":
        remark = f'as for "{first.name}"'
    error, tolerance = ("" if number is None else f"{number:.2g}" for number in (row.error, row.tolerance))
    return _columns(row.group, row.name, row.result, error, tolerance, remark)


def verdict(rows: list[Row]) -> str:
    counts = Counter(row.result for row in rows)
    numbers = f"{counts['pass']} pass, {counts['FAIL']} fail, {counts['not offered']} not offered"
    return f"doctor: {'passed' if passed(rows) else 'FAILED'} ({numbers})"


def _columns(group: str, name: str, result: str, error: str, tolerance: str, remark: str) -> str:
    return f"{group:<12}{name:<31}{result:<12}{error:>8}{tolerance:>10}  {remark}".rstrip()
