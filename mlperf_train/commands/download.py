"""Carry out `prepare --download`: choose the folders, show what will be fetched, and fetch it."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from mlperf_train.config.registry import sources_of
from mlperf_train.download.order import Order, carry_out, make_order, require_space
from mlperf_train.download.public import PublicOrder
from mlperf_train.download.remote import mirror
from mlperf_train.errors import InputError, note, printable
from mlperf_train.host.cache import STORE
from mlperf_train.interface.sources import Source
from mlperf_train.settings import CheckpointSettings, Settings
from mlperf_train.weights.folder import in_folder


def download(settings: Settings, dry_run: bool, wants_json: bool) -> Settings:
    """Return the settings with MODEL as an absolute path, if it was a folder to fill."""
    places = [(source, folder) for source in _hosted(settings) if (folder := _folder_for(source, settings))]
    with ExitStack() as connections:
        orders = [make_order(source, folder, connections) for source, folder in places if source.hosted]
        others = [PublicOrder(source.public, source.place, folder) for source, folder in places if source.public]
        listing = [*map(_describe, orders), *map(_describe_public, others)]
        text = "\n".join(line for each in listing for line in _lines(each)) or "there is nothing to download"
        if dry_run:
            print(json.dumps({"downloads": listing}, indent=2) if wants_json else printable(text), flush=True)
        else:
            note(text)
        require_space(orders)
        for other in others:
            other.require_space()
        if not dry_run:
            carry_out(orders)
            for other in others:
                other.carry_out()
    models = [folder for source, folder in places if source.place == "MODEL"]
    return replace(settings, model=str(models[0])) if models and isinstance(settings, CheckpointSettings) else settings


def _hosted(settings: Settings) -> Iterator[Source]:
    if settings.mini and not (mirror() and settings.datadir):
        return  # A mini builds its own data, and the official files do not suit it. A mirror's small files may.
    for source in sources_of(settings):
        if source.hosted or source.public:
            yield source
        elif settings.datadir and settings.datadir.is_dir():
            note(f"MLCommons does not host the files for {source.place}. {source.advice}")
        else:
            raise InputError(f"MLCommons does not host the files for {source.place}. {source.advice}")


def _folder_for(source: Source, settings: Settings) -> Path | None:
    given = str(settings.datadir or "") if source.place == "DATADIR" else settings.model_name
    if not given:
        raise InputError(f"{source.place} is not set. Set it to the folder that --download is to fill.")
    folder = Path(os.path.expanduser(given)).absolute()  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if source.place == "MODEL" and (reason := _reason_to_keep(given, folder, source)):
        note(f"MODEL={given} is {reason}, so MLCommons' weights are not downloaded. For those, set it to a new folder.")
        return None
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{source.place}={given} must be a folder")
    return folder


def _reason_to_keep(model: str, path: Path, source: Source) -> str | None:
    """Return what MODEL is, if it already names other weights."""
    if path.is_file() or Path(f"{path}.index").is_file():
        return "a checkpoint's file"
    if path.is_dir():
        with suppress(InputError):
            own = {path / name for name in source.checksums}
            if not (path / STORE).is_dir() and own.isdisjoint(file.path for file in in_folder(path, "").files):
                return "a folder with a checkpoint"
        return None
    owner, *rest = model.split("/")
    if not rest:
        raise InputError(f"MODEL={model} could be a name on the Hugging Face Hub. For a new folder, write ./{model}")
    is_path = model.startswith(("/", ".", "~")) or len(rest) > 1 or not rest[0] or Path(owner).is_dir()
    return None if is_path else "read as a name on the Hugging Face Hub"


def _describe(order: Order) -> dict[str, Any]:
    """Return the fields of `--dry-run --json`."""
    source = order.source
    assert source.hosted
    return {
        "list": source.hosted.name,
        "setting": source.place,
        "folder": str(order.folder),
        "licence": order.licence,
        "present": order.present,
        "files": {each.name: each.size for each in order.transfers},
        "unofficial": [each.name for each in order.transfers if each.md5 != source.checksums[each.name]],
        "derived_bytes": order.derived_bytes(),
        "needed_bytes": order.needed_bytes(),
        "free_bytes": order.free_bytes(),
    }


def _describe_public(order: PublicOrder) -> dict[str, Any]:
    """The files are not known before their index is read, so one entry stands for all."""
    needed = order.needed_bytes()
    return {
        "list": order.public.name,
        "setting": order.place,
        "folder": str(order.folder),
        "licence": order.public.licence,
        "present": order.present(),
        "files": {} if order.is_complete() else {order.public.name: needed},
        "unofficial": [],
        "derived_bytes": 0,
        "needed_bytes": needed,
        "free_bytes": order.free_bytes(),
    }


def _lines(fields: dict[str, Any]) -> Iterator[str]:
    yield f"{fields['list']}, into {fields['setting']}={fields['folder']}"
    yield f"  licence: {fields['licence']}"
    yield from (f"  {'present':>9}  {name}" for name in fields["present"])
    for name, size in fields["files"].items():
        yield f"  {decimal(size):>9}  {name}" + " (not the published file)" * (name in fields["unofficial"])
    if fields["derived_bytes"]:
        yield f"  {decimal(fields['derived_bytes']):>9}  what `prepare` builds from them, roughly"
    if fields["files"]:
        yield f"  {decimal(fields['needed_bytes']):>9}  needed, of {decimal(fields['free_bytes'])} free"
