"""VIDEO_RAW and video2hdf5, against all frames decoded in order."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from project import read
from stream_kit import extract_input, open_streams, resize, rows_of, stream, write_model

from convnet.cli import main
from convnet.data.video_files import Video
from convnet.errors import ConvnetError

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
    """Returns its rows. No frame is like another, or like its mirror image."""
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


def test_a_phones_video_is_turned_upright(av):
    pixels = np.zeros((32, 48, 3), np.uint8)
    pixels[:16, :24] = 255
    with av.open("a.mp4", "w") as container:
        video = container.add_stream("mpeg4", 25, width=48, height=32)
        if not hasattr(video, "set_display_rotation"):
            pytest.skip("this PyAV cannot write a rotation")
        video.set_display_rotation(-90)
        container.mux([*video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")), *video.encode()])
    assert (rows_of((1, 2, 2), "VIDEO_RAW", "a.mp4") > 128).tolist() == [[[[False, True], [False, False]]]]


def test_stale_counts_are_reported(av, capsys):
    save_video(av, "a.avi", 6)
    for counts, message in (("7", r"has 6 frames, but counts\.txt says 7"), ("3\n3", "has 2 counts")):
        Path("counts.txt").write_text(counts)
        with pytest.raises(ConvnetError, match=message):
            rows_of(SHAPE, "VIDEO_RAW", "a.avi", 'boundary_file: "counts.txt"')
    Path("counts.txt").write_text("5")
    assert len(rows_of(SHAPE, "VIDEO_RAW", "a.avi", 'boundary_file: "counts.txt"')) == 5
    assert "has more frames" in capsys.readouterr().err


def test_video2hdf5_writes_a_row_for_each_frame(av, monkeypatch):
    monkeypatch.setattr("convnet.tools.video2hdf5.SLAB_BYTES", 400)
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
