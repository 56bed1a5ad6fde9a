"""A quick parser for records in the form that MLCommons' logger writes, as nearly all are."""

from typing import Annotated, Literal

import msgspec

_Scalar = str | int | float | bool | None
_Flat = dict[str, _Scalar | list[_Scalar]]
_TIME_RANGE = msgspec.Meta(ge=0, le=2**62)


class UsualRecord(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, gc=False):
    """These types admit only what the full reader accepts without remark. They also limit the nesting."""

    namespace: str | int = ""
    time_ms: Annotated[int, _TIME_RANGE] | Annotated[float, _TIME_RANGE]
    event_type: Literal["POINT_IN_TIME", "INTERVAL_START", "INTERVAL_END"] = "POINT_IN_TIME"
    key: str
    value: _Scalar | list[_Scalar] | _Flat = None
    metadata: _Flat | Literal[""]  # Power logs have the second.


decode_usual = msgspec.json.Decoder(UsualRecord).decode
NOT_USUAL = (msgspec.DecodeError, ValueError)  # It raises these for any other record, which need not be damaged.
