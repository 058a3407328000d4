"""Renders an error analysis: the worst mistakes, and the activations of a few samples."""

import numpy as np

from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.reports.error_analysis import ErrorAnalysis, Mistake, Sample, has_tags, shown_layers
from convnet.reports.markup import Content, Markup, note, tag
from convnet.reports.masks import mask_legend, mask_picture
from convnet.reports.pictures import as_square, picture, sample_picture

MAX_CHANNELS, MAX_NUMBERS, MAX_FRAMES = 32, 4, 100
MAX_TAGS, MAX_MASKS = 6, 12


def mistakes_section(network: Network, analysis: ErrorAnalysis) -> Content:
    notes = [*analysis.problems, f"Looked at {analysis.extent}, without augmentation."]
    if all(map(_is_flat, network.inputs)):
        notes.append("The inputs are flat, so the samples have no pictures.")
    parts: list[Content] = [note(" ".join(notes))]
    for layer, worst in analysis.mistakes.items():
        wrong, is_tagged = analysis.wrong[layer], has_tags(layer, analysis.scorers[layer])
        summary = "It has no class labels, so these are the samples with the largest loss."
        if layer.activation == "FRAME_SOFTMAX" and wrong:
            error_rate = f"{wrong / analysis.frames[layer]:.2%}"
            summary = f"Wrong frames: {wrong:,} ({error_rate}). The samples with the largest loss per frame come first."
        elif layer.has_labels and wrong:
            summary = f"Wrong answers: {wrong:,} ({wrong / analysis.seen:.2%}). The most confident come first."
        elif is_tagged and wrong:
            summary = (
                f"Samples with a wrong tag: {wrong:,} ({wrong / analysis.seen:.2%}). The largest loss comes first."
            )
        elif layer.has_labels or is_tagged:
            summary = "No answer is wrong."
        cards: Content
        if layer.has_masks:
            summary, cards = "These samples have the largest loss per pixel.", mask_cards(layer, worst[:MAX_MASKS])
        else:
            cards = tag("div", (_card(layer, mistake, is_tagged) for mistake in worst), class_="samples")
        parts += [tag("h3", layer.name) if len(analysis.mistakes) > 1 else "", tag("p", summary), cards]
    return parts


def mask_cards(layer: Layer, samples: list[Mistake]) -> Content:
    """Renders each sample's input, its predicted mask and its true mask side by side, below a legend."""

    def card(mistake: Mistake) -> Markup:
        (_, loss), sample, target = mistake
        masks = {"predicted": sample.rows[layer], "true": target}
        panels = [*(("input", picture) for picture in _inputs(sample))]
        panels += [(name, mask_picture(layer, mask, f"{name} mask, {sample.place}")) for name, mask in masks.items()]
        row = tag("div", (tag("div", picture, tag("span", name, class_="note")) for name, picture in panels))
        return tag("figure", row, tag("figcaption", f"{sample.place}, loss {loss:.4g}"))

    legend = mask_legend(layer, (mask for own in samples for mask in (own.sample.rows[layer], own.target)))
    return [legend, tag("div", map(card, samples), class_="masks")]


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


def _card(layer: Layer, mistake: Mistake, is_tagged: bool) -> Markup:
    """Renders one mistake, with its inputs, the prediction and the target."""
    (_, loss), sample, target = mistake
    output, pictures = sample.rows[layer], _inputs(sample)
    lines: dict[str, Content]
    if is_by_frame := layer.activation == "FRAME_SOFTMAX":
        predicted = np.where(target < 0, -1, output.reshape(layer.frames, -1).argmax(axis=1))
        lines = {"predicted": _sequence(layer, predicted), "true": _sequence(layer, target)}
    elif layer.has_labels or layer.activation == "SOFTMAX_DIST":
        true = int(target[0] if layer.has_labels else target.argmax())
        lines = {"predicted": _class(layer, output, int(output.argmax())), "true": _class(layer, output, true)}
    elif is_tagged:
        is_predicted, is_true = (output >= 0.5) & (target >= 0), target >= 0.5
        kinds = {"extra": is_predicted & ~is_true, "missed": is_true & ~is_predicted, "right": is_true & is_predicted}
        lines = {kind: _tags(layer, output, is_chosen) for kind, is_chosen in kinds.items() if is_chosen.any()}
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
    score = f"{scores[index]:.1%}" if layer.activation.startswith(("SOFTMAX", "LOGISTIC")) else f"{scores[index]:.3g}"
    return tag("span", tag("b", name), f" {score}")


def _tags(layer: Layer, scores: np.ndarray, is_chosen: np.ndarray) -> Content:
    indices = sorted(np.flatnonzero(is_chosen).tolist(), key=lambda index: -scores[index])
    shown = [[", " * bool(at), _class(layer, scores, index)] for at, index in enumerate(indices[:MAX_TAGS])]
    return [shown, ", …" * (len(indices) > MAX_TAGS)]


def _sequence(layer: Layer, indices: np.ndarray) -> str:
    """Returns the classes of the frames that have a target. Single-character class names are joined into text."""
    names, counted = layer.config.class_name, indices[indices >= 0].astype(int).tolist()
    words = [names[index] if names else str(index) for index in counted[:MAX_FRAMES]]
    text = repr("".join(words)) if names and all(len(name) == 1 for name in names) else " ".join(words)
    return text + " …" * (len(counted) > MAX_FRAMES)


def _numbers(values: np.ndarray) -> str:
    return ", ".join(f"{value:.{3 if abs(value) < 999 else 6}g}" for value in values[:MAX_NUMBERS]) + ", …" * (
        len(values) > MAX_NUMBERS
    )
