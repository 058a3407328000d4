"""Ranks train as one process would on their batches together."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from awkward_models import MODELS
from installed import ROOT
from jobs import assert_alike, on_both_transports, take_run, under_mpi
from pairs import BATCH, Pair
from PIL import Image
from project import IMAGES, LABELS, ROWS, assert_same, read

import convnet
from convnet.formats.runs.history import history_of

FILES = "net.pbtxt", "train.pbtxt", "valid.pbtxt"
# Every tensor has a bucket of its own, and the larger weights a gradient of their own.
AS_IF_LARGE = "from convnet.ir import stores; from convnet.parallel import buckets\n"
AS_IF_LARGE += "stores.LARGE, buckets.MIN_BYTES, buckets.BUCKETS = 50, 1, 10**6\n"
STREAMED = "from convnet.data.device import chunking; chunking.ALWAYS_HELD_ON_CPU = chunking.ALWAYS_HELD_ON_GPU = 0\n"


def alone(project, batch_size, *flags, **options):
    project.train("--batch-size", batch_size, *flags, **options)
    return take_run(project)


def last_validation(printed):
    return tuple(map(float, re.findall(r"valid +loss (\S+) +accuracy (\S+)%", printed)[-1]))


@pytest.mark.parametrize("ranks", [2, 3])
@on_both_transports
def test_ranks_give_the_weights_of_one_process_on_the_combined_batch(project, jobs, device_name, ranks):
    device = "cuda:0" if device_name == "cuda" else "cpu"
    printed = jobs.python(ranks, ROOT / "run_convnet.py", *FILES, "--device", device)
    way = "by MPI" if jobs.mpiexec else "through the host's shared memory"
    assert printed.count("Saved step 20") == printed.count(f"{ranks} ranks: gradients are averaged {way}") == 1
    assert len(list(Path("runs").glob("*.h5"))) == 1
    together = take_run(project)
    assert_alike(alone(project, 8 * ranks, device=device_name), together)
    with pytest.raises(AssertionError):
        assert_alike(alone(project, 8, device=device_name) | {"__batch_size__": 8 * ranks}, together)


def test_ranks_augment_and_pair_samples_as_one_process_does(project, jobs, rng):
    project.edit("net.pbtxt", "num_channels: 2", "num_channels: 3 preprocessing { mean: 0.5 std: 0.25 }")
    project.store(images=rng.integers(256, size=(ROWS, 90), dtype=np.uint8))
    project.edit("train.pbtxt", '"images"', '"images" trivial_augment: true color_jitter: 0.4 random_erasing: 0.5')
    project.edit("train.pbtxt", "batch_size: 8", "batch_size: 8 mixup: 1 cutmix: 1")
    jobs.train(2)
    together = take_run(project)
    assert_alike(alone(project, 16), together)


def test_ranks_that_accumulate_and_average_equal_one_process_on_the_combined_batch(project, jobs, device_name):
    project.edit("net.pbtxt", "seed: 3", "seed: 3 ema_decay: 0.9 max_gradient_norm: 0.5 accumulate_steps: 3")
    printed = jobs.train(2, "--batch-size", 2, device=device_name, first=AS_IF_LARGE)
    assert "A step takes 6 x 2 = 12 samples" in printed
    epochs, together = history_of(project.newest()), take_run(project)
    project.edit("net.pbtxt", "accumulate_steps: 3", "")
    project.train("--batch-size", 12, device=device_name)
    assert [epoch["loss"] for epoch in history_of(project.newest())] == pytest.approx([e["loss"] for e in epochs], 1e-3)
    assert_alike(take_run(project), together)


def test_devices_starts_the_ranks(project, jobs, device_name):
    devices = "0,0" if device_name == "cuda" else "cpu,cpu"
    assert "2 ranks" in jobs.python(None, "-m", "convnet", "train", *FILES, "--devices", devices)
    together = take_run(project)
    assert_alike(alone(project, 16, device=device_name), together)


def test_a_jobs_pages_count_the_samples_of_all_ranks(project, jobs):
    project.edit("net.pbtxt", "seed: 3", "seed: 3 display: true")
    jobs.train(2)
    steps, seconds = np.loadtxt(project.newest("_train.log")).T[:2]
    throughput = f"at {16 * (steps[-1] - steps[0]) / seconds[1:].sum():,.0f} samples a second"
    live = project.newest(".html").read_text()
    project.run("report", "runs", "--output", "later.html")
    for page in (live, Path("later.html").read_text()):
        assert throughput in page and "in batches of 16" in page


def test_torontos_tool_has_ranks_too_and_says_once_that_nothing_is_placed(project, jobs):
    project.edit("net.pbtxt", "edge_type: FC", "edge_type: FC gpu_id: 1")
    flags = "--board=01", "--model=net.pbtxt", "--train=train.pbtxt", "--val=valid.pbtxt"
    printed = jobs.run(2, "train_convnet_data_parallel", *flags)
    assert "2 ranks" in printed and printed.count("gpu_id") == 1
    together = take_run(project)
    assert_alike(alone(project, 16), together)


def test_one_rank_averages_with_nccl_inside_the_steps_graph(project, jobs, gpu):
    pytest.importorskip("nvidia.nccl")
    spy = """
