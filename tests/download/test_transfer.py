"""Downloads from a local server that misbehaves."""

import hashlib
import os
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from threading import Barrier, Event

import pytest

from mlperf_train.download.order import carry_out, make_order, require_space
from mlperf_train.errors import InputError
from mlperf_train.host.checksums import stored_md5
from mlperf_train.interface.sources import Hosted, Source
from tests.support.full_disk import file_size_limit
from tests.support.mirror import serving

FILES = {"large.bin": random.Random(0).randbytes(205_000), "a folder/.small #1": b"text\n"}
MD5S = {name: hashlib.md5(content).hexdigest() for name, content in FILES.items()}
SOURCE = Source("DATADIR", MD5S, Hosted("things", "a licence", host="http://127.0.0.1:1"))
TOKEN = "header.secret-payload.signature"
LOGIN = {"Location": "/cdn-cgi/access/login/x?meta=secret"}


@pytest.fixture
def folder(tmp_path, mirror):
    mirror.publish("things", FILES | {"unneeded.bin": b"x" * 100})
    return tmp_path / "new/data"


def fetch(folder, source=SOURCE):
    with ExitStack() as connections:
        orders = [make_order(source, folder, connections)]
        require_space(orders)
        carry_out(orders)


def content_of(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".mlperf-train" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def partial(folder):
    return folder / ".mlperf-train/partial" / MD5S["large.bin"]


def leave_partial(folder, content):
    partial(folder).parent.mkdir(parents=True)
    partial(folder).write_bytes(content)


def test_only_the_needed_files_arrive_and_a_second_call_asks_for_nothing(mirror, folder):
    fetch(folder)
    assert content_of(folder) == FILES and mirror.sent["large.bin"] == 205_000 + 1  # One byte is for the size.
    assert {name: stored_md5(folder / name) for name in FILES} == MD5S
    mirror.requests.clear()
    fetch(folder)
    assert mirror.requests == []


def test_one_file_takes_several_connections_at_once(mirror, folder):
    together, numbers = Barrier(8, timeout=20), count()
    mirror.intercept = lambda request: request.wants_content and next(numbers) < 8 and together.wait() is None
    fetch(folder)
    assert content_of(folder) == FILES and not together.broken


def test_a_dropped_connection_goes_on_where_it_stopped(mirror, folder):
    mirror.intercept = lambda request: request.wants_content and request.send_file(drop_after=1300)
    fetch(folder)
    assert content_of(folder) == FILES and mirror.sent["large.bin"] == 205_000 + 1


def test_a_server_that_never_sends_a_byte_is_given_up(mirror, folder):
    mirror.intercept = lambda request: request.wants_content and request.send_file(drop_after=0)
    with pytest.raises(InputError, match=r"large\.bin keeps breaking off"):
        fetch(folder)
    assert content_of(folder) == {}


def test_status_503_is_retried(mirror, folder):
    def fail_twice(request):
        same = [path for path, headers in mirror.requests if headers.get("Range") == request.headers["Range"]]
        return same.count(request.path) <= 2 and request.reply(503)

    mirror.intercept = fail_twice
    fetch(folder)
    assert content_of(folder) == FILES


@pytest.mark.parametrize(
    ("status", "headers", "words"),
    [
        (503, {}, "HTTP status 503"),
        (404, {}, "HTTP status 404"),
        (302, LOGIN, "asks for a login"),
        (301, {"Location": "/elsewhere?key=secret"}, "a redirect to /elsewhere, which is not followed"),
    ],
)
def test_a_lasting_refusal_is_named(mirror, folder, status, headers, words):
    mirror.intercept = lambda request: request.wants_content and request.reply(status, headers)
    with pytest.raises(InputError, match=words):
        fetch(folder)
    assert content_of(folder) == {} and all(path.startswith(("/files", "/metadata")) for path, _ in mirror.requests)


def test_an_unreachable_mirror_is_named_without_its_password(folder, tmp_path, monkeypatch):
    with serving(tmp_path) as stopped:
        monkeypatch.setenv("MLPERF_TRAIN_MIRROR", stopped.url.replace("//", "//user:secret@"))
    with pytest.raises(InputError, match=f"cannot reach {stopped.url}/metadata/things.uri: .*refused"):
        fetch(folder)


def test_a_file_with_a_wrong_checksum_is_discarded(mirror, folder):
    (mirror.root / "files/things/large.bin").write_bytes(FILES["large.bin"][::-1])
    with pytest.raises(InputError, match=f"its list gives {MD5S['large.bin']}"):
        fetch(folder)
    assert content_of(folder) == {} and not partial(folder).exists()


@pytest.mark.parametrize("kept", [0, 123_456, 205_000])
def test_a_server_that_ignores_ranges_still_gives_the_file(mirror, folder, kept):
    mirror.takes_ranges = False
    leave_partial(folder, FILES["large.bin"][:kept])
    fetch(folder)
    assert content_of(folder) == FILES


def test_one_ignored_range_does_not_end_the_parallel_download(mirror, folder):
    numbers = count()
    mirror.intercept = lambda request: request.wants_content and next(numbers) == 3 and request.send_file(ranges=False)
    fetch(folder)
    assert content_of(folder) == FILES and "bytes=200000-204999" in [each.get("Range") for _, each in mirror.requests]


@pytest.mark.parametrize("damaged", [bytes(50_000), bytes(300_000)])
def test_a_damaged_partial_file_is_fetched_again(folder, damaged):
    leave_partial(folder, damaged)
    fetch(folder)
    assert content_of(folder) == FILES


def test_a_full_disk_is_named_and_the_download_resumes(mirror, folder):
    with file_size_limit(150_000), pytest.raises(InputError, match=r"cannot write .*large\.bin.*resume"):
        fetch(folder)
    assert content_of(folder) == {} and partial(folder).read_bytes() == FILES["large.bin"][:150_000]
    fetch(folder)
    assert content_of(folder) == FILES


def test_files_that_cannot_fit_with_what_is_built_from_them_are_refused(folder, monkeypatch):
    usage = shutil.disk_usage(folder.parents[1])._replace(free=300_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match=r"need 410\.0 kB, and only 300\.0 kB are free"):
        fetch(folder, replace(SOURCE, derived_ratio=1))
    assert not folder.parent.exists()
    leave_partial(folder, FILES["large.bin"][:150_000])
    fetch(folder, replace(SOURCE, derived_ratio=1))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{'0' * 32}  ../outside", "line 4 .* outside its folder"),
        (f"{'0' * 32}  a/../../outside", "outside its folder"),
        (f"{'0' * 32}  /outside", "outside its folder"),
        ("<html>", "line 4 .* is not an MD5"),
    ],
)
def test_a_bad_list_is_refused(mirror, folder, line, words):
    with (mirror.root / "metadata/things.md5").open("a") as listing:
        listing.write(line)
    with pytest.raises(InputError, match=words):
        fetch(folder)
    assert not folder.parent.exists()


