"""Tests VIDEO_RAW and video2hdf5, against all frames decoded in order."""

import contextlib
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from project import read
from stream_kit import extract_input, open_streams, resize, rows_of, stream, write_model

from convnet.cli import main
from convnet.data.video.reader import Video
from convnet.support.errors import ConvnetError

SHAPE = 3, 5, 7
FORMATS = {
    "a.mp4": ("libx264", {"g": "20", "bf": "3"}),
    "open.mkv": ("libx264", {"x264-params": "keyint=20:open-gop=1:bframes=3:b-adapt=0"}),
    "a.avi": ("libx264", {"x264-params": "keyint=20:open-gop=1:bframes=3:b-adapt=0"}),
    "a.h264": ("libx264", {"g": "20"}),
    "a.ts": ("mpeg2video", {"g": "20", "bf": "2"}),
    "a.mpg": ("mpeg1video", {"g": "20", "bf": "2"}),
    "b.avi": ("mpeg4", {"g": "20", "bf": "2"}),
    "a.webm": ("libvpx", {"g": "20"}),
}


@pytest.fixture
def av():
    return pytest.importorskip("av", reason="needs the extra `video`")


def save_video(av, name, count, codec="mpeg4", options=None):
    """Writes a video, and returns its rows. No frame is like another, or like its mirror image."""
    if codec not in av.codecs_available:
        pytest.skip(f"this PyAV has no {codec}")
    y, x = np.mgrid[:32, :48]
    with av.open(name, "w") as container:
        video = container.add_stream(codec, 25, options or {}, width=48, height=32)
        for time in range(count):
            pixels = np.stack([127 + 120 * np.sin((x + time) / 7), 127 + 120 * np.sin((y - time) / 5), x * 3 + time], 2)
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels.astype(np.uint8), "rgb24")))
        container.mux(video.encode())
    with av.open(name) as container:
        frames = [frame.to_ndarray(format="rgb24").transpose(2, 0, 1) for frame in container.decode(video=0)]
    rows = resize(np.concatenate(frames), *SHAPE[1:]).reshape(count, -1)
    assert len(np.unique(rows, axis=0)) == count
    return rows


@pytest.mark.parametrize("name", FORMATS)
def test_frames_come_right_in_any_order(av, rng, name):
    expected = save_video(av, name, 100, *FORMATS[name])
    dataset = open_streams(SHAPE, stream("VIDEO_RAW", name))
    chunks = [np.array([row]) for row in (99, *range(82, 56, -1), 41, 40, 39, 20, 19, 0)]
    chunks += [*rng.integers(100, size=(6, 4)), np.arange(90, 130) % 100, np.array([7, 7, 3, 7])]
    with ThreadPoolExecutor(2) as threads:
        for rows, (values,) in zip(chunks, threads.map(dataset.read, chunks), strict=True):
            assert_array_equal(values, expected[rows])
    dataset.close()
    assert dataset.rows == 100 and dataset.is_decoded


def test_rows_in_order_decode_each_frame_once_and_a_jump_only_a_few(av, monkeypatch):
    save_video(av, "a.mp4", 100, options={"g": "10"})
    dataset, decoded, usual = open_streams(SHAPE, stream("VIDEO_RAW", "a.mp4")), [], Video.frames
    monkeypatch.setattr(Video, "frames", lambda *given: (decoded.append(1) or frame for frame in usual(*given)))
    for rows in np.arange(100).reshape(10, 10):
        dataset.read(rows)
    assert len(decoded) == 100
    dataset.read(np.array([95]))
    dataset.close()
    assert len(decoded) <= 110


def test_a_list_writes_the_boundaries_that_sequences_and_their_labels_follow(av):
    frames = np.concatenate([save_video(av, f"clip {count}.avi", count) for count in (4, 2, 5)])
    Path("videos.txt").write_text("clip 4.avi\nclip 2.avi\nclip 5.avi")
    np.savetxt("labels.txt", np.arange(11) % 3)
    fields = 'is_sequence: true seq_length: 3 boundary_file: "counts.txt"'
    streams = stream("TXT", "labels.txt", f"{fields} pick_first: true", "output")
    for _ in range(2):
        dataset = open_streams((9, 5, 7), streams + stream("VIDEO_RAW", "videos.txt", fields))
        pixels, labels = dataset.read(np.arange(dataset.rows))
        dataset.close()
        assert_array_equal(pixels, [frames[first : first + 3].ravel() for first in (0, 1, 6, 7, 8)])
        assert labels.ravel().tolist() == [0, 1, 0, 1, 2] and Path("counts.txt").read_text() == "4\n2\n5\n"


def test_frames_reach_the_layer(av, device_name):
    expected = save_video(av, "a.avi", 9)
    write_model(SHAPE)
    assert extract_input(stream("VIDEO_RAW", "a.avi"), device_name) == 0
    assert_array_equal(read("features.h5")["input"], expected)


