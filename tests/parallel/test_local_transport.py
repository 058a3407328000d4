"""The ranks of --devices average exactly, and cannot be reached from a network."""

import contextlib
import ipaddress
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from convnet.parallel import local, supervising
from convnet.parallel.transport import LostRankError

FILES = "net.pbtxt", "train.pbtxt", "valid.pbtxt"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def connect(count):
    """Returns the transports of `count` ranks in this process."""
    with local.endpoints(count) as endpoints:
        copies = [end._replace(sockets=[[*map(os.dup, channel)] for channel in end.sockets]) for end in endpoints]
        return [*map(local.LocalTransport, copies)]


def descendants(process):
    children = []
    for thread in Path(f"/proc/{process}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # The thread has just ended.
            children += (thread / "children").read_text().split()
    return [process, *(found for child in children for found in descendants(child))]


def network_addresses(processes):
    """Returns the local addresses of the processes' TCP and UDP sockets."""
    held = set()
    for link in (link for process in processes for link in Path(f"/proc/{process}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            held.add(os.readlink(link))
    tables = [*Path("/proc/net").glob("tcp*"), *Path("/proc/net").glob("udp*")]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    words = [bytes.fromhex(row[1].split(":")[0]) for row in rows if f"socket:[{row[9]}]" in held]
    return [ipaddress.ip_address(np.frombuffer(word, ">u4").astype("=u4").tobytes()) for word in words]


@linux_only
def test_devices_opens_no_port_beyond_loopback(project, jobs, device_name):
    devices = "0,0" if device_name == "cuda" else "cpu,cpu"
    job = jobs.start(None, "-m", "convnet", "train", *FILES, "--max-iter", 10**9, "--devices", devices)
    assert any(line.startswith("step") for line in job.stdout)
    processes = descendants(job.pid)
    assert len(processes) >= 3 and network_addresses(processes) == []


@linux_only
def test_nccl_listens_on_loopback_whatever_a_cluster_has_set(project, jobs, gpu):
    pytest.importorskip("nvidia.nccl")
    jobs.environment["NCCL_SOCKET_IFNAME"] = "^lo"
    job = jobs.start(1, "-m", "convnet", "train", *FILES, "--max-iter", 10**9, "--device", "cuda:0")
    assert any("averaged by NCCL" in line for line in job.stdout)
    assert any(line.startswith("step") for line in job.stdout)
    addresses = network_addresses(descendants(job.pid))
    assert addresses and all(address.is_loopback for address in addresses)


def test_ranks_get_loopback_in_place_of_a_clusters_nccl_settings(monkeypatch, capsys):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth0")
    monkeypatch.setenv("NCCL_COMM_ID", "unused")
    code = "import os; print(os.environ['NCCL_SOCKET_IFNAME'], 'NCCL_COMM_ID' in os.environ)"
    assert supervising.run_ranks(1, [sys.executable, "-c", code]) == 0
    assert capsys.readouterr().out == "=lo False\n"


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("length", [1, 64, 64 * 3 + 5])
def test_every_rank_gets_the_same_mean(monkeypatch, rng, count, length):
    monkeypatch.setattr(local, "SLOT_LENGTH", 64)
    values = rng.standard_normal((count, length), np.float32)
    expected = sum(values[1:], values[0]) / np.float32(count)
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(local.LocalTransport.average, connect(count), values))
    np.testing.assert_array_equal(values, [expected] * count)


def test_values_larger_than_a_sockets_buffer_arrive_whole():
    values = [bytes([rank]) * 2**21 for rank in range(3)]
    with ThreadPoolExecutor(3) as threads:
        gathered = list(threads.map(lambda rank: rank.collectives.allgather(values[rank.index]), connect(3)))
    assert gathered == [values] * 3


@pytest.mark.parametrize("lost", [0, 1])
def test_a_rank_that_is_gone_ends_the_wait_for_it(lost):
    transports = connect(2)
    assert not transports[1 - lost].shutdown.barrier(0)
    del transports[lost]
    with pytest.raises(LostRankError):
        transports[0].collectives.barrier()