def test_a_list_that_lacks_a_file_is_refused(mirror, folder):
    mirror.publish("things", {"large.bin": b"x"})
    with pytest.raises(InputError, match=r"lacks a folder/\.small"):
        fetch(folder)


def test_metadata_as_other_tools_write_it_is_read(mirror, folder):
    lines = "".join(f"{md5.upper()} *./{name}\r\n\r\n" for name, md5 in MD5S.items())
    (mirror.root / "metadata/things.md5").write_text(lines, "utf-8-sig")
    (mirror.root / "metadata/things.uri").write_text(f"{mirror.url}/files/things/\r\n", "utf-8-sig")
    fetch(folder)
    assert content_of(folder) == FILES


def test_a_copied_list_that_names_the_original_host_is_served_by_the_mirror(mirror, folder, tmp_path):
    with serving(tmp_path / "original") as original:
        mirror.publish("things", FILES, base=original.url)
        fetch(folder, replace(SOURCE, hosted=replace(SOURCE.hosted, host=original.url)))
    assert content_of(folder) == FILES and original.requests == []


def test_a_users_file_is_used_if_it_is_right_and_never_overwritten(mirror, folder):
    folder.mkdir(parents=True)
    (folder / "large.bin").write_bytes(b"mine")
    with pytest.raises(InputError, match="never overwritten"):
        fetch(folder)
    assert content_of(folder) == {"large.bin": b"mine"}
    (folder / "large.bin").write_bytes(FILES["large.bin"])
    fetch(folder)
    assert content_of(folder) == FILES and not mirror.sent["large.bin"]


def test_two_jobs_fetch_each_file_once(mirror, folder):
    both_asked = Barrier(2, timeout=20)

    def hold(request):
        if not request.wants_content and "small" in request.path:
            both_asked.wait()

    mirror.intercept = hold
    with ThreadPoolExecutor(2) as jobs:
        list(jobs.map(fetch, [folder] * 2))
    assert content_of(folder) == FILES and mirror.sent["large.bin"] == 205_000 + 2


