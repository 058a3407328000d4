"""Opens a model of any format, and writes it as ONNX."""

from pathlib import Path

from convnet.formats.draft import Imported
from convnet.formats.onnx.export import write_onnx
from convnet.inference.opening import ModelSource
from convnet.support.errors import concerning
from convnet.support.notices import log_progress


def export_model(source: ModelSource, path: Path, layers: str | None = None, overwrite: bool = False) -> None:
    """Writes the model to `path`. Its outputs are the comma-separated `layers`, or else the network's own."""
    export_opened(source, source.open(), path, layers, overwrite)


def export_opened(
    source: ModelSource, opened: Imported, path: Path, layers: str | None = None, overwrite: bool = False
) -> None:
    network, last = opened.network, opened.network.last_output
    if layers is None:
        outputs = {layer.name: layer for layer in [*(other for other in network.outputs if other is not last), last]}
    else:
        with concerning(source.name):
            outputs = network.layers_named(layers)
    if last in outputs.values() and not last.config.class_name:
        source.name_classes(last)
    written = write_onnx(path, opened, outputs, overwrite, source.files(opened))
    origin = f", from {opened.weights.origin}" if opened.weights.origin else ""
    log_progress(f"Wrote {', '.join(outputs)} to {' and '.join(map(str, written))}{origin}.")