def save_still(av, pixels, matrix=None, name="a.mov"):
    """Saves one frame without loss. `matrix` has the entries a, b, c and d of a display matrix."""
    layout = "rgba" if pixels.shape[2] == 4 else "rgb24"
    with av.open(name, "w") as container:
        video = container.add_stream("png", 25, width=pixels.shape[1], height=pixels.shape[0], pix_fmt=layout)
        if matrix:
            if not hasattr(video, "set_display_matrix"):
                pytest.skip("this PyAV cannot write a display matrix")
            a, b, c, d = (round(65536 * value) for value in matrix)
            video.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        container.mux([*video.encode(av.VideoFrame.from_ndarray(pixels, layout)), *video.encode()])


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((1, 0, 0, 1), lambda x: x),
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((-1, 0, 0, -1), lambda x: np.rot90(x, 2)),
        ((0, 1, -1, 0), lambda x: np.rot90(x, -1)),  # a phone that is held upright
        ((0, -1, 1, 0), np.rot90),
        ((0, 1, 1, 0), lambda x: x.swapaxes(0, 1)),
        ((0, -2, -2, 0), lambda x: np.rot90(x, 2).swapaxes(0, 1)),
    ],
)
def test_the_display_matrix_rotates_and_mirrors(av, rng, matrix, shown):
    save_still(av, pixels := rng.integers(256, size=(4, 6, 3), dtype=np.uint8), matrix)
    expected = shown(pixels).transpose(2, 0, 1)
    assert_array_equal(rows_of(expected.shape, "VIDEO_RAW", "a.mov")[0], expected)


def test_the_display_matrix_may_have_any_angle(av):
    pixels = np.zeros((30, 30, 3), np.uint8)
    pixels[12:18, 22:] = 255  # at three o'clock
    save_still(av, pixels, (0.7071, 0.7071, -0.7071, 0.7071))
    assert rows_of((1, 30, 30), "VIDEO_RAW", "a.mov")[0, 0, [22, 7, 15], [22, 22, 26]].tolist() == [255, 0, 0]


def test_transparent_frames_are_composited_on_white(av):
    save_still(av, np.array([[[0, 0, 0, 0], [10, 20, 30, 255]]], np.uint8))
    assert rows_of((3, 1, 2), "VIDEO_RAW", "a.mov").ravel().tolist() == [255, 10, 255, 20, 255, 30]


@pytest.mark.parametrize("name", ["a.avi", "a.mkv", "a.mp4"])
@pytest.mark.parametrize("fields", ["", "is_sequence: true seq_length: 2"])
def test_cached_counts_are_checked_before_any_frame_is_used(av, monkeypatch, name, fields):
    streams, shape = stream("VIDEO_RAW", name, f'boundary_file: "counts.txt" {fields}'), (6 if fields else 3, 5, 7)
    save_video(av, name, 6)
    open_streams(shape, streams).close()
    with monkeypatch.context() as patch:
        patch.setattr(Video, "frames", None)  # A correct count needs no decoding.
        open_streams(shape, streams).close()
    for count in (4, 9):
        save_video(av, name, count)
        with pytest.raises(ConvnetError, match=rf"has {count} frames, but counts\.txt says 6; remove"):
            open_streams(shape, streams)


def test_a_cache_for_other_videos_is_refused(av):
    save_video(av, "a.avi", 6)
    Path("counts.txt").write_text("3\n3")
    with pytest.raises(ConvnetError, match="has 2 counts"):
        rows_of(SHAPE, "VIDEO_RAW", "a.avi", 'boundary_file: "counts.txt"')
    Path("counts.txt").write_text("6\n3")
    with pytest.raises(ConvnetError, match="remove that file if the videos have changed"):
        rows_of(SHAPE, "VIDEO_RAW", "a.avi", 'boundary_file: "counts.txt" is_sequence: true seq_length: 1')


@pytest.mark.parametrize(("count", "words"), [(4, "has 4 frames, but it had 6"), (9, "has more frames, but it had 6")])
def test_a_video_that_changes_during_a_run_is_an_error(av, count, words):
    save_video(av, "a.avi", 6)
    with contextlib.closing(open_streams(SHAPE, stream("VIDEO_RAW", "a.avi"))) as dataset:
        save_video(av, "a.avi", count)
        with pytest.raises(ConvnetError, match=words):
            dataset.read(np.arange(6))