@pytest.mark.slow
def test_a_killed_download_resumes(mirror, folder):
    script = f"""
from contextlib import ExitStack
from pathlib import Path
from mlperf_train.download import order, ranges
from mlperf_train.interface.sources import Hosted, Source
ranges._PIECE_BYTES = 10_000
order.carry_out([order.make_order({SOURCE!r}, Path({str(folder)!r}), connections := ExitStack())])
"""
    released = Event()
    mirror.intercept = lambda request: (request.headers["Range"] or "").startswith("bytes=150000") and released.wait()
    with subprocess.Popen([sys.executable, "-c", script]) as job:
        while job.poll() is None and not (partial(folder).exists() and partial(folder).stat().st_size > 100_000):
            time.sleep(0.02)
        job.kill()
    kept = partial(folder).stat().st_size
    assert content_of(folder) == {} and 100_000 < kept <= 150_000
    with serving(mirror.root) as later:
        later.publish("things", FILES)
        os.environ["MLPERF_TRAIN_MIRROR"] = later.url
        fetch(folder)
    released.set()
    assert content_of(folder) == FILES and later.sent["large.bin"] == 205_000 - kept + 1


@pytest.fixture
def gated(mirror, folder, tmp_path, monkeypatch):
    """Make the server a members' host, and put a stand-in for cloudflared on the PATH that has no login."""

    def guard(request):
        headers = request.headers
        if (headers["CF-Access-Client-Id"], headers["CF-Access-Client-Secret"]) == ("id", "secret-key"):
            return request.send_file({"Set-Cookie": f"CF_Authorization={TOKEN}; Path=/; HttpOnly"})
        return headers["cf-access-token"] != TOKEN and request.reply(302, LOGIN)

    mirror.intercept = guard
    monkeypatch.delenv("MLPERF_TRAIN_MIRROR")
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "cloudflared").write_text("#!/bin/sh\necho Unable to find token for provided application.\n")
    (tmp_path / "cloudflared").chmod(0o755)
    return replace(SOURCE, hosted=Hosted("things", "", host=mirror.url, agreement=f"{mirror.url}/terms"))


def use_service(secret="secret-key"):
    os.environ.update(CF_ACCESS_CLIENT_ID="id", CF_ACCESS_CLIENT_SECRET=secret)


def test_a_service_gets_a_token_that_is_shown_and_stored_nowhere(gated, folder, capfd):
    use_service()
    fetch(folder, gated)
    assert content_of(folder) == FILES and "secret" not in "".join(capfd.readouterr())
    assert not any(b"secret" in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_the_token_of_a_browser_login_comes_from_cloudflared(mirror, gated, folder, tmp_path):
    expected = f"access token --app={mirror.url}/metadata/things.uri"
    (tmp_path / "cloudflared").write_text(f'#!/bin/sh\n[ "$*" = "{expected}" ] && echo {TOKEN}\n')
    fetch(folder, gated)
    assert content_of(folder) == FILES


@pytest.mark.parametrize("state", ["no login", "no cloudflared", "expired", "wrong secret"])
def test_without_a_token_two_lines_say_how_to_get_one(mirror, gated, folder, tmp_path, state):
    if state == "no cloudflared":
        (tmp_path / "cloudflared").unlink()
    elif state == "expired":
        (tmp_path / "cloudflared").write_text("#!/bin/sh\necho old.secret.token\n")
    elif state == "wrong secret":
        use_service("secret-typo")
    with pytest.raises(InputError) as refusal:
        fetch(folder, gated)
    terms, login = str(refusal.value).splitlines()
    assert f"{mirror.url}/terms" in terms and f"cloudflared access login {mirror.url}/metadata/things.uri" in login
    assert "secret" not in terms + login


def test_a_secret_that_cannot_be_sent_is_not_quoted(gated, folder):
    use_service("secret\nkey")
    with pytest.raises(InputError, match=r"^CF_ACCESS_CLIENT_SECRET holds a line break"):
        fetch(folder, gated)


@pytest.mark.parametrize("role", ["named by the list", "mirror"])
def test_no_other_host_gets_the_token(mirror, gated, folder, role):
    use_service()
    with serving(mirror.root) as other:
        other.publish("things", FILES)
        if role == "mirror":
            os.environ["MLPERF_TRAIN_MIRROR"] = other.url
        fetch(folder, gated)
    assert content_of(folder) == FILES and other.requests and "secret" not in str(other.requests)
