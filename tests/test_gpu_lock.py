import getpass
import os
import subprocess
import sys
import time

import pytest

from cudamat import gpu_lock, gpu_lock2


@pytest.fixture
def three_boards(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_lock2, "LOCK_FOLDER", tmp_path)
    monkeypatch.setattr(gpu_lock2, "gpu_count", lambda: 3)


def test_boards_are_taken_by_preference_and_then_in_order(three_boards):
    assert gpu_lock.board_ids() == [0, 1, 2]
    assert [gpu_lock.obtain_lock_id_to_hog(pref=1) for _ in range(4)] == [1, 0, 2, -1]
    assert gpu_lock.owner_of_lock(2) in (getpass.getuser(), str(os.getuid()))
    assert [gpu_lock.free_lock(2), gpu_lock.free_lock(2), gpu_lock.owner_of_lock(2)] == [True, False, ""]


def test_a_lock_ends_with_its_holder_but_spares_a_later_lock(three_boards):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as holder:
        assert [gpu_lock2.obtain_lock_id(holder.pid) for _ in range(2)] == [0, 1]
        gpu_lock2.free_lock(1)
        assert gpu_lock2.obtain_lock_id_to_hog(1) == 1
        time.sleep(0.3)
        assert gpu_lock2.owner_of_lock(0)
        holder.kill()
        for watcher in gpu_lock2._watchers:
            watcher.wait(60)
    assert [bool(gpu_lock2.owner_of_lock(board)) for board in range(3)] == [False, True, False]


def test_a_program_frees_its_own_lock_as_it_ends(tmp_path):
    program = "import sys, pathlib, cudamat; g = cudamat.gpu_lock2; g.LOCK_FOLDER = pathlib.Path(sys.argv[1]); "
    program += "g.gpu_count = lambda: 1; print(g.obtain_lock_id(), g.obtain_lock_id())"
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path])
    assert (printed, os.listdir(tmp_path)) == (b"0 -1\n", [])


def test_the_cpu_is_shared_and_leaves_the_locks_of_gpus_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_lock2, "LOCK_FOLDER", tmp_path)
    monkeypatch.setenv("CUDAMAT_DEVICE", "cpu")
    boards = [gpu_lock.obtain_lock_id(), gpu_lock.obtain_lock_id(pref=1), gpu_lock.obtain_lock_id_to_hog()]
    assert (boards, os.listdir(tmp_path)) == ([0, 0, 0], [])
    (tmp_path / "gpu_lock_0").symlink_to(os.devnull)
    assert [gpu_lock.obtain_lock_id(), gpu_lock.owner_of_lock(0), gpu_lock.free_lock(0)] == [0, "", True]
    assert os.listdir(tmp_path) == ["gpu_lock_0"]


def test_statistics(tmp_path, monkeypatch, three_boards):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpu_lock2.nvidia_gpu_stats() == (["N/A"] * 3,) * 4
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '5 %, 7 MiB, 30 %, 41'; echo '0 %, 1 MiB, [N/A], 35'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert gpu_lock2.nvidia_gpu_stats() == (["5 %", "0 %"], ["7 MiB", "1 MiB"], ["30 %", "[N/A]"], ["41", "35"])
