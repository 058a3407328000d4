"""With `display: true`, a page follows the run."""

import types
from pathlib import Path

import pytest
from pages import read_page, report, section, text
from project import assert_same, read

from convnet.reports import page
from convnet.training import live_report


@pytest.fixture
def displayed(project):
    project.edit("net.pbtxt", "seed: 3", "seed: 3 display: true display_after: 1")
    project.edit("net.pbtxt", 'name: "conv"', 'name: "conv" display: true')
    for name in ("input", "output"):
        project.edit("net.pbtxt", f'name: "{name}"', f'name: "{name}" display: true')
    project.edit("train.pbtxt", '"images"', '"images" can_flip: true')
    return project


@pytest.fixture
def eager(monkeypatch):
    """Makes every refresh do all its work."""
    for name, value in {"PAGE_FRACTION": 1e12, "SURVEY_FRACTION": 1e12, "MIN_PAUSE": 0}.items():
        monkeypatch.setattr(live_report, name, value)


def reloads(tree):
    return any(meta.get("http-equiv") == "refresh" for meta in tree.iter("meta"))


def test_the_page_follows_the_run_and_changes_no_bit_of_it(displayed, eager, monkeypatch, device_name):
    displayed.edit("net.pbtxt", "display_after: 1", "display_after: 10")
    pages, refresh = [], live_report.LiveReport.refresh

    def refresh_and_read(self, step, final=False):
        refresh(self, step, final)
        pages.append(read_page(self.path))

    monkeypatch.setattr(live_report.LiveReport, "refresh", refresh_and_read)
    assert "warning" not in displayed.train("--deterministic", device=device_name)
    assert [*map(reloads, pages)] == [True, True, False]
    for tree, step in zip(pages, (10, 20, 20), strict=True):
        assert f"{step} of 20" in text(tree) and f"weights of step {step}." in text(section(tree, "Activations"))
    afterwards = report(device=device_name)
    for title in ("Filters", "Worst mistakes", "Activations"):
        shown, saved = (
            [image.attrib for image in section(tree, title).iter("img")] for tree in (pages[-1], afterwards)
        )
        assert shown == saved

    watched, scores = read(displayed.newest()), displayed.newest("_valid.log").read_text()
    displayed.edit("net.pbtxt", "display: true", "")
    displayed.train("--deterministic", device=device_name)
    unwatched = read(displayed.newest())
    assert_same(watched, unwatched)
    assert displayed.newest("_valid.log").read_text() == scores and len(pages) == 3


def test_refreshing_at_every_step_takes_a_few_percent(displayed, monkeypatch):
    """Uses a clock that a step moves by 2 s, a page by 0.2 s, and a survey by 0.3 s more than it is given."""
    seconds, refresh = {"training": 0.0, "page": 0.0, "survey": 0.0}, live_report.LiveReport.refresh

    def spend(kind, amount):
        seconds[kind] += amount

    def step_and_refresh(self, step, final=False):
        seconds["training"] = 2 * step
        refresh(self, step, final)

    monkeypatch.setattr(live_report, "time", types.SimpleNamespace(monotonic=lambda: sum(seconds.values())))
    monkeypatch.setattr(live_report.LiveReport, "refresh", step_and_refresh)
    monkeypatch.setattr(page.Page, "write", lambda *_, **__: spend("page", 0.2))
    monkeypatch.setattr(page.Page, "put_samples", lambda _, __, ___, given, when: spend("survey", given + 0.3))
    displayed.edit("net.pbtxt", "print_after: 5 validate_after: 5", "print_after: 1")
    displayed.train("--max-iter", 300)
    assert 0.01 < seconds["page"] / seconds["training"] < 0.02
    assert 0.01 < seconds["survey"] / seconds["training"] < 0.02


def test_a_page_that_cannot_be_written_is_one_warning(displayed, eager, monkeypatch):
    begin = live_report.LiveReport.__init__

    def begin_and_block(self, trainer, files):
        begin(self, trainer, files)
        self.path.mkdir()

    monkeypatch.setattr(live_report.LiveReport, "__init__", begin_and_block)
    printed = displayed.train("--max-iter", 5)
    assert printed.count("warning") == 1 and "training continues" in printed and "Saved step 5" in printed


def test_a_run_that_diverges_leaves_a_last_page_that_says_so(displayed):
    displayed.edit("net.pbtxt", "epsilon: 0.05 final", "epsilon: 1e30 final")
    displayed.train(status=1)
    tree = read_page(next(Path("runs").glob("*.html")))
    assert not reloads(tree) and "not finite" in text(section(tree, "Worst mistakes"))
