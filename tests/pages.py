"""Reads the pages that reports write."""

import base64
import io
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import numpy as np
from PIL import Image

from convnet.cli import main


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()
        self.handle_data = self.tree.data

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag in ("img", "link", "meta"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag


def read_page(path):
    """Returns a page's tree, after checking that it needs no script and no other file."""
    parser = _Parser()
    parser.feed(Path(path).read_text("utf-8"))
    page = parser.tree.close()
    for element in page.iter():
        assert element.tag not in ("script", "iframe", "object")
        assert not any(name.startswith("on") for name in element.attrib)
        assert all(element.get(name, "data:").startswith("data:") for name in ("src", "href"))
        assert not any(word in element.get(name, "") for name in ("d", "x", "y") for word in ("nan", "inf"))
    return page


def report(run="runs", device="cpu"):
    assert main(["report", str(run), "--output", "page.html", "--device", device]) == 0
    return read_page("page.html")


def section(page, title):
    (found,) = (element for element in page.iter("section") if element.findtext("h2") == title)
    return found


def text(element):
    return "".join(element.itertext())


def pixels(image, mode="RGB"):
    data = base64.b64decode(image.get("src").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(data)).convert(mode), float)
