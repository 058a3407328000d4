"""Renders an error analysis: the worst mistakes, and the activations of a few samples."""

import numpy as np

from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.reports.error_analysis import ErrorAnalysis, Mistake, Sample, shown_layers
from convnet.reports.markup import Content, Markup, note, tag
from convnet.reports.pictures import as_square, picture, sample_picture

MAX_CHANNELS, MAX_NUMBERS, MAX_FRAMES = 32, 4, 100


def mistakes_section(network: Network, analysis: ErrorAnalysis) -> Content:
    seen = "all" if analysis.seen == analysis.total else f"{analysis.seen:,} of the"
    notes = [*analysis.problems, f"Looked at {seen} {analysis.total:,} {analysis.kind} samples, without augmentation."]
    if all(map(_is_flat, network.inputs)):
        notes.append("The inputs are flat, so the samples have no pictures.")
    parts: list[Content] = [note(" ".join(notes))]
    for layer, worst in analysis.mistakes.items():
        wrong = analysis.wrong[layer]
        summary = "It has no class labels, so these are the samples with the largest loss."
        if layer.activation == "FRAME_SOFTMAX" and wrong:
            error_rate = f"{wrong / analysis.frames[layer]:.2%}"
            summary = f"Wrong frames: {wrong:,} ({error_rate}). The samples with the largest loss per frame come first."
        elif layer.has_labels and wrong:
            summary = f"Wrong answers: {wrong:,} ({wrong / analysis.seen:.2%}). The most confident come first."
        elif layer.has_labels:
            summary = "No answer is wrong."
        cards = tag("div", (_card(layer, mistake) for mistake in worst), class_="samples")
        parts += [tag("h3", layer.name) if len(analysis.mistakes) > 1 else "", tag("p", summary), cards]
    return parts


def activations_section(network: Network, analysis: ErrorAnalysis) -> Content:
    intro = f"These are {analysis.kind} samples. A row starts with the input, and each picture has its own scale."
    parts: list[Content] = [note(intro)]
    for layer in shown_layers(network):
        channels = layer.shape.channels
        is_truncated = channels > MAX_CHANNELS and not layer.is_input and not _is_flat(layer)
        parts.append(tag("h3", layer.name + f", the first {MAX_CHANNELS} of {channels:,} channels" * is_truncated))
        samples = [sample for sample in analysis.samples if layer in sample.rows]
        if layer.is_input or _is_flat(layer):
            parts.append(tag("div", (_layer_picture(layer, sample) for sample in samples), class_="tiles large"))
        else:
            parts += [
                [note(sample.place), tag("div", _inputs(sample), _feature_maps(layer, sample), class_="tiles")]
                for sample in samples
            ]
    return parts


def _is_flat(layer: Layer) -> bool:
    return layer.shape[:2] == (1, 1)


def _inputs(sample: Sample) -> list[Markup]:
    pictured = (layer for layer in sample.rows if layer.is_input and not _is_flat(layer))
    return [sample_picture(layer, sample.rows[layer], f"{layer.name}, {sample.place}") for layer in pictured]


def _layer_picture(layer: Layer, sample: Sample) -> Markup:
    """Renders all of a layer's values for one sample."""
    row = sample.rows[layer]
    if layer.config.one_hot:
        return tag("p", _sequence(layer, row))
    if _is_flat(layer):
        return picture(as_square(row), f"the units for {sample.place}, row by row")
    return sample_picture(layer, row, sample.place)


def _feature_maps(layer: Layer, sample: Sample) -> Content:
    maps = sample.rows[layer].reshape(-1, 1, *layer.shape[:2], 1)[:MAX_CHANNELS]
    return (picture(plane, f"channel {index}") for index, plane in enumerate(maps))


def _card(layer: Layer, mistake: Mistake) -> Markup:
    """Renders one mistake, with its inputs, the prediction and the target."""
    (_, loss), sample, target = mistake
    output, pictures = sample.rows[layer], _inputs(sample)
    lines: dict[str, str]
    if is_by_frame := layer.activation == "FRAME_SOFTMAX":
        predicted = np.where(target < 0, -1, output.reshape(layer.frames, -1).argmax(axis=1))
        lines = {"predicted": _sequence(layer, predicted), "true": _sequence(layer, target)}
    elif layer.has_labels or layer.activation == "SOFTMAX_DIST":
        true = int(target[0] if layer.has_labels else target.argmax())
        lines = {"predicted": _class(layer, output, int(output.argmax())), "true": _class(layer, output, true)}
    elif _is_flat(layer):
        lines = {"output": _numbers(output), "target": _numbers(target)}
    else:
        pictures += [sample_picture(layer, output, "output"), sample_picture(layer, target, "target")]
        lines = {"pictures": "input, " * (len(pictures) > 2) + "output, target"}
    if is_by_frame or not layer.has_labels:
        lines["loss"] = f"{loss:.4g}"
    caption = (tag("div", tag("span", f"{name} ", class_="note"), value) for name, value in lines.items())
    return tag("figure", pictures, tag("figcaption", caption, tag("div", sample.place, class_="note")))


def _class(layer: Layer, scores: np.ndarray, index: int) -> Markup:
    name = layer.config.class_name[index] if layer.config.class_name else f"class {index}"
    score = f"{scores[index]:.1%}" if layer.activation.startswith("SOFTMAX") else f"{scores[index]:.3g}"
    return tag("span", tag("b", name), f" {score}")


def _sequence(layer: Layer, indices: np.ndarray) -> str:
    """Returns the classes of the frames that have a target. Single-character class names are joined into text."""
    names, counted = layer.config.class_name, indices[indices >= 0].astype(int).tolist()
    words = [names[index] if names else str(index) for index in counted[:MAX_FRAMES]]
    text = repr("".join(words)) if names and all(len(name) == 1 for name in names) else " ".join(words)
    return text + " …" * (len(counted) > MAX_FRAMES)


def _numbers(values: np.ndarray) -> str:
    return ", ".join(f"{value:.3g}" for value in values[:MAX_NUMBERS]) + ", …" * (len(values) > MAX_NUMBERS)
