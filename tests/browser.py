"""Loads pages in headless Chromium, and reports what it rendered."""

import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
# It opens only the test's own files, and can resolve no host. Its sandbox cannot start in most containers.
FLAGS = """--headless --no-sandbox --disable-gpu --disable-dev-shm-usage --disable-background-networking
    --allow-file-access-from-files --dump-dom""".split()  # noqa: SIM905
# A report allows no script, so this page measures reports in frames.
MEASURING_PAGE = """<!doctype html><meta charset="utf-8">FRAMES<pre></pre><script>
onload = () => document.querySelector("pre").textContent = JSON.stringify(Array.from(frames, frame => {
  const root = frame.document.documentElement;
  const describe = element => {
    const {x, y, width, height} = element.getBoundingClientRect(), style = frame.getComputedStyle(element);
    return {x, y, width, height, text: element.textContent, alt: element.alt, is_decoded: element.naturalWidth > 0,
            background: style.backgroundColor, stroke: style.stroke};
  };
  const found = SELECTORS.map(selector => [selector, Array.from(root.querySelectorAll(selector), describe)]);
  return {overflow: root.scrollWidth - root.clientWidth, ...Object.fromEntries(found)};
}));
</script>"""


def rendered(page, widths, selectors):
    """Returns, for each width, the page's horizontal `overflow` and the boxes of each CSS selector's elements."""
    if not (browser := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip(f"needs a browser, and none of {', '.join(BROWSERS)} is on the PATH")
    page = Path(page).resolve()
    frames = "".join(f'<iframe src="{page.as_uri()}" width="{width}" height="800"></iframe>' for width in widths)
    measuring = page.with_name("measuring.html")
    measuring.write_text(MEASURING_PAGE.replace("FRAMES", frames).replace("SELECTORS", json.dumps(selectors)))
    options = "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={page.with_name('profile')}"
    result = subprocess.run([browser, *FLAGS, *options, measuring.as_uri()], capture_output=True, timeout=120)
    if b"<pre>" not in result.stdout:  # Ubuntu's is a stub, or a snap that may not read the temporary folder.
        pytest.skip(f"{browser} cannot open a file here: {result.stderr.decode(errors='replace')[-200:]}")
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", result.stdout.decode(), re.DOTALL)[1]))
