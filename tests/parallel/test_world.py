import gc
import os
import resource
import socket
import sys
import weakref
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from mlperf_train.errors import InputError
from mlperf_train.parallel import network, world
from mlperf_train.parallel.placement import Placement


@pytest.fixture
def connected(monkeypatch):
    monkeypatch.setattr(world, "_join", lambda *_: None)
    monkeypatch.setattr(world.dist, "destroy_process_group", lambda: None)
    return world.connected(Placement(size=2), "gloo", torch.device("cpu"))


def test_a_stepper_is_freed_before_the_collectives_close(connected, monkeypatch):
    """A stepper is in a reference cycle with its CUDA graphs, and NCCL waits for those."""

    class Stepper:
        def __init__(self):
            self.replayer = self

    alive_at_the_end = []
    monkeypatch.setattr(world.dist, "destroy_process_group", lambda: alive_at_the_end.append(bool(stepper())))
    gc.disable()
    try:
        with connected:
            stepper = weakref.ref(Stepper())
    finally:
        gc.enable()
    assert alive_at_the_end == [False]


def test_a_librarys_output_stays_out_of_the_results(connected, capfd):
    with connected:
        os.write(1, b"connected to 1 peer\n")
        print("a row")
    os.write(1, b"the score\n")
    assert capfd.readouterr() == ("a row\nthe score\n", "connected to 1 peer\n")


def interfaces(**addresses):
    return {
        name: [SimpleNamespace(family=socket.AF_INET, address=address) for address in listed.split()]
        for name, listed in addresses.items()
    }


@pytest.mark.parametrize(
    ("first_node", "last_node", "expected"),
    [
        ({"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth1": "10.0.0.1"}, {"ib0": "10.0.0.2"}, ["eth1", "ib0"]),
        ({"lo": "127.0.0.1 10.0.0.1"}, {"lo": "127.0.0.1 10.0.0.2"}, [None, None]),
    ],
    ids=["stock Debian", "addresses on lo"],
)
def test_gloo_gets_the_interface_that_leads_to_the_other_node(monkeypatch, first_node, last_node, expected):
    """The first node's own name resolves to 127.0.1.1. `routes` holds the source address for each target."""
    store, chosen = torch.distributed.HashStore(), {}
    routes = [{"first": "127.0.0.1", "10.0.0.2": "10.0.0.1"}, {"first": "10.0.0.2"}]
    for rank, node in ((1, last_node), (0, first_node)):
        monkeypatch.setattr(os, "environ", {})
        monkeypatch.setattr(network, "_address_towards", routes[rank].get)
        monkeypatch.setattr(network.psutil, "net_if_addrs", lambda node=node: interfaces(**node))
        network.choose_gloo_interface("first", store, Placement(rank, 2))
        chosen[rank] = os.environ.get("GLOO_SOCKET_IFNAME")
    assert [chosen[0], chosen[1]] == expected


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize(("exported", "used"), [({}, "lo"), ({"GLOO_SOCKET_IFNAME": "mine"}, "mine")])
def test_a_name_that_resolves_to_loopback_on_one_machine(monkeypatch, exported, used):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **options: resolve("127.0.1.1", *rest, **options))
    monkeypatch.setattr(os, "environ", dict(exported))
    network.choose_gloo_interface("first", torch.distributed.HashStore(), Placement())
    assert os.environ["GLOO_SOCKET_IFNAME"] == used


def test_a_host_group_that_cannot_connect_is_explained(monkeypatch, tmp_path):
    def refuse(**_):
        raise RuntimeError("Gloo connectFullMesh failed with Connection refused, remote=[127.0.1.1]:4000")

    monkeypatch.setattr(os, "environ", {world.RENDEZVOUS_VARIABLE: f"file://{tmp_path}/store"})
    monkeypatch.setattr(world.dist, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(world.dist, "new_group", refuse)
    with pytest.raises(InputError, match=r"rank 1 cannot join.*127\.0\.1\.1.*export GLOO_SOCKET_IFNAME"):
        world._join(Placement(1, 2), "nccl", torch.device("cpu"))


def test_a_low_soft_limit_of_open_files_is_raised():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        network.allow_open_files(200)
        with ExitStack() as held:
            for _ in range(400):
                held.enter_context(socket.socket())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_hard_limit_that_is_too_low_is_refused(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    with pytest.raises(InputError, match="ulimit -Hn"):
        world._join(Placement(0, 512), "nccl", torch.device("cpu"))
