"""Network setup for multi-node runs: gloo's interface, and the limit on open sockets."""

import os
import resource
import socket
from ipaddress import ip_address

import psutil
from torch.distributed import Store

from mlperf_train.errors import InputError
from mlperf_train.parallel.placement import Placement

_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_AMPLE_FILES = 65536
_FILES_BESIDE_SOCKETS = 64


def allow_open_files(ranks: int) -> None:
    """Raise the open-file limit. gloo keeps a socket to every rank, and rank 0's store keeps a second one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * ranks + _FILES_BESIDE_SOCKETS
    most = needed + _AMPLE_FILES if hard == resource.RLIM_INFINITY else min(needed + _AMPLE_FILES, hard)
    if most < needed:
        raise InputError(f"{ranks} ranks need {needed} open files each, and `ulimit -Hn` is {hard}: raise that limit")
    if 0 <= soft < most:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def choose_gloo_interface(first_host: str, store: Store, placement: Placement) -> None:
    """Give gloo the interface that routes to rank 0's host. Its default is the host name's address, often 127.0.1.1.

    For the same reason, rank 0's host may reach itself over loopback, so it uses the route to the last rank.
    """
    own = _address_towards(first_host)
    if placement.rank == placement.size - 1:
        store.set("last", own)
    if os.environ.get(_GLOO_INTERFACE):
        return
    if ip_address(own).is_loopback:
        own = _address_towards(store.get("last").decode())
    family = socket.AF_INET if ip_address(own).version == 4 else socket.AF_INET6
    for name, addresses in psutil.net_if_addrs().items():
        # gloo uses an interface's first address, so it cannot use a later one, such as one on `lo` of a routed host.
        if [each.address for each in addresses if each.family == family][:1] == [own]:
            os.environ[_GLOO_INTERFACE] = name


def advice(error: Exception) -> str:
    """Return the remedy for a failure to join the process group, with a leading space, or an empty string."""
    text = str(error).lower()
    if "too many open files" in text:
        return " Raise `ulimit -n`."
    if "address already in use" in text:
        return " Export another MASTER_PORT."
    if "gloo" in text:
        used = os.environ.get(_GLOO_INTERFACE) or "the address of this host's name"
        return f" gloo used {used}: export {_GLOO_INTERFACE} as an interface on which the nodes reach each other."
    return ""


def _address_towards(host: str) -> str:
    """Return the local address that routes to `host`. Connecting a datagram socket sends nothing."""
    failure = OSError(f"{host} has no address")
    for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)):  # IPv4 first.
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
        except OSError as error:
            failure = error
    raise failure
