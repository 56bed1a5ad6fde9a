"""Get the Cloudflare Access token that opens the lists of MLCommons' members."""

import os
import re
import subprocess
from contextlib import suppress

from mlperf_train.download.client import Client
from mlperf_train.errors import InputError
from mlperf_train.interface.sources import Hosted

_SERVICE_HEADERS = {"CF-Access-Client-Id": "CF_ACCESS_CLIENT_ID", "CF-Access-Client-Secret": "CF_ACCESS_CLIENT_SECRET"}
_TOKEN = re.compile(r"[\w-]+\.[\w-]+\.[\w-]+", re.ASCII)  # A JSON Web Token.
_CLOUDFLARED_SECONDS = 60


def login_advice(hosted: Hosted, url: str) -> str:
    return (
        f"{hosted.name} is for MLCommons' members, who first accept its terms at {hosted.agreement}.\n"
        f"Then run `cloudflared access login {url}`, or export {' and '.join(_SERVICE_HEADERS.values())}."
    )


def log_in(client: Client, hosted: Hosted, url: str) -> None:
    """Give the client a token for `url`, from a service's credentials or else from cloudflared's last login."""
    service = {header: os.environ.get(name, "").strip() for header, name in _SERVICE_HEADERS.items()}
    token = _service_token(client, service, url) if all(service.values()) else _browser_token(url)
    if not _TOKEN.fullmatch(token):
        raise InputError(login_advice(hosted, url))
    client.credentials = {"cf-access-token": token}


def _service_token(client: Client, headers: dict[str, str], url: str) -> str:
    for header, value in headers.items():
        if not (value.isascii() and value.isprintable()):  # The HTTP library would quote the value in its error.
            raise InputError(f"{_SERVICE_HEADERS[header]} holds a line break or another character that cannot be sent")
    client.credentials = headers
    with client.get(url) as response:
        return next((cookie.value or "" for cookie in response.cookies if cookie.name == "CF_Authorization"), "")


def _browser_token(url: str) -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        command = ["cloudflared", "access", "token", f"--app={url}"]
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_CLOUDFLARED_SECONDS)
        return done.stdout.decode(errors="replace").strip()
    return ""
