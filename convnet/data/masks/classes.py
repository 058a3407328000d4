"""Decides which class each value of a mask stands for.

A class that neither is an index nor has a name in a file is named after its value, as in "128" or "#804000". A model
keeps those names, so that all later data is read alike, whichever of the classes it has.
"""

import itertools
import re
from collections.abc import Collection, Sequence

from convnet.data.masks.names import legend_of
from convnet.data.masks.reading import COLOR, WHITE
from convnet.data.masks.survey import Values
from convnet.formats.pbtxt.layer import Layer
from convnet.support.errors import ConvnetError
from cudamat.ops.pixel_loss import IGNORED, MAX_CLASSES

BINARY_NAMES = ["background", "foreground"]
MIN_LEVEL_GAP = 16  # Values that all lie this far apart are gray levels, which were chosen to be visible.
GRAY = 0x010101


def classes_in(values: Values) -> list[str]:
    """Returns the names of the classes that a new model needs for these masks."""
    codes = sorted(values.examples)
    if len(codes) > MAX_CLASSES + 1 or (len(codes) < 2 and not legend_of(values)):
        remedy = "they need a background and a class" if len(codes) < 2 else "give each class one value"
        raise ConvnetError(f"the masks of '{values.origin}' have {_counted(codes)}; {remedy}.")
    if legend := legend_of(values):
        is_only_foreground = len(legend.names) == 1 and not legend.codes
        names = BINARY_NAMES[:1] * is_only_foreground + legend.names
        class_indices(values, names, len(names), legend.path)
        return names
    if codes == [0, WHITE]:
        return list(BINARY_NAMES)
    if codes[-1] >= COLOR:
        return [_color_name(code) for code in codes]
    return [str(code) for code in _levels(codes) or range(max(code for code in codes if code != IGNORED) + 1)]


def indices_for(layer: Layer, values: Values, is_for_training: bool) -> dict[int, int]:
    """Returns each value's class. In training, a layer without class names gets those of the data, if they fit."""
    codes, names = sorted(values.examples), layer.config.class_name
    has_names = legend_of(values) or codes[-1] > WHITE or (len(codes) > 2 and _levels(codes))
    if not names and has_names and len(found := classes_in(values)) == layer.classes:
        if not is_for_training:
            return class_indices(values, found, layer.classes, layer.label)
        names.extend(found)
    return class_indices(values, names, layer.classes, layer.label)


def class_indices(values: Values, names: Sequence[str], count: int, owner: str) -> dict[int, int]:
    """Returns each value's class, or IGNORED. `owner` has `count` classes, with these `names` if it has any."""
    codes, legend = sorted(values.examples), legend_of(values)
    by_name = {name: index for index, name in enumerate(names)}
    stated = {code: by_name[name] for code, name in _named_codes(names).items()}
    if legend and legend.codes:
        listed = zip(legend.codes, legend.names, strict=True)
        stated |= {code: by_name[name] for code, name in listed if name in by_name}
    # The data's own file may list the model's classes in another order.
    is_permuted = legend and len(by_name) == count and sorted(legend.names) == sorted(names)
    order = [by_name[name] for name in legend.names] if legend and is_permuted else list(range(count))
    has_other_numbers = legend and legend.codes and stated and max(stated) < COLOR
    are_indices = not has_other_numbers and all(code < count or code == IGNORED for code in codes)
    if count == 2 and WHITE in codes and {*codes} <= {0, WHITE} and WHITE not in stated:
        indices = {0: order[0], WHITE: order[1]}
    elif stated and {*codes} <= {IGNORED, *stated}:
        indices = {IGNORED: IGNORED} | stated
    elif codes == [0, WHITE]:
        raise ConvnetError(
            f"the masks of '{values.origin}' are binary, with only 0 and 255, but {owner} has {count} classes; give it "
            "2, or save each pixel's class index."
        )
    elif are_indices:
        indices = dict(enumerate(order)) | {IGNORED: IGNORED}
    elif not stated and codes[-1] < COLOR and len(levels := _levels(codes)) == count:
        indices = {IGNORED: IGNORED} | dict(zip(levels, order, strict=True))
    else:
        raise _unknown_value(values, stated or range(count), owner)
    if all(indices[code] == IGNORED for code in codes):
        raise ConvnetError(f"the masks of '{values.origin}' hold only 255, which is ignored; give the pixels classes.")
    return {code: indices[code] for code in codes}


def _levels(codes: list[int]) -> list[int]:
    """Returns the values that are classes, if they are not indices. 255 is one only if all are evenly spaced."""
    gaps = [second - first for first, second in itertools.pairwise(codes)]
    if gaps and min(gaps) >= MIN_LEVEL_GAP and max(gaps) - min(gaps) <= 1:
        return codes
    own = [code for code in codes if code != IGNORED]
    is_spread = len(own) > 1 and min(second - first for first, second in itertools.pairwise(own)) >= MIN_LEVEL_GAP
    return own if is_spread or codes[-1] > WHITE else []


def _named_codes(names: Sequence[str]) -> dict[int, str]:
    """Returns the value of each class, if `classes_in` named the classes after their values."""
    if names and all(re.fullmatch("#[0-9a-f]{6}", name) for name in names):
        colors = {int(name[1:], 16): name for name in names}
        return {COLOR + rgb if rgb % GRAY else rgb // GRAY: name for rgb, name in colors.items()}
    codes = [int(name) for name in names if re.fullmatch("[0-9]{1,5}", name)]
    return dict(zip(codes, names, strict=True)) if codes and len(codes) == len(names) and _levels(codes) else {}


def _color_name(code: int) -> str:
    return f"#{code - COLOR if code >= COLOR else code * GRAY:06x}"


def _counted(codes: list[int]) -> str:
    return f"only the value {codes[0]}" if len(codes) == 1 else f"{len(codes):,} values, over {MAX_CLASSES} classes"


def _unknown_value(values: Values, known: Collection[int], owner: str) -> ConvnetError:
    code = max(code for code in values.examples if code not in known and code != IGNORED)
    if code >= COLOR:
        return ConvnetError(
            f"{values.examples[code]} has the color {_color_name(code)}, which is no class of {owner}; save the masks "
            "as class indices, or list every class in classes.txt as `name red green blue`."
        )
    classes = f"0 to {len(known) - 1}" if isinstance(known, range) else "other values"
    return ConvnetError(
        f"{values.examples[code]} holds {code}, but the {len(known)} classes of {owner} are {classes}; add that class, "
        "or mark its pixels with 255, which is ignored."
    )
