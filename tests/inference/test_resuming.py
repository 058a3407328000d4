"""An interrupted extraction continues where it stopped, and keeps only the rows that an unbroken run would give."""

import errno
import fcntl
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from extractions import BATCH, IMAGES, LAYERS, at_batch, contents
from project import read

from convnet.data.folders import files_under
from convnet.inference import extraction, feature_record, file_stamps, journal, row_writer
from convnet.inference.dataset_passes import DatasetPasses
from convnet.inference.evidence import Evidence
from convnet.inference.file_stamps import FileStamps
from convnet.inference.row_writer import RowWriter
from convnet.inference.runner import Runner

WORK = Path("out/f.h5.partial")
JOURNAL, ROWS = WORK / "convnet-journal", WORK / "convnet-rows-0"
CONFIG = "--feature-config", "features.pbtxt"
each_format = pytest.mark.parametrize("output", ["out/f.h5", "out/f.npy"])


@each_format
@pytest.mark.parametrize("flags", [(), LAYERS, (*LAYERS, "--pool", "max", "--ten-crop", "--resize", 8)])
def test_twice_interrupted(extractions, device_name, output, flags):
    options = {"output": output, "device": device_name}
    printed = extractions.interrupt(*flags, after=2, **options)
    assert f"8 of the 22 images are saved in {output}.partial. Run the command again" in printed
    assert os.listdir("out") == [f"{Path(output).name}.partial"]
    assert "20 of the 22 images are saved" in extractions.interrupt(*flags, **options)
    extractions.assert_finishes(*flags, done=20, **options)


def test_the_last_batch_is_compiled_at_the_size_of_the_others(extractions, monkeypatch):
    extractions.interrupt(after=5)
    sizes, compiled = [], Runner.compiled
    monkeypatch.setattr(Runner, "compiled", lambda *arguments: sizes.append(arguments[2]) or compiled(*arguments))
    extractions.go()
    assert set(sizes) == {BATCH} and extractions.computed == 2


@each_format
def test_an_earlier_output_survives_and_a_run_with_no_rows_leaves_nothing(extractions, output):
    extractions.go(output=output)
    before = contents("out")
    assert "resume" not in extractions.interrupt("--mean", 0.1, after=0, output=output)
    assert contents("out") == before and not list(Path("out").glob("*.partial"))
    extractions.interrupt("--mean", 0.1, output=output)
    assert before.items() < contents("out").items()


@each_format
@pytest.mark.parametrize("remedy", ["skip", "fix", "remove"])
def test_after_a_bad_image(extractions, output, remedy):
    Path(bad := extractions.paths[13]).write_text("not an image")
    printed = extractions.go(*LAYERS, output=output, status=1)
    assert f"cannot read {bad}" in printed and "12 of the 22 images are saved" in printed
    {"skip": lambda: None, "fix": lambda: extractions.draw(bad, 99), "remove": lambda: os.remove(bad)}[remedy]()
    has_gaps = remedy == "remove" and output.endswith(".h5")  # The layers keep their room for the removed image.
    flags = *LAYERS, *["--skip-bad"] * (remedy == "skip")
    extractions.assert_finishes(*flags, done=12, output=output, same_bytes=not has_gaps)
    if has_gaps:
        np.testing.assert_equal(read(output), read("unbroken/f.h5"))


@each_format
@pytest.mark.parametrize(("change", "done"), [(None, 16), ("fix", 4), ("chmod", 4), ("strict", 4)])
def test_images_that_were_skipped_before_the_interruption(extractions, output, change, done):
    for number in (5, 8, 9, 10, 11):
        Path(extractions.paths[number]).write_text("not an image")
    extractions.interrupt(*LAYERS, "--skip-bad", after=4, output=output)
    if change == "strict":
        assert "photos/05.png was skipped, and this run has no" in extractions.go(*LAYERS, output=output, status=1)
        done = 16  # That run failed before its first row, so it discarded nothing.
    elif change == "fix":
        extractions.draw(extractions.paths[5], 99)
    elif change == "chmod":
        os.chmod(extractions.paths[5], 0o600)
    extractions.assert_finishes(*LAYERS, "--skip-bad", done=done, output=output)


def test_images_of_equal_size_and_time_that_swap_their_names(extractions):
    for path in extractions.paths:
        os.utime(path, (1e9, 1e9))
    extractions.interrupt(after=4)
    first, second = extractions.paths[5:7]
    for old, new in ((first, "spare"), (second, first), ("spare", second)):
        os.rename(old, new)
    extractions.assert_finishes(done=4)


