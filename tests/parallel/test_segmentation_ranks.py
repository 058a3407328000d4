import re
from pathlib import Path

from jobs import assert_alike, take_run
from segmentation_data import MODEL, blocks, write_folder


def test_ranks_crop_and_score_masks_as_one_process_does(project, jobs, rng):
    Path("net.pbtxt").write_text(MODEL.replace("max_iter: 40", "max_iter: 10"))
    masks = [blocks(rng, 20, 30, 1 + number % 3) for number in range(9)]
    for number, mask in enumerate(masks):
        mask[: 2 * number] = 255
    write_folder("data", masks)
    streams = 'data_config { layer_name: "output" data_type: MASKS file_pattern: "data" } '
    streams += 'data_config { layer_name: "input" data_type: PHOTOS file_pattern: "data" '
    Path("train.pbtxt").write_text(streams + "random_resized_crop: true can_flip: true } randomize_gpu: true")
    Path("valid.pbtxt").write_text(streams + "}")
    printed, together = jobs.train(2, "--batch-size", 2), take_run(project)
    (expected,) = re.findall(r"valid +(loss \S+ +mean IoU \S+)", project.train("--batch-size", 4))
    assert expected in printed
    assert_alike(take_run(project), together)
