"""Checks what a browser renders of a report, on a desktop and on a phone."""

from pathlib import Path

from browser import rendered
from pages import report
from segmentation_data import MODEL, blocks, write_folder

NAMES = ["<script>document.body.remove()</script>", "long" * 40, "<img src=x>"]
CURVES, CELLS, LABELS, MASKS = ".plot path", ".confusion td[title]", ".confusion tbody th", ".masks img"


def test_the_page_fits_and_shows_its_curves_matrix_and_masks(project, rng):
    Path("net.pbtxt").write_text(MODEL.replace("PIXEL_SOFTMAX", f"PIXEL_SOFTMAX class_name: {NAMES}"))
    write_folder("train", [blocks(rng) for _ in range(4)], image="images/{}<i>.png", mask="masks/{}<i>.png")
    project.run("train", "net.pbtxt", "train", "train", "--max-iter", 10)
    report()
    widths = 1200, 360
    views = rendered("page.html", widths, ["img", "script", "h3", ".masks figcaption", CURVES, CELLS, LABELS, MASKS])
    for width, view in zip(widths, views, strict=True):
        assert view["overflow"] == 0 and not view["script"]
        assert all(image["is_decoded"] for image in view["img"])
        assert {"loss", "learning rate", "Confusion matrix"} <= {title["text"] for title in view["h3"]}
        assert sum(path["width"] > 200 and path["stroke"] != "none" for path in view[CURVES]) >= 3
        assert [label["text"][:12] for label in view[LABELS]] == [name[:12] for name in NAMES]
        assert "s00<i>.png" in view[".masks figcaption"][0]["text"]
        assert len(view[CELLS]) >= 3
        for cell in view[CELLS]:
            assert cell["background"] != "rgba(0, 0, 0, 0)" and cell["x"] + cell["width"] < width
        image, predicted, true = view[MASKS][:3]
        assert predicted["alt"].startswith("predicted") and true["alt"].startswith("true")
        assert image["y"] == predicted["y"] == true["y"] and image["x"] < predicted["x"] < true["x"]
        assert true["width"] > 90 and true["x"] + true["width"] < width
