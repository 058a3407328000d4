"""Runs jobs on two hosts, which are namespaces of this machine. Their only network is the link between them."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from jobs import MPI_SETTINGS, assert_alike, take_run, under_mpi
from test_parallel_failures import before, saved_step

ADDRESSES = {"first": "192.0.2.1", "second": "192.0.2.2"}  # These are reserved for documentation.
LINK = "link0"
# Each host has its own name, shared memory and boot id, by which MPI libraries recognize their neighbors. Its
# namespaces last until its input is closed, so nothing outlives the test.
BOOT = """
set -e
hostname "$0"
mount -t tmpfs none /dev/shm
mount -t sysfs none /sys
mount --bind "$1" /etc/hosts
cat /proc/sys/kernel/random/uuid > /dev/shm/boot_id
mount --bind /dev/shm/boot_id /proc/sys/kernel/random/boot_id
ip link set lo up
echo ready
exec cat
"""
# Every launcher runs `ssh [OPTIONS] HOST COMMAND...`.
SSH = """#!/bin/sh
while [ "$1" != second ]; do shift || exit; done
shift
exec {} /bin/sh -c "$*"
"""


def entering(host):
    return ["nsenter", f"--target={host.pid}", "--net", "--uts", "--ipc", "--mount", f"--wd={os.getcwd()}"]


@pytest.fixture
def hosts(jobs, tmp_path_factory):
    """Makes `jobs` start two ranks on the first host and the rest on the second. Returns the link's statistics file."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"needs the command {missing[0]}")
    folder = tmp_path_factory.mktemp("hosts")
    names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with contextlib.ExitStack() as stack:
        boot = ["unshare", "--net", "--uts", "--ipc", "--mount", "sh", "-c", BOOT]
        commands = ([*boot, name, folder / "hosts"] for name in ADDRESSES)
        first, second = (stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands)
        for host in (first, second):
            if (line := host.stdout.readline()) != "ready\n":
                pytest.skip(f"this machine does not allow network namespaces: {line.strip()}")
        link = f"ip link add {LINK} type veth peer name {LINK} netns {second.pid}"
        if (made := subprocess.run([*entering(first), *link.split()], capture_output=True, text=True)).returncode:
            pytest.skip(f"this machine does not allow virtual links: {made.stderr.strip()}")
        for host, address in zip((first, second), ADDRESSES.values(), strict=True):
            setup = f"ip address add {address}/24 dev {LINK} && ip link set {LINK} up"
            subprocess.run([*entering(host), "sh", "-c", setup], check=True)
        for host in (first, second):
            wait = f"until ip link show {LINK} | grep -q 'state UP'; do sleep 0.1; done"
            subprocess.run([*entering(host), "sh", "-c", wait], check=True, timeout=30)
        (folder / "ssh").write_text(SSH.format(" ".join(entering(second))))
        (folder / "ssh").chmod(0o755)
        jobs.environment |= {name: LINK for name, value in MPI_SETTINGS.items() if value == "lo"}
        jobs.environment |= {"OMPI_MCA_btl": "self,vader,tcp", "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
        (folder / "machines").write_text("first:2\nsecond:1\n")
        is_open_mpi = b"Open" in subprocess.run([jobs.mpiexec, "--version"], capture_output=True).stdout
        jobs.placing = ["--host", "first:2,second:1"] if is_open_mpi else ["-machinefile", folder / "machines"]
        jobs.entering = entering(first)
        yield Path(f"/proc/{second.pid}/net/dev")


@under_mpi
def test_two_hosts_give_the_weights_of_one_process(project, jobs, hosts):
    assert "3 ranks on 2 machines" in jobs.train(3)
    packets = int(re.search(rf"{LINK}: *\d+ +(\d+)", hosts.read_text())[1])
    assert packets > 100, "the gradients did not cross the link"
    together = take_run(project)
    project.train("--batch-size", 24)
    assert_alike(take_run(project), together)


@under_mpi
def test_a_death_on_the_other_host_is_named_and_the_job_resumes(project, jobs, hosts):
    project.train("--batch-size", 24, "--max-iter", 8)
    first = before("training.trainer.Trainer.train", "os.kill(os.getpid(), signal.SIGKILL)", rank=2)
    printed = jobs.train(3, "--resume", first=first, fails=True)
    assert re.search(r"error: rank 2 \(process \d+ on second\) died\. .* again with --resume", printed), printed
    assert "Resuming from step 8" in jobs.train(3, "--resume") and saved_step(project) == 20
