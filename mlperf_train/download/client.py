"""HTTP requests with retries. Credentials go to one host only, and no redirect is followed."""

import re
from collections.abc import Mapping
from http import HTTPStatus
from http.cookiejar import DefaultCookiePolicy
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import HTTPError
from urllib3.util import Retry

from mlperf_train import __version__
from mlperf_train.errors import InputError, first_line

CONNECTIONS = 8
RETRY = Retry(total=5, backoff_factor=1, status_forcelist=(429, 500, 502, 503, 504), raise_on_status=False)
_TIMEOUT_SECONDS = 60
_MAX_TEXT_BYTES = 1 << 24


class Client:
    def __init__(self, host: str, login_advice: str, connections: int = CONNECTIONS) -> None:
        self.credentials: Mapping[str, str] = {}  # These headers are sent to `host` alone.
        self._host, self._login_advice = _origin(host), login_advice
        self._session = session = requests.Session()
        # Offsets and checksums are those of the stored bytes, so the server must not compress them.
        session.headers.update({"Accept-Encoding": "identity", "User-Agent": f"mlperf-train/{__version__}"})
        session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))  # A cookie may hold the token.
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(pool_maxsize=connections, max_retries=RETRY))

    def close(self) -> None:
        self._session.close()

    def get(self, url: str, byte_range: str = "") -> requests.Response:
        """Return a successful response, whose body is not read yet."""
        try:
            headers = dict(self.credentials) if _origin(url) == self._host else {}
            headers |= {"Range": f"bytes={byte_range}"} if byte_range else {}
            response = self._session.get(
                url, headers=headers, stream=True, allow_redirects=False, timeout=_TIMEOUT_SECONDS
            )
        except (requests.RequestException, HTTPError, ValueError) as error:
            raise InputError(f"cannot reach {shown(url)}: {root_cause(error)}") from None
        if response.status_code in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
            return response
        response.close()
        target = response.headers.get("Location", "")
        if response.status_code in (401, 403) or re.search(r"/cdn-cgi/access/login|\.cloudflareaccess\.com", target):
            raise InputError(f"{shown(url)} refuses the request or asks for a login. {self._login_advice}".strip())
        moved = f", a redirect to {shown(target)}, which is not followed" if target else ""
        raise InputError(f"{shown(url)} answers with HTTP status {response.status_code}{moved}")

    def size(self, url: str) -> int:
        with self.get(url, "0-0") as response:
            whole = response.status_code == HTTPStatus.OK
            stated = response.headers.get("Content-Length" if whole else "Content-Range", "").rpartition("/")[2]
        return int(stated) if stated.isdecimal() else len(self.content(url))

    def content(self, url: str) -> bytes:
        """Return a small file."""
        content = bytearray()
        with self.get(url) as response:
            try:
                for block in response.iter_content(1 << 16):
                    content += block
                    if len(content) > _MAX_TEXT_BYTES:
                        raise InputError(f"{shown(url)} is too large for a list, or does not state its size")
            except requests.RequestException as error:
                raise InputError(f"cannot read {shown(url)}: {root_cause(error)}") from None
        return bytes(content)


def shown(url: str) -> str:
    """Leave out a password and a query, which may hold secrets."""
    return re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)


def root_cause(error: BaseException) -> str:
    """requests and urllib3 wrap the socket's error in several layers."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return shown(first_line(error))


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower()
