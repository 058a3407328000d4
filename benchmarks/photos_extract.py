"""Times whole processes from JPEG files to a timm ResNet's features on disk. Prints a JSON line for each count.

Each side first runs on a few images, which fills the kernel cache and the page cache; `ours_first_s` is our first run.
`peak_mib` is the peak memory of our process and its children together, with shared pages counted in each.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import h5py
import numpy as np
import photos_files
import workloads
from comparisons import min_cosine

from convnet.support.errors import ConvnetError
from cudamat.cpu.threads import usable_cores

LAYER = "global_pool"
WARM_UP_IMAGES = 1024  # This is more than a batch, so that the same kernels are compiled.
SAMPLE_SECONDS = 0.2


def tree_mib(root: int) -> float:
    """Returns the resident memory of a process and its descendants, on Linux."""
    parents, total = {}, 0
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError, IndexError):  # The process has ended.
            parents[pid] = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    tree = [root]
    for pid in tree:
        tree += [child for child, parent in parents.items() if parent == pid]
        with contextlib.suppress(OSError, IndexError):
            total += int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return total * os.sysconf("SC_PAGE_SIZE") / 2**20


def run(command: list[object]) -> tuple[float, int]:
    """Runs a Python script, and returns its seconds and its peak memory in MiB."""
    sizes, has_ended, start_time = [0.0], threading.Event(), time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=sys.stderr)

    def watch() -> None:
        while not has_ended.wait(SAMPLE_SECONDS):
            sizes.append(tree_mib(process.pid))

    threading.Thread(target=watch, daemon=True).start()
    status, seconds = process.wait(), time.perf_counter() - start_time
    has_ended.set()
    if status:
        raise ConvnetError(f"{command[0]} ended with status {status}.")
    return round(seconds, 2), round(max(sizes))


def run_ours(arguments: argparse.Namespace, folder: Path, output: Path) -> tuple[float, int]:
    flags = ["--layers", LAYER, "--output", output, "--device", arguments.device]
    flags += ["--precision", arguments.precision] if arguments.precision else []
    return run([workloads.ROOT / "extract_features.py", arguments.model, folder, *flags])


def run_peer(arguments: argparse.Namespace, folder: Path, output: Path) -> tuple[float, int]:
    flags = ["--model", arguments.model, "--output", output, "--workers", usable_cores(), "--device", arguments.device]
    return run([Path(__file__).with_name("photos_peer.py"), "extract", folder, *flags])


def features_in(path: Path, count: int) -> tuple[list[bytes], np.ndarray]:
    with h5py.File(path) as file:
        names, rows = list(file["filenames"][()]), file[LAYER][()]
    if not len(names) == len(rows) == count:
        raise ConvnetError(f"{path.name} has {len(rows)} rows and {len(names)} names for {count} images.")
    return names, rows.reshape(count, -1)


def compare_features(ours: Path, peers: Path, count: int) -> float:
    (names, x), (peer_names, y) = features_in(ours, count), features_in(peers, count)
    if names != peer_names:
        raise ConvnetError("the two sides list different images, or list them in a different order.")
    return round(min_cosine(x, y), 6)


def measure(arguments: argparse.Namespace, scratch: Path) -> None:
    jpegs = photos_files.make_jpegs(arguments, scratch / "originals", max(arguments.count))
    few = photos_files.link_into_class_folders(jpegs, scratch / "few", min(WARM_UP_IMAGES, *arguments.count))
    first_seconds, _ = run_ours(arguments, few, scratch / "few.h5")
    if not arguments.ours_only:
        run_peer(arguments, few, scratch / "few.h5")
    for count in dict.fromkeys(arguments.count):
        folder = photos_files.link_into_class_folders(jpegs, scratch / str(count), count)
        ours, peers = scratch / f"ours_{count}.h5", scratch / f"torch_{count}.h5"
        seconds, peak = run_ours(arguments, folder, ours)
        figures = {"photos": count, "ours_s": seconds, "ours_first_s": first_seconds, "peak_mib": peak}
        if arguments.ours_only:
            features_in(ours, count)
        else:
            peer_seconds, _ = run_peer(arguments, folder, peers)
            figures |= {"torch_s": peer_seconds, "speedup": round(peer_seconds / seconds, 2)}
            figures["least_cosine"] = compare_features(ours, peers, count)
        print(json.dumps(figures | photos_files.describe(jpegs) | {"device": arguments.device}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    photos_files.add_samples(parser)
    parser.add_argument("--model", default="hf:timm/resnet50.a1_in1k", help="or hf:FOLDER (default: %(default)s)")
    parser.add_argument("--count", type=workloads.positive_int, nargs="+", default=[20_000], metavar="N")
    parser.add_argument("--precision", help="ours (default: as without the flag)")
    parser.add_argument("--ours-only", action="store_true", help="with several counts, shows whether memory is flat")
    photos_files.main(parser, measure)
