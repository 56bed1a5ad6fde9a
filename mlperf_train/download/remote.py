"""Open one of MLCommons' download lists, on its own host or on a site's mirror."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from urllib.parse import quote

from mlperf_train.download.client import Client, shown
from mlperf_train.download.lists import parse_list
from mlperf_train.download.members import log_in, login_advice
from mlperf_train.errors import InputError
from mlperf_train.interface.sources import Hosted

_ADDRESS = re.compile(r"https?://[^\s/?#\[\]]+(/\S*)?|https?://\[[0-9a-f:]+\](:\d+)?(/\S*)?", re.IGNORECASE)


@dataclass(frozen=True)
class RemoteList:
    client: Client
    base: str
    checksums: dict[str, str]  # They show that a file arrived intact, and not that it is official.

    def url(self, path: str) -> str:
        return f"{self.base}/{quote(path)}"


def mirror() -> str:
    address = os.environ.get("MLPERF_TRAIN_MIRROR", "").strip().rstrip("/")
    if address and not _ADDRESS.fullmatch(address):
        raise InputError("MLPERF_TRAIN_MIRROR must be an address that starts with http:// or https://")
    return address


@contextmanager
def open_list(hosted: Hosted) -> Iterator[RemoteList]:
    """A mirror is another host, so it never gets a member's token."""
    host = mirror() or hosted.host
    uri, md5 = (f"{host}/metadata/{hosted.name}.{suffix}" for suffix in ("uri", "md5"))
    needs_token = hosted.agreement and not mirror()
    with closing(Client(host, login_advice(hosted, uri) if needs_token else "")) as client:
        if needs_token:
            log_in(client, hosted, uri)
        base, listing = (client.content(url).decode("utf-8-sig", "replace") for url in (uri, md5))
        if not _ADDRESS.fullmatch(base := base.strip()):
            raise InputError(f"{shown(uri)} must hold one line, the http:// or https:// address of the files")
        if base.startswith(f"{hosted.host}/"):  # A plain copy of the metadata still names MLCommons' host.
            base = host + base.removeprefix(hosted.host)
        yield RemoteList(client, base.rstrip("/"), parse_list(listing, shown(md5)))