def test_data_that_is_replaced_just_after_it_was_opened(extractions, monkeypatch):
    def replacing_data(*arguments):
        extractions.store(images=np.random.default_rng(2).standard_normal((43, 90)))
        return DatasetPasses(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(extraction, "DatasetPasses", lambda *arguments: time.sleep(0.02) or replacing_data(*arguments))
        extractions.interrupt(*CONFIG)
    extractions.assert_finishes(*CONFIG, done=0)


def test_a_run_that_skips_every_image_discards_nothing(extractions):
    os.rename("photos", "store")
    os.mkdir("photos")
    for path in extractions.paths:
        os.symlink(f"../store/{os.path.basename(path)}", path)
    extractions.interrupt(after=4)
    os.rename("store", "unmounted")
    assert "none of the images could be read" in extractions.go("--skip-bad", status=1)
    os.rename("unmounted", "store")
    extractions.assert_finishes(done=16)


def test_the_output_has_the_umask_of_the_run_that_finishes_it(extractions):
    usual = os.umask(0o022)
    try:
        extractions.interrupt()
        os.umask(0o077)
        extractions.go()
    finally:
        os.umask(usual)
    assert os.stat("out/f.h5").st_mode & 0o777 == 0o600


def test_a_companion_file_that_cannot_be_written_is_refused_before_the_work(extractions):
    printed = extractions.go(output=f"out/{'f' * 226}.npy", status=1)
    assert "f.filenames.txt: File name too long" in printed and not extractions.computed


def test_unfinished_work_is_not_listed_among_the_images(extractions):
    extractions.interrupt(output="photos/f.h5")
    assert files_under("photos") == extractions.paths


def test_discarded_rows_do_not_stay_between_the_layers(extractions):
    extractions.interrupt(*LAYERS, after=5)
    for path in extractions.paths[8:]:
        Path(path).write_text("not an image")
    extractions.assert_finishes(*LAYERS, "--skip-bad", done=8)


@pytest.mark.parametrize(
    ("flags", "edit", "reason"),
    [
        (("--layers", "pool"), None, "other layers"),
        (("--pool", "max"), None, "other pooling"),
        (("--ten-crop",), None, "other views"),
        (("--mean", 0.4), None, "other preprocessing"),
        (("--interpolation", "nearest"), None, "other preprocessing"),
        (("--input-size", "5x6"), None, "another input size"),
        (("--precision", "bfloat16"), None, "another precision"),
        ((), ("seed: 3", "seed: 4"), "other weights"),
        ((), ("RECTIFIED_LINEAR", "TANH"), "another network"),
    ],
)
def test_other_settings_start_again(extractions, flags, edit, reason):
    extractions.interrupt("--layers", "conv")
    if edit:
        extractions.edit("net.pbtxt", *edit)
    assert f"were made with {reason}" in extractions.assert_finishes("--layers", "conv", *flags, done=0)


def test_an_alias_that_names_another_layer_starts_again(extractions):
    extractions.edit("net.pbtxt", '"conv" num', '"conv" alias: "x" num')
    extractions.interrupt("--layers", "x", "--pool", "max")
    extractions.edit("net.pbtxt", 'alias: "x" ', "")
    extractions.edit("net.pbtxt", '"pool" drop', '"pool" alias: "x" drop')
    assert "other layers" in extractions.assert_finishes("--layers", "x", "--pool", "max", done=0)


@pytest.mark.parametrize("kind", ["program", "journal"])
def test_another_version_starts_again(extractions, monkeypatch, kind):
    extractions.interrupt()
    if kind == "program":
        monkeypatch.setattr(feature_record, "installed_version", lambda: "99")
    else:
        monkeypatch.setattr(journal, "FORMAT_VERSION", 2)
    assert "another version" in extractions.assert_finishes(done=0)


def test_weights_count_by_their_content(extractions):
    extractions.train("--max-iter", 1)
    shutil.copy(extractions.newest(), "a.h5")
    extractions.interrupt("--weights", "a.h5")
    shutil.copy("a.h5", "b.h5")
    extractions.assert_finishes("--weights", "b.h5", done=12)
    extractions.interrupt("--weights", "a.h5")
    with h5py.File("a.h5", "r+") as file:
        file["input:conv:weight"][0, 0] += 1
    assert "other weights" in extractions.assert_finishes("--weights", "a.h5", done=0)


@pytest.mark.parametrize("flags", [(), CONFIG])
@pytest.mark.parametrize("chosen", ["float16", "float32"])
def test_auto_keeps_the_precision_that_it_chose(extractions, half_device, monkeypatch, flags, chosen):
    flags = *flags, "--precision", "auto"
    with monkeypatch.context() as patch:
        if chosen == "float32":
            patch.setattr(Evidence, "add", lambda *_: "its check failed")
        extractions.go(*flags, output="unbroken/f.h5", device=half_device)
        extractions.interrupt(*flags, device=half_device)
    assert "Resuming" in extractions.go(*flags, device=half_device)
    assert contents("out") == contents("unbroken")
    with h5py.File("out/f.h5") as file:
        assert (file.attrs["precision_requested"], file.attrs["precision"]) == ("auto", chosen)


def test_a_change_of_precision_during_the_run_is_recorded(extractions, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "precision_of", lambda *_: "float16")
        extractions.interrupt()
    extractions.go()
    with h5py.File("out/f.h5") as file:
        assert file.attrs["precision"] == "float16, float32"


@pytest.mark.parametrize("change", ["time", "size", "name", "insertion", "first"])
def test_rows_are_kept_up_to_the_batch_of_a_changed_image(extractions, monkeypatch, change):
    monkeypatch.setattr(file_stamps, "FILES_PER_TASK", 3)
    extractions.interrupt(after=4)
    path = extractions.paths[0 if change == "first" else 9]
    status = os.stat(path)
    if change == "name":
        os.rename(path, "photos/09b.png")
    elif change == "insertion":
        extractions.draw("photos/09b.png", 99)
    else:
        extractions.draw(path, 99)
    if change == "size":
        Path(path).write_bytes(Path(path).read_bytes() + b" ")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    printed = extractions.assert_finishes(done=0 if change == "first" else 8)
    assert f"the images from photos/0{0 if change == 'first' else 8}.png on are not the same" in printed


def test_an_image_that_changes_before_it_is_stamped_never_matches(extractions, monkeypatch):
    def after_a_change(paths):
        while os.stat(paths[0]).st_ctime_ns <= started[0]:  # The file system's clock is coarse.
            os.utime(paths[0])
        return statuses(paths)

    statuses, started, create = file_stamps.file_statuses, [], file_stamps.ThreadPoolExecutor
    with monkeypatch.context() as patch:
        patch.setattr(
            file_stamps, "ThreadPoolExecutor", lambda n: started.append(file_stamps.time.time_ns()) or create(n)
        )
        patch.setattr(file_stamps, "file_statuses", after_a_change)
        with FileStamps(extractions.paths) as during:
            stamps = during.stamp(0, 1), during.stamp(1, 2)
    with FileStamps(extractions.paths) as later:
        assert later.stamp(0, 1) != stamps[0] and later.stamp(1, 2) == stamps[1]


@pytest.mark.parametrize(("flags", "output", "done"), [((), "h5", 20), (LAYERS, "npy", 20), (LAYERS, "h5", 0)])
def test_more_images_after_all_rows_were_saved(extractions, flags, output, done):
    output = Path(f"out/f.{output}")
    blocker = Path("out/f.filenames.txt") if output.suffix == ".npy" else output
    with at_batch(1, lambda: blocker.write_text("precious")):
        assert "22 of the 22 images are saved" in extractions.go(*flags, output=output, status=1)
    assert blocker.read_text() == "precious"
    blocker.unlink()
    extractions.draw("photos/99.png", 99)
    extractions.assert_finishes(*flags, done=done, output=str(output))


def test_a_run_that_was_refused_at_its_end_needs_no_more_work(extractions):
    with at_batch(1, lambda: Path("out/f.h5").write_text("precious")):
        extractions.go(*LAYERS, status=1)
    extractions.assert_finishes(*LAYERS, "--overwrite", done=IMAGES)


@pytest.mark.parametrize("path", [JOURNAL, ROWS])
@pytest.mark.parametrize("damage", ["truncate", "flip", "zero"])
def test_damage_never_gives_a_wrong_row(extractions, rng, path, damage):
    extractions.go(*LAYERS, output="unbroken/f.h5")
    extractions.interrupt(*LAYERS, after=5)
    shutil.copytree(WORK, "saved")
    intact, computed = path.read_bytes(), set()
    for at in [0, *rng.integers(len(intact), size=7), len(intact) - 1]:
        shutil.copytree("saved", WORK, dirs_exist_ok=True)
        rest = {"truncate": b"", "flip": bytes([intact[at] ^ 1]) + intact[at + 1 :], "zero": bytes(len(intact) - at)}
        path.write_bytes(intact[:at] + rest[damage])
        extractions.go(*LAYERS)
        assert contents("out") == contents("unbroken")
        computed.add(extractions.computed)
    assert computed - {IMAGES, 2}  # Some damage cost only the rows from there on.


def test_missing_rows_and_a_missing_line(extractions):
    extractions.interrupt()
    ROWS.unlink()
    assert "incomplete or damaged" in extractions.assert_finishes(done=0)
    extractions.interrupt()
    header, first, _, third = JOURNAL.read_bytes().splitlines(keepends=True)
    JOURNAL.write_bytes(header + first + third)
    extractions.assert_finishes(done=4)


@pytest.mark.parametrize("call", ["write", "fsync"])
def test_a_disk_that_fills(extractions, monkeypatch, call):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def write_half(file, offset, data):
        is_full = offset > 8000
        write(file, offset, data[: len(data) // 2] if is_full else data)
        if is_full:
            fail()

    extractions.interrupt("--layers", "input", after=2)
    write = row_writer.write_at
    with monkeypatch.context() as patch:
        patch.setattr(*((os, "fsync", fail) if call == "fsync" else (row_writer, "write_at", write_half)))
        printed = extractions.go("--layers", "input", status=1)
    done = 8 if call == "fsync" else 20  # Rows whose sync failed may be in the cache alone.
    assert "cannot write out/f.h5: No space left" in printed and f"{done} of the 22 images are saved" in printed
    extractions.assert_finishes("--layers", "input", done=done)


def test_rows_are_synced_during_the_run(extractions, monkeypatch):
    synced, sync = threading.Event(), os.fsync

    def watch(descriptor):
        sync(descriptor)
        if os.path.samestat(os.fstat(descriptor), JOURNAL.stat()) and JOURNAL.read_bytes().count(b"\n") > 1:
            synced.set()

    monkeypatch.setattr(os, "fsync", watch)
    waited = []
    with at_batch(2, lambda: waited.append(synced.wait(60))):
        extractions.go()
    assert waited == [True]


def test_a_slow_disk_holds_up_the_network_instead_of_filling_memory(extractions, monkeypatch):
    monkeypatch.setattr(row_writer, "MAX_QUEUED_BYTES", 1)
    write, ahead = row_writer.write_at, []

    def slowly(file, offset, data):
        if isinstance(data, memoryview):
            threading.Event().wait(0.02)
            ahead.append(extractions.computed - BATCH * len(ahead))
        write(file, offset, data)

    monkeypatch.setattr(row_writer, "write_at", slowly)
    extractions.go()
    assert max(ahead) <= 2 * BATCH


def test_rows_in_a_buffer_that_is_reused_are_copied_before_they_wait(extractions, monkeypatch):
    extractions.go(output="unbroken/f.h5")
    buffer, append, write, may_write = bytearray(1 << 16), RowWriter.append, row_writer.write_at, threading.Event()

    def through_the_buffer(writer, arrays, progress):
        rows = np.ndarray(arrays[0].shape, np.float32, buffer)
        rows[:] = arrays[0]
        append(writer, [rows], progress)
        if extractions.computed == IMAGES:
            may_write.set()

    monkeypatch.setattr(RowWriter, "append", through_the_buffer)
    monkeypatch.setattr(row_writer, "write_at", lambda *arguments: may_write.wait(60) and write(*arguments))
    extractions.go()
    assert contents("out") == contents("unbroken")


@each_format
def test_a_second_run_is_refused_while_the_first_writes(extractions, output):
    printed = []
    with at_batch(2, lambda: printed.append(extractions.go("--mean", 0.1, output=output, status=1))):
        extractions.go(output=output)
    assert f"another run is writing {output}" in printed[0]
    extractions.go(output=output.replace("out/", "unbroken/"))
    assert contents("out") == contents("unbroken")


def test_without_locks_the_later_run_takes_over(extractions, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with at_batch(2, lambda: extractions.interrupt("--mean", 0.1, after=4)):
        assert "taken over by another run" in extractions.go(status=1)
    extractions.assert_finishes("--mean", 0.1, done=16)


@pytest.mark.parametrize("kind", ["file", "folder", "link"])
def test_a_users_file_with_the_folders_name_is_kept(extractions, kind):
    Path("out/mine").mkdir(parents=True)
    if kind == "link":
        WORK.symlink_to("mine")
    elif kind == "folder":
        WORK.mkdir()
    (WORK if kind == "file" else WORK / "notes").write_text("precious")
    before = contents("out")
    assert "something else has that name" in extractions.go("--overwrite", status=1)
    assert contents("out") == before


def test_a_users_file_inside_the_folder_is_kept(extractions):
    extractions.interrupt()
    (WORK / "notes").write_text("precious")
    assert "Resuming" in extractions.go()
    assert os.listdir(WORK) == ["notes"]


def test_a_listed_image_that_is_the_output_is_kept(extractions):
    os.mkdir("out")
    os.link(extractions.paths[20], "out/f.h5")
    assert "also an input" in extractions.go("--overwrite", status=1) and not extractions.computed
    os.remove("out/f.h5")
    extractions.go()
    os.link("out/f.h5", "photos/features.png")
    assert "also an input" in extractions.go("--skip-bad", status=1)
    assert os.path.samefile("out/f.h5", "photos/features.png")


@each_format
def test_permissions(extractions, output):
    extractions.go(output=output)
    Path("plain").touch()
    assert os.stat(output).st_mode == os.stat("plain").st_mode
    os.chmod(output, 0o600)
    Path("out/f.provenance.json").unlink(missing_ok=True)
    extractions.interrupt(output=output)
    assert os.stat(f"{output}.partial").st_mode & 0o777 == 0o700
    extractions.go(output=output)
    assert {path.stat().st_mode & 0o777 for path in (Path(output), *Path("out").glob("*.json"))} == {0o600}


def test_links_are_written_through_even_to_another_file_system(extractions, tmp_path):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        os.mkdir("out")
        os.symlink(f"{elsewhere}/rows.npy", "out/f.pool.npy")
        extractions.interrupt(*LAYERS, output="out/f.npy")
        extractions.assert_finishes(*LAYERS, done=12, output="out/f.npy")
        assert "rows.npy" in os.listdir(elsewhere) and os.path.islink("out/f.pool.npy")


@each_format
@pytest.mark.parametrize(
    ("data", "pool", "after", "done"),
    [
        ("batch_size: 8", "", 3, 24),
        ("batch_size: 5 multiplicity: 2", "average_batches: 2", 7, 15),
        ("batch_size: 4", "average_batches: 2 average_online: 3", 10, 24),
        ("batch_size: 4 drop_last: true", "average_batches: 2", 10, 40),
    ],
)
def test_a_feature_config(extractions, output, data, pool, after, done):
    extractions.edit("features.pbtxt", "batch_size: 8", data)
    extractions.edit("features.pbtxt", '"pool"', f'"pool" {pool}')
    assert f"{done} of the 43 samples are saved" in extractions.interrupt(*CONFIG, after=after, output=output)
    extractions.assert_finishes(*CONFIG, done=done, output=output)


def test_a_feature_config_with_random_crops_of_images(extractions):
    stream = 'layer_name: "input" data_type: PHOTOS file_pattern: "photos" random_resized_crop: true can_flip: true'
    Path("features.pbtxt").write_text(
        f'output_file: "x" feature {{ layer: "pool" }} input {{ data_config {{ {stream} }} batch_size: 4 }}'
    )
    extractions.interrupt(*CONFIG)
    extractions.assert_finishes(*CONFIG, done=12)
    extractions.interrupt(*CONFIG)
    extractions.draw(extractions.paths[0], 99)
    assert "have changed" in extractions.assert_finishes(*CONFIG, done=0)


@pytest.mark.parametrize("change", ["data", "linked data", "batch size", "averages"])
def test_a_feature_config_starts_again_after_any_change(extractions, change):
    if change == "linked data":
        with h5py.File("link.h5", "w") as file:
            file["images"] = h5py.ExternalLink("data.h5", "images")
        extractions.edit("features.pbtxt", "data.h5", "link.h5")
    extractions.interrupt(*CONFIG)
    if "data" in change:
        extractions.store(images=read("data.h5")["images"] + 1)
    else:
        edit = ("size: 8", "size: 4") if change == "batch size" else ('"pool"', '"pool" average_online: 2')
        extractions.edit("features.pbtxt", *edit)
    assert "Starting again" in extractions.assert_finishes(*CONFIG, done=0)


def test_a_virtual_dataset_is_not_resumed(extractions):
    layout = h5py.VirtualLayout((43, 90), np.float64)
    layout[:] = h5py.VirtualSource("data.h5", "images", (43, 90))
    with h5py.File("virtual.h5", "w") as file:
        file.create_virtual_dataset("images", layout)
    extractions.edit("features.pbtxt", "data.h5", "virtual.h5")
    assert "resume" not in extractions.interrupt(*CONFIG)
    assert not os.listdir("out")


@each_format
def test_an_output_among_the_images(extractions, output):
    output = output.replace("out/", "photos/")
    extractions.interrupt(output=output)
    assert "12 of the 22 images are done" in extractions.go(output=output)