@pytest.mark.parametrize("is_packed", [False, True])
def test_sequences_and_their_labels_stay_within_each_video(av, is_packed):
    frames = np.concatenate([save_video(av, f"{count}.avi", count) for count in (4, 2, 5)])
    Path("videos.txt").write_text("4.avi\n2.avi\n5.avi")
    np.savetxt("labels.txt", np.arange(11) % 3)
    fields = "is_sequence: true seq_length: 3"
    videos = stream("VIDEO_RAW", "videos.txt", fields)
    if is_packed:
        assert main(["video2hdf5", "-i=videos.txt", "-o=out.h5", "-w=7", "-h=5"]) == 0
        videos = stream("HDF5", "out.h5", f'dataset_name: "data" {fields}')
    labels = stream("TXT", "labels.txt", f"{fields} pick_first: true", "output")
    with contextlib.closing(open_streams((9, 5, 7), labels + videos)) as dataset:
        pixels, targets = dataset.read(np.arange(dataset.rows))
    assert_array_equal(pixels, [frames[first : first + 3].ravel() for first in (0, 1, 6, 7, 8)])
    assert targets.ravel().tolist() == [0, 1, 0, 1, 2]


def test_a_boundary_file_may_divide_videos_but_not_join_them(av):
    frames = np.concatenate([save_video(av, f"{count}.avi", count) for count in (4, 5)])
    Path("videos.txt").write_text("4.avi\n5.avi")
    fields = 'is_sequence: true seq_length: 3 boundary_file: "clips.txt"'
    Path("clips.txt").write_text("4\n2\n3")
    expected = [frames[first : first + 3].ravel() for first in (0, 1, 6)]
    assert_array_equal(rows_of((9, 5, 7), "VIDEO_RAW", "videos.txt", fields).reshape(3, -1), expected)
    for clips in ("9", "3\n3\n3"):
        Path("clips.txt").write_text(clips)
        with pytest.raises(ConvnetError, match=r"from one video of 'videos\.txt' into the next, after frame 4"):
            rows_of((9, 5, 7), "VIDEO_RAW", "videos.txt", fields)


def test_a_tiny_video_that_claims_huge_frames_is_refused(av):
    Path("a.y4m").write_bytes(b"YUV4MPEG2 W16000 H16000 F25:1 C420\nFRAME\n" + bytes(99))
    with pytest.raises(ConvnetError, match="more pixels than the limit of 35,651,584"):
        rows_of(SHAPE, "VIDEO_RAW", "a.y4m")


def test_a_tiny_video_that_claims_many_frames_is_refused(av):
    save_video(av, "a.mp4", 3)
    data = bytearray(Path("a.mp4").read_bytes())
    struct.pack_into(">II", data, data.index(b"stsz") + 8, 1, 5_000_000)
    Path("a.mp4").write_bytes(data)
    with pytest.raises(ConvnetError, match="claims 5,000,000 frames"):
        rows_of(SHAPE, "VIDEO_RAW", "a.mp4")


def test_an_old_pyav_is_refused(av, monkeypatch):
    save_video(av, "a.avi", 2)
    monkeypatch.setattr(av, "__version__", "16.1.0")
    with pytest.raises(ConvnetError, match="needs PyAV 17 or later"):
        rows_of(SHAPE, "VIDEO_RAW", "a.avi")


def test_video2hdf5_writes_a_row_for_each_frame(av, monkeypatch):
    monkeypatch.setattr("convnet.toronto.video2hdf5.SLAB_BYTES", 400)
    expected = np.concatenate([save_video(av, f"{count}.avi", count) for count in (7, 3)])
    Path("videos.txt").write_text("7.avi 3.avi")
    assert main(["video2hdf5", "-i=videos.txt", "-o=out.h5", "-w=7", "-h=5"]) == 0
    assert_array_equal(read("out.h5")["data"], expected)
    assert read("out.h5")["data"].dtype == np.uint8 and main(["video2hdf5", "-i=videos.txt", "-o=3.avi"]) == 1


@pytest.mark.parametrize("content", [b"", b"no video", None])
def test_what_is_no_video_is_named(av, capsys, content):
    if content is not None:
        Path("a.mp4").write_bytes(content)
    assert main(["video2hdf5", "-i=a.mp4", "-o=out.h5"]) == 1
    assert "a.mp4" in capsys.readouterr().err and not list(Path().glob("out.h5*"))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    Path("a.mp4").write_bytes(b"video")
    with pytest.raises(ConvnetError, match="extra `video`"):
        rows_of(SHAPE, "VIDEO_RAW", "a.mp4")


def test_tags_that_are_not_utf8_do_no_harm(av):
    save_video(av, "a.avi", 3)
    Path("a.avi").write_bytes((data := Path("a.avi").read_bytes()).replace(b"Lavf", b"L\xe4\xff\xe9"))
    assert b"Lavf" in data and main(["video2hdf5", "-i=a.avi", "-o=out.h5", "-w=7", "-h=5"]) == 0
    assert len(read("out.h5")["data"]) == 3
