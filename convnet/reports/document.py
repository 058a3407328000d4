"""Wraps a page's content in an HTML document with its style sheet, and writes it."""

from pathlib import Path

from convnet.reports.markup import Content, Markup, tag
from convnet.support.errors import ConvnetError
from convnet.support.overwrite_guard import Inputs, OverwriteGuard

DOCTYPE = "<!doctype html>"
RELOAD_SECONDS = 5
STYLE = Markup("""
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1b1f24; --faint: #59626e; --rule: #dde1e6;
  --tint: #e8f0fb; --s0: #2563c9; --s1: #c2570c }
@media (prefers-color-scheme: dark) {
  :root { --page: #111418; --card: #1b1f25; --ink: #e6e9ed; --faint: #9ca6b3; --rule: #333a44; --tint: #1e2f4a;
    --s0: #6ea8fe; --s1: #f7a35c } }
* { box-sizing: border-box }
body { margin: 0 auto; max-width: 1180px; padding: 16px; background: var(--page); color: var(--ink);
  font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 8px 0 0; font-size: 28px } h2 { margin: 0 0 8px; font-size: 19px }
h3 { margin: 14px 0 6px; font-size: 15px } p { margin: 6px 0 } figure { margin: 0; min-width: 0 }
section { margin-top: 16px; padding: 16px; background: var(--card); border: 1px solid var(--rule); border-radius: 8px }
.note, dt { color: var(--faint) }
dl { margin: 0 } dd { margin: 0 }
.headlines { display: flex; flex-wrap: wrap; gap: 8px 36px; margin-bottom: 12px }
.headlines dd { font-size: 26px; font-weight: 600 }
.facts { display: grid; grid-template-columns: max-content 1fr; gap: 2px 16px }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 340px), 1fr)); gap: 0 24px }
.plot { padding: 14px 16px 40px 54px }
.plot svg { display: block; overflow: visible } .plot text { fill: var(--faint); font-size: 12px }
.plot line { stroke: var(--rule) }
.plot path { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-linejoin: round; stroke-linecap: round;
  vector-effect: non-scaling-stroke }
.plot .range { fill: currentColor; stroke: none; opacity: .16 } .plot .dots { stroke-width: 6 }
.plot .cloud { opacity: .55 } .plot .diagonal { stroke: var(--faint); stroke-width: 1; stroke-dasharray: 4 3 }
.legend { display: flex; flex-wrap: wrap; gap: 0 20px; font-size: 14px }
.legend i { display: inline-block; width: 16px; margin-right: 6px; vertical-align: middle; border-top: 3px solid }
.s0 { color: var(--s0) } .s1 { color: var(--s1) }
img { display: block; image-rendering: pixelated; object-fit: contain } img.smooth { image-rendering: auto }
.tiles { display: grid; grid-template-columns: repeat(auto-fill, minmax(var(--side, 44px), 1fr)); gap: 8px;
  margin-bottom: 10px }
.tiles.large { --side: 104px } .large img { padding: 4px; background: var(--tint); border: 1px solid var(--rule) }
.tiles img { width: 100%; max-height: 240px }
.samples { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(170px, 46%), 1fr)); gap: 14px 10px;
  font-size: 13px }
.samples img { width: 100%; max-height: 180px; margin-bottom: 4px }
.samples figure { border-top: 1px solid var(--rule) }
.masks { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 440px), 1fr)); gap: 14px 24px;
  font-size: 13px }
.masks figure > div { display: flex; gap: 4px } .masks figure > div > div { flex: 1; min-width: 0 }
.masks img { width: 100%; max-height: 260px }
.swatches { margin: 6px 0 10px } .swatches i { width: 12px; height: 12px; border: 1px solid var(--faint) }
.wide { overflow-x: auto }
.beside { display: flex; flex-wrap: wrap; gap: 0 48px } .beside > div { max-width: 100% }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: 2px 8px; border-bottom: 1px solid var(--rule) } th { color: var(--faint); font-weight: 400 }
td:first-child { max-width: 45vw; overflow: hidden; text-overflow: ellipsis }
.confusion { font-size: 13px } .confusion th { padding: 4px 6px; border: 0; color: var(--ink) }
.confusion td { min-width: 32px; padding: 4px; border: 1px solid var(--rule); text-align: center }
.confusion span { display: block; max-inline-size: min(14em, 30vw); overflow: hidden; text-overflow: ellipsis }
.confusion thead th { vertical-align: bottom }
.confusion thead span { margin: auto; writing-mode: vertical-rl; rotate: 180deg }
.confusion th:first-child { position: sticky; left: 0; z-index: 1; background: var(--card); text-align: right }
.overview { display: flex; flex-wrap: wrap; gap: 0 24px } .overview figure { width: 400px }
.overview img { width: 100%; border: 1px solid var(--rule) }
.network { overflow-x: auto; animation: start-in-the-middle 2s }
@keyframes start-in-the-middle { from, to { scroll-snap-type: x mandatory } }
.network > div { position: relative; margin: auto } .network svg { display: block; width: 100% }
.network i { position: absolute; left: 50%; width: 1px; height: 1px; scroll-snap-align: center }
.network text { font: 12px ui-monospace, Menlo, Consolas, monospace; text-anchor: middle; fill: var(--faint) }
.network .name { font-weight: 700; fill: var(--ink) }
.network rect { fill: var(--card) } .network .layer rect { fill: var(--page); stroke: var(--faint) }
.network .end rect { fill: var(--tint); stroke: var(--s0) }
.network path { fill: none; stroke: var(--faint); stroke-width: 1.2 } .network marker path { fill: var(--faint) }
.network .wire { marker-end: url(#arrow) } .network .tied { stroke-dasharray: 4 3 }
@media (max-width: 520px) {
  body { padding: 8px; font-size: 14px } section { padding: 12px; margin-top: 10px } .headlines { gap: 8px 20px }
  table, .confusion { font-size: 11px } th, td { padding: 2px 4px } td:first-child { max-width: 28vw }
  .confusion th, .confusion td { min-width: 22px; padding: 3px 2px } .confusion span { max-inline-size: 20vw }
  .facts { grid-template-columns: 5.5em 1fr; gap: 4px 10px } }
""")


def write_page(guard: OverwriteGuard, title: str, content: Content, reloads: bool = False) -> None:
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", http_equiv="refresh", content=RELOAD_SECONDS) if reloads else "",
        tag("link", rel="icon", href="data:,"),
        tag("title", title),
        tag("style", STYLE),
    ]
    page = DOCTYPE + tag("html", tag("head", head), tag("body", tag("h1", title), content), lang="en")
    with guard.replacing() as (file,):
        file.write(page.encode(errors="replace"))  # A file name need not be UTF-8.


def page_guard(command: str, path: Path, overwrite: bool = False, inputs: Inputs = ()) -> OverwriteGuard:
    """Checks that `command` may write a page to `path`, and returns the guard for `write_page`."""
    if path.suffix.lower() in (".png", ".jpg", ".pdf", ".svg"):
        raise ConvnetError(f"the output {path} would be a web page; name a file that ends in .html.")
    return OverwriteGuard(command, [path], overwrite, inputs)
