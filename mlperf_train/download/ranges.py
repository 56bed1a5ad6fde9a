"""Read a remote file in order, over several connections, and go on where one of them drops."""

import re
import time
from collections import deque
from collections.abc import Generator, Iterator
from http import HTTPStatus
from itertools import islice
from multiprocessing.pool import ThreadPool
from threading import Event

from requests import Response
from urllib3.exceptions import HTTPError

from mlperf_train.download.client import CONNECTIONS, RETRY, Client, root_cause, shown
from mlperf_train.errors import InputError

_PIECE_BYTES = 8 << 20  # One request's share. Memory holds one piece for each connection, and a few more.
_SPARE_PIECES = 2
_BLOCK_BYTES = 1 << 20
_ATTEMPTS = 5  # This many requests in a row may bring no new byte.


class _RangeIgnored(Exception):
    """The server answered with the whole file."""


def blocks_of(client: Client, url: str, start: int, size: int) -> Generator[bytes, None, None]:
    """Yield the file's bytes from `start` on. The caller must close the generator."""
    try:
        for block in _in_parallel(client, url, start, size):
            start += len(block)
            yield block
    except _RangeIgnored:
        yield from _blocks(client, url, start, size, takes_whole=True)


def _in_parallel(client: Client, url: str, start: int, size: int) -> Iterator[bytes]:
    abandoned = Event()

    def piece(first: int) -> list[bytes]:
        blocks = []
        for block in _blocks(client, url, first, min(first + _PIECE_BYTES, size), takes_whole=False):
            if abandoned.is_set():
                break
            blocks.append(block)
        return blocks

    with ThreadPool(CONNECTIONS) as pool:  # Unlike an executor, it does not delay Ctrl-C for a stalled connection.
        started = (pool.apply_async(piece, (first,)) for first in range(start, size, _PIECE_BYTES))
        pending = deque(islice(started, CONNECTIONS + _SPARE_PIECES))
        try:
            while pending:
                yield from pending.popleft().get()
                pending.extend(islice(started, 1))
        finally:
            abandoned.set()


def _blocks(client: Client, url: str, start: int, stop: int, takes_whole: bool) -> Iterator[bytes]:
    failures = 0
    while start < stop:
        before, cause = start, "the answer ends early"
        with client.get(url, f"{start}-{stop - 1}") as response:
            ignored = response.status_code == HTTPStatus.OK
            try:
                # A cache may send the whole of a file that it has not seen before, so a piece is asked for twice.
                if ignored and not takes_whole and failures:
                    raise _RangeIgnored
                for block in _body(response, start, stop) if takes_whole or not ignored else ():
                    start += len(block)
                    yield block
            except HTTPError as error:
                cause = root_cause(error)
        failures = 0 if start > before else failures + 1
        if failures >= _ATTEMPTS:
            raise InputError(f"the download of {shown(url)} keeps breaking off ({cause}). Run the command again.")
        if failures > 1:
            time.sleep(RETRY.backoff_factor * 2 ** (failures - 1))


def _body(response: Response, start: int, stop: int) -> Iterator[bytes]:
    """Yield the bytes from `start` to `stop`, and skip any that the server sends before them."""
    stated = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
    position = int(stated[1]) if stated and response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
    if position > start:
        raise InputError(f"{shown(response.url)} answers with other bytes than were asked for")
    while position < stop and (block := response.raw.read(min(_BLOCK_BYTES, stop - position), decode_content=False)):
        if position + len(block) > start:
            yield block[max(0, start - position) :]
        position += len(block)
