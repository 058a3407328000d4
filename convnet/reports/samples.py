"""Shows what a survey found: the worst mistakes, and the activations of a few cases."""

import numpy as np

from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.reports.error_analysis import Case, Mistake, Survey, shown_layers
from convnet.reports.markup import Content, Markup, note, tag
from convnet.reports.pictures import as_square, case_picture, picture

MOST_CHANNELS, MOST_NUMBERS, MOST_FRAMES = 32, 4, 100


def mistakes_section(network: Network, found: Survey) -> Content:
    seen = "all" if found.seen == found.total else f"{found.seen:,} of the"
    remarks = [*found.problems, f"Looked at {seen} {found.total:,} {found.kind} cases, without augmentation."]
    if all(map(_is_flat, network.inputs)):
        remarks.append("The inputs are flat, so the cases have no pictures.")
    parts: list[Content] = [note(" ".join(remarks))]
    for layer, worst in found.mistakes.items():
        wrong, summary = found.wrong[layer], "It has no class labels, so these are the cases with the largest loss."
        if layer.activation == "FRAME_SOFTMAX" and wrong:
            share = f"{wrong / found.frames[layer]:.2%}"
            summary = f"Wrong frames: {wrong:,} ({share}). The cases with the largest loss per frame come first."
        elif layer.has_labels:
            share = f"{wrong / found.seen:.2%}" if wrong else ""
            summary = (
                f"Wrong answers: {wrong:,} ({share}). The most confident come first." if wrong else "None is wrong."
            )
        cards = tag("div", (_card(layer, mistake) for mistake in worst), class_="cases")
        parts += [tag("h3", layer.name) if len(found.mistakes) > 1 else "", tag("p", summary), cards]
    return parts


def activations_section(network: Network, found: Survey) -> Content:
    remark = f"Of {found.kind} cases; a row of channels starts with its input. Each picture has its own scale."
    parts: list[Content] = [note(remark)]
    for layer in shown_layers(network):
        channels = layer.shape.channels
        is_cut = channels > MOST_CHANNELS and not layer.is_input and not _is_flat(layer)
        parts.append(tag("h3", layer.name + f", the first {MOST_CHANNELS} of {channels:,} channels" * is_cut))
        cases = [case for case in found.samples if layer in case.rows]
        if layer.is_input or _is_flat(layer):
            parts.append(tag("div", (_whole(layer, case) for case in cases), class_="tiles large"))
        else:
            parts += [
                [note(case.place), tag("div", _inputs(case), _maps(layer, case), class_="tiles")] for case in cases
            ]
    return parts


def _is_flat(layer: Layer) -> bool:
    return layer.shape[:2] == (1, 1)


def _inputs(case: Case) -> list[Markup]:
    pictured = (layer for layer in case.rows if layer.is_input and not _is_flat(layer))
    return [case_picture(layer, case.rows[layer], f"{layer.name}, {case.place}") for layer in pictured]


def _whole(layer: Layer, case: Case) -> Markup:
    row = case.rows[layer]
    if layer.config.one_hot:
        return tag("p", _sequence(layer, row))
    if _is_flat(layer):
        return picture(as_square(row), f"the units for {case.place}, row by row")
    return case_picture(layer, row, case.place)


def _maps(layer: Layer, case: Case) -> Content:
    maps = case.rows[layer].reshape(-1, 1, *layer.shape[:2], 1)[:MOST_CHANNELS]
    return (picture(plane, f"channel {index}") for index, plane in enumerate(maps))


def _card(layer: Layer, mistake: Mistake) -> Markup:
    (_, loss), case, target = mistake
    answer, pictures = case.rows[layer], _inputs(case)
    lines: dict[str, str]
    if is_by_frame := layer.activation == "FRAME_SOFTMAX":
        predicted = np.where(target < 0, -1, answer.reshape(layer.frames, -1).argmax(axis=1))
        lines = {"predicted": _sequence(layer, predicted), "true": _sequence(layer, target)}
    elif layer.has_labels or layer.activation == "SOFTMAX_DIST":
        true = int(target[0] if layer.has_labels else target.argmax())
        lines = {"predicted": _class(layer, answer, int(answer.argmax())), "true": _class(layer, answer, true)}
    elif _is_flat(layer):
        lines = {"output": _numbers(answer), "target": _numbers(target)}
    else:
        pictures += [case_picture(layer, answer, "output"), case_picture(layer, target, "target")]
        lines = {"pictures": "input, " * (len(pictures) > 2) + "output, target"}
    if is_by_frame or not layer.has_labels:
        lines["loss"] = f"{loss:.4g}"
    caption = (tag("div", tag("span", f"{name} ", class_="note"), value) for name, value in lines.items())
    return tag("figure", pictures, tag("figcaption", caption, tag("div", case.place, class_="note")))


def _class(layer: Layer, scores: np.ndarray, index: int) -> Markup:
    name = layer.config.class_name[index] if layer.config.class_name else f"class {index}"
    score = f"{scores[index]:.1%}" if layer.activation.startswith("SOFTMAX") else f"{scores[index]:.3g}"
    return tag("span", tag("b", name), f" {score}")


def _sequence(layer: Layer, indices: np.ndarray) -> str:
    """Of the frames that count. Characters make a text."""
    names, counted = layer.config.class_name, indices[indices >= 0].astype(int).tolist()
    words = [names[index] if names else str(index) for index in counted[:MOST_FRAMES]]
    text = repr("".join(words)) if names and all(len(name) == 1 for name in names) else " ".join(words)
    return text + " …" * (len(counted) > MOST_FRAMES)


def _numbers(values: np.ndarray) -> str:
    return ", ".join(f"{value:.3g}" for value in values[:MOST_NUMBERS]) + ", …" * (len(values) > MOST_NUMBERS)