from convnet.training.trainer import Trainer
from cudamat.runtime.launch import LibraryLaunch
def close(self):
    calls = sum(isinstance(launch, LibraryLaunch) for launch in self.program.launches)
    print(f"graphs: {len(self.program.calls)}, library calls: {calls}.")
Trainer.close = close
"""
    printed = jobs.train(1, "--deterministic", device="cuda", first=AS_IF_LARGE + spy)
    assert "averaged by NCCL" in printed and "graphs: 1, library calls: 4." in printed
    together = take_run(project)
    assert_alike(alone(project, 8, device="cuda"), together)


@pytest.mark.parametrize(
    "order", ["randomize_gpu: true randomize_cpu: true", "randomize_gpu: true max_reuse_count: 1", "multiplicity: 2"]
)
def test_streamed_and_augmented_rows_are_those_of_one_process(project, jobs, device_name, order):
    project.store(pixel_mean=np.zeros((1, 2)), pixel_std=np.ones((1, 2)), S=np.ones((1, 2)), U=np.eye(2))
    noise = 'pixelwise_normalize: true mean_file: "data.h5" num_colors: 2 pca_noise_stddev: 0.3'
    images = IMAGES.replace("}", f"can_flip: true can_translate: true crop_padding: 1 {noise} }}")
    Path("train.pbtxt").write_text(f"{images}{LABELS} batch_size: 3 chunk_size: 20 {order}")
    jobs.train(3, device=device_name, first=STREAMED + AS_IF_LARGE)
    together = take_run(project)
    assert_alike(alone(project, 9, device=device_name), together)


def test_whole_gradients_are_normalized_and_clipped_after_averaging(project, jobs, device_name):
    project.edit("net.pbtxt", "CONVOLUTIONAL", "ADDER")
    project.edit("net.pbtxt", "activation: RECTIFIED_LINEAR", "")
    project.edit("net.pbtxt", "edge_type: FC", "init_wt: 0.01 weight_optimizer { epsilon: 1e-3 }")
    project.edit("net.pbtxt", "seed: 3", "seed: 3 max_gradient_norm: 0.1")
    jobs.train(2, "--max-iter", 4, device=device_name, first=AS_IF_LARGE)
    together = take_run(project)
    assert_alike(alone(project, 16, "--max-iter", 4, device=device_name), together)


def test_images_get_the_crops_of_one_process(project, jobs, rng):
    project.edit("net.pbtxt", "num_channels: 2", "num_channels: 3")
    for number in range(26):
        os.makedirs(folder := f"photos/class {number % 3}", exist_ok=True)
        Image.fromarray(rng.integers(256, size=(15, 19, 3), dtype=np.uint8)).save(f"{folder}/{number}.png")
    words = "train", "net.pbtxt", "photos", "photos", "--max-iter", 8
    printed = jobs.run(2, *words, "--batch-size", 5)
    together = take_run(project)
    assert last_validation(project.run(*words, "--batch-size", 10)) == pytest.approx(last_validation(printed), abs=2e-4)
    assert_alike(take_run(project), together)


def test_a_recurrent_network_learns_a_text_as_one_process_does(project, jobs, device_name):
    Path("net.pbtxt").write_text(
        'name: "net" seed: 1 max_iter: 6 print_after: 4 checkpoint_dir: "runs"\n'
        "default_weight_optimizer { epsilon: 0.3 }\n"
        'layer { name: "input" num_channels: 3 one_hot: true image_size_t: 6 } layer { name: "lstm" num_channels: 8 }\n'
        'layer { name: "output" num_channels: 3 activation: FRAME_SOFTMAX }\n'
        'edge { source: "input" dest: "lstm" edge_type: LSTM }\n'
        'edge { source: "lstm" dest: "output" edge_type: CONV_ONETOONE }\n'
    )
    Path("book.txt").write_text("".join(f"{number * number} " for number in range(300)))
    printed = jobs.run(3, "train", "net.pbtxt", "book.txt", "--batch-size", 4, device=device_name)
    together = take_run(project)
    single = project.run("train", "net.pbtxt", "book.txt", "--batch-size", 12, device=device_name)
    assert last_validation(single) == pytest.approx(last_validation(printed), abs=2e-4)
    assert_alike(take_run(project), together)


@pytest.mark.parametrize(("ranks", "batch_size"), [(2, 10), (3, 7), (3, 30)])
def test_validation_covers_every_row_once(project, jobs, device_name, ranks, batch_size):
    project.store(labels=(labels := np.roll(project.labels, 1)))  # The rows then differ much in their losses.
    project.edit("valid.pbtxt", "batch_size: 10", f"batch_size: {batch_size}")
    printed = jobs.train(ranks, "--max-iter", 5, device=device_name, first=STREAMED)
    chances = convnet.load("net.pbtxt", project.newest(), "cpu").predict(project.images.reshape(ROWS, 2, 6, 5))
    loss, accuracy = -np.log(chances[np.arange(ROWS), labels]).mean(), 100 * np.mean(chances.argmax(1) == labels)
    assert last_validation(printed) == (pytest.approx(loss, abs=2e-4), pytest.approx(accuracy, abs=0.01))


def test_a_checkpoint_resumes_on_another_number_of_ranks(project, jobs, device_name):
    straight = alone(project, 12, device=device_name)
    jobs.train(2, "--batch-size", 6, "--max-iter", 7, device=device_name)
    assert "warning" not in jobs.train(3, "--batch-size", 4, "--max-iter", 13, "--resume", device=device_name)
    assert "--batch-size 12 keeps them" in project.train("--max-iter", 13, "--resume", device=device_name)
    assert_alike(straight, alone(project, 12, "--resume", device=device_name))


def test_with_batch_norm_and_dropout_all_ranks_hold_one_state_which_resumes_exactly(project, jobs, device_name):
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "RECTIFIED_LINEAR batch_normalize: true dropprob: 0.3")
    project.edit("net.pbtxt", "print_after: 5", "print_after: 5 polyak_after: 2 polyak_queue_size: 2")
    spy = "import numpy; from convnet.training.trainer import Trainer\n"
    spy += "Trainer.close = lambda self: numpy.save(f'rank {rank}', self.store.snapshot())"
    jobs.train(2, "--deterministic", device=device_name, first=spy)
    np.testing.assert_array_equal(np.load("rank 0.npy"), np.load("rank 1.npy"))
    straight = take_run(project)
    jobs.train(2, "--deterministic", "--max-iter", 7, device=device_name)
    jobs.train(2, "--deterministic", "--resume", device=device_name)
    assert_same(straight, take_run(project))


def test_each_rank_drops_other_units(project, jobs):
    """With all rows alike, ranks with one mask would take the step of a single process."""
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "RECTIFIED_LINEAR dropprob: 0.5")
    project.store(images=project.images[[0] * ROWS], labels=np.zeros(ROWS))
    jobs.train(2, "--max-iter", 1)
    together = read(project.newest())["input:conv:weight"]
    assert np.abs(alone(project, 8, "--max-iter", 1)["input:conv:weight"] - together).max() > 1e-4


@pytest.mark.parametrize("name", ["local", "tied and blocked"])
def test_awkward_networks_against_float64(project, jobs, device_name, monkeypatch, name):
    pair, flags = Pair(project, device_name, MODELS[name]), ("--batch-size", BATCH // 2)
    monkeypatch.setattr(pair, "_run", lambda *words: jobs.run(2, *words, *flags, device=device_name, first=AS_IF_LARGE))
    pair.train_until(3)


@pytest.mark.parametrize("level", ["funneled", "serialized"])
@under_mpi
def test_an_mpi_that_is_not_thread_safe_is_called_from_one_thread(project, jobs, level):
    jobs.environment["MPI4PY_RC_THREAD_LEVEL"] = level
    first = """
import threading
from convnet.parallel.mpi import MpiChannel
def barrier(*arguments, real=MpiChannel.barrier):
    assert threading.current_thread() is threading.main_thread()
    return real(*arguments)
MpiChannel.barrier = barrier
"""
    assert "does not grant MPI_THREAD_MULTIPLE" in jobs.train(2, first=AS_IF_LARGE + first)
    together = take_run(project)
    assert_alike(alone(project, 16), together)
