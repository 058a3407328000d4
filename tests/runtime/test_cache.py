"""Tests the kernel cache with real processes. Root ignores permission bits, so under root they become other users."""

import hashlib
import json
import os
import pwd
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from cudamat.runtime import cache
from cudamat.runtime.errors import CUDAMatException

IS_ROOT = os.geteuid() == 0
ANN, BOB = (60001, 60002) if IS_ROOT else (-1, -1)
needs_two_users = pytest.mark.skipif(not IS_ROOT, reason="only root can act as two users")


@pytest.fixture
def folder(nvrtc, tmp_path, monkeypatch):
    """Returns the cache as a relative path, since other users cannot traverse the folders above it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDAMAT_CACHE_DIR", "cache")
    tmp_path.chmod(0o777)
    return tmp_path / "cache"


def together(*users):
    """Starts a cache_user.py for each list of arguments, all at the same moment, and returns their reports."""
    command = [sys.executable, Path(__file__).with_name("cache_user.py")]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = [subprocess.Popen([*command, *map(str, arguments)], text=True, **pipes) for arguments in users]
    for process in processes:
        assert process.stdout.readline() == "ready\n", process.stderr.read()
    for process in processes:
        process.stdin.close()
    reports = []
    for process in processes:
        with process:
            printed, notices = process.stdout.read(), process.stderr.read()
        assert process.returncode == 0, notices
        reports.append(json.loads(printed) | {"notices": notices})
    return reports


def use(user, fastest=1, variants=(0, 1)):
    return together([user, fastest, *variants])[0]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_read_only_cache_serves_what_it_has_and_says_once_that_it_takes_no_more(folder):
    first = use(-1)
    assert (first["builds"], first["timings"], first["choice"]) == (2, 3, 1)
    before = contents(folder)
    folder.chmod(0o555)
    assert use(ANN, fastest=2) == first | {"builds": 0, "timings": 0}
    more = use(ANN, variants=range(4))
    assert more["builds"] == 2
    assert more["notices"].count("cannot add to the kernel cache cache (Permission denied)") == 1
    assert contents(folder) == before


def test_a_choice_that_cannot_be_cached_is_still_used(folder):
    folder.mkdir(0o555)
    assert use(ANN, fastest=2)["choice"] == 2
    assert not contents(folder)


@needs_two_users
@pytest.mark.parametrize("mode", [0o777, 0o1777], ids=["plain", "sticky"])
def test_users_with_private_umasks_share_their_work(folder, mode):
    folder.mkdir()
    folder.chmod(mode)
    use(ANN)
    second = use(BOB, fastest=2, variants=range(3))
    assert (second["builds"], second["timings"], second["choice"], second["notices"]) == (1, 0, 1, "")
    assert use(ANN, variants=range(3)) == second | {"builds": 0}
    assert {path.stat().st_uid for path in folder.iterdir()} == {ANN, BOB}


@needs_two_users
def test_another_users_damaged_entries_are_skipped(folder):
    folder.mkdir()
    folder.chmod(0o1777)
    first = use(ANN)
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    second = use(BOB)
    assert "cannot add" in second["notices"]
    assert second | {"notices": ""} == first
    assert len(contents(folder)) == 3


@pytest.mark.parametrize("users", [(-1, -1), pytest.param((ANN, BOB), marks=needs_two_users)], ids=["one", "two"])
def test_processes_fill_it_at_once(folder, users):
    if users[0] != users[1]:  # Otherwise they race to create the folder too.
        folder.mkdir()
        folder.chmod(0o1777)
    variants = range(8)
    first, second = together([users[0], 1, *variants], [users[1], 2, *variants])
    later = use(users[0], 0, variants)
    assert first["code"] == second["code"] == later["code"]
    assert first["notices"] == second["notices"] == ""
    assert (later["builds"], later["timings"]) == (0, 0)
    assert later["choice"] in {first["choice"], second["choice"]} <= {1, 2}
    assert len(contents(folder)) == len(variants) + 1


def test_an_entry_is_complete_while_others_rewrite_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAMAT_CACHE_DIR", str(tmp_path))
    versions = [bytes([number]) * 100_000 * number for number in (1, 2)]
    cache.write("key", versions[0])
    code = "from cudamat.runtime import cache\nfor _ in range(200): cache.write('key', bytes([{0}]) * 100_000 * {0})"
    writers = [subprocess.Popen([sys.executable, "-c", code.format(number)]) for number in (1, 2)]
    seen = {cache.read("key")}
    while any(writer.poll() is None for writer in writers):
        seen.add(cache.read("key"))
    assert [writer.returncode for writer in writers] == [0, 0]
    assert seen <= set(versions)
    assert list(contents(tmp_path)) == ["key"]


def test_a_tilde_is_the_home_folder_and_never_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDAMAT_CACHE_DIR", "~/kernels")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert cache.write_problem() is None
    assert not contents(tmp_path / "home" / "kernels")
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(pwd, "getpwuid", mock.Mock(side_effect=KeyError))
    assert cache.write_problem() == "This user has no home folder"
    assert os.listdir() == ["home"]


def key_of(number):
    return hashlib.sha256(b"%d" % number).hexdigest()


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setenv("CUDAMAT_CACHE_MIB", "1")
    monkeypatch.setattr(cache, "_allowances", {})
    for number in range(100):
        cache.write(key_of(number), bytes(30_000))
        os.utime(folder / key_of(number), (number, number))
        assert cache.read(key_of(0)) and sum(map(len, contents(folder).values())) <= 1 << 20
    kept = [number for number in range(100) if key_of(number) in contents(folder)]
    assert kept == [0, *range(101 - len(kept), 100)] and len(kept) >= 28


def test_pruning_removes_abandoned_files_and_nobody_elses(folder, monkeypatch):
    monkeypatch.setenv("CUDAMAT_CACHE_MIB", "0")
    folder.mkdir()
    abandoned, in_progress = (f"{key_of(number)}.{'0' * 32}.partial" for number in (1, 2))
    for name in ("notes.txt", key_of(0), abandoned):
        (folder / name).write_bytes(bytes(100))
        os.utime(folder / name, (0, 0))
    (folder / in_progress).touch()
    cache.write(key_of(3), b"cubin")
    assert contents(folder).keys() == {"notes.txt", key_of(0), in_progress}


def test_a_limit_that_is_no_number_is_an_error(monkeypatch):
    monkeypatch.setenv("CUDAMAT_CACHE_MIB", "2G")
    with pytest.raises(CUDAMatException, match=r"CUDAMAT_CACHE_MIB is '2G'; .* whole number of MiB"):
        cache.limit_bytes()
