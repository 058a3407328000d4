"""Decides which class each value of a mask stands for.

A class that neither is an index nor has a name in a file is named after its value, as in "128" or "#804000". A model
keeps the value of each class, so that all later data is read alike, whichever of the classes it has.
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
    codes, legend = sorted(values.examples), legend_of(values)
    if len(codes) > MAX_CLASSES + 1 or (len(codes) < 2 and not legend):
        remedy = "they need a background and a class" if len(codes) < 2 else "give each class one value"
        raise ConvnetError(f"the masks of '{values.origin}' have {_counted(codes)}; {remedy}.")
    if legend:
        is_only_foreground = len(legend.names) == 1 and not legend.codes
        names = BINARY_NAMES[:1] * is_only_foreground + legend.names
        _class_indices(values, names, len(names), legend.path, {})
        return names
    if codes == [0, WHITE]:
        return list(BINARY_NAMES)
    if codes[-1] >= COLOR:
        return [_color_name(code) for code in codes]
    return [str(code) for code in _levels(codes) or range(max(code for code in codes if code != IGNORED) + 1)]


def are_gray_levels(names: Sequence[str]) -> bool:
    """Returns whether `classes_in` made these names up for binary masks or gray levels, so that any others serve."""
    return list(names) == BINARY_NAMES or (bool(_named_codes(names)) and names[0].isdecimal())


def indices_for(layer: Layer, values: Values, is_for_training: bool) -> dict[int, int]:
    """Returns each value's class. In training, the layer gets the data's class names and mask values if it has none."""
    codes, names, recorded = sorted(values.examples), list(layer.config.class_name), layer.config.mask_value
    legend = legend_of(values)
    has_names = legend or codes[-1] > WHITE or (len(codes) > 2 and _levels(codes))
    if not (names or recorded) and has_names and len(found := classes_in(values)) == layer.classes:
        names = found
    trained = {_code_of(value): index for index, value in enumerate(recorded) if value}
    indices = _class_indices(values, names, layer.classes, layer.label, trained)
    is_white_clear = values.has_white_beside_class or (legend and legend.lists_ignored)
    if layer.classes == 2 and WHITE in codes and indices[WHITE] == IGNORED and not is_white_clear:
        raise ConvnetError(
            f"{values.examples[WHITE]} holds 255, which may mark the foreground or ignored pixels, as no mask has it "
            "beside the foreground. If it is the foreground, save all masks as the training masks are saved. Otherwise "
            "leave those masks out or, for files, list each value in classes.txt, with the last line `255 ignored`."
        )
    if is_for_training and not recorded:
        by_class = {indices[code]: _value_name(code) for code in (*indices, *codes)}  # The masks' own values win.
        recorded.extend(by_class.get(index, "") for index in range(layer.classes))
        layer.config.class_name[:] = names
    return {code: indices[code] for code in codes}


def _class_indices(
    values: Values, names: Sequence[str], count: int, owner: str, trained: dict[int, int]
) -> dict[int, int]:
    """Returns the class, or IGNORED, of each value that masks like these may hold.

    `owner` has `count` classes, with these `names` if it has any. `trained` has the classes of its training masks'
    values. Only the data's own file of names overrides those.
    """
    codes, legend = sorted(values.examples), legend_of(values)
    by_name = {name: index for index, name in enumerate(names)}
    order = _order(legend.names if legend else BINARY_NAMES * (set(names) == set(BINARY_NAMES)), names, count)
    listed = {} if not legend else dict(zip(legend.codes, legend.names, strict=False))
    stated = {code: by_name[name] for code, name in (_named_codes(names) | listed).items() if name in by_name}
    has_other_numbers = bool(listed and stated) and max(stated) < COLOR
    own = stated if has_other_numbers or codes[-1] >= COLOR else order
    is_renumbered = bool(legend and by_name.keys() & set(legend.names)) and any(
        own.get(code) != trained.get(code) for code in codes if code in own or code in listed or code < count
    )
    # Small values that meant other classes in training cannot be taken for indices.
    is_shifted = any(trained.get(code, code) != code for code in codes if code != IGNORED) and max(trained) < COLOR
    may_be_indices = not has_other_numbers and (is_renumbered or not is_shifted)
    may_be_binary = count == len(order) == 2 and WHITE not in stated and (not trained or WHITE in trained)
    if trained and not is_renumbered and {*codes} <= {IGNORED, *trained}:
        indices = trained
    elif may_be_binary and WHITE in codes and {*codes} <= {0, WHITE}:
        indices = dict(zip((0, WHITE), order.values(), strict=True))
    elif stated and {*codes} <= {IGNORED, *stated}:
        indices = stated
    elif codes == [0, WHITE] and not trained:
        raise ConvnetError(
            f"the masks of '{values.origin}' are binary, with only 0 and 255, but {owner} has {count} classes; give it "
            "2, or save each pixel's class index."
        )
    elif may_be_indices and {*codes} <= {IGNORED, *order}:
        indices = order
    elif not stated and codes[-1] < COLOR and len(levels := _levels(codes)) == len(order) == count:
        indices = dict(zip(levels, order.values(), strict=True))
    else:
        is_as_trained = trained and not is_renumbered and not {*codes} <= {IGNORED, *trained}
        raise _unknown_value(values, trained if is_as_trained else stated or order, count, owner)
    indices = {IGNORED: IGNORED} | indices
    if all(indices[code] == IGNORED for code in codes):
        raise ConvnetError(f"the masks of '{values.origin}' hold only 255, which is ignored; give the pixels classes.")
    return indices


def _order(listed: Sequence[str], names: Sequence[str], count: int) -> dict[int, int]:
    """Returns the class of each index. The data may have `listed` only some classes, or in another order."""
    listed, by_name = BINARY_NAMES[:1] * (len(listed) == 1) + [*listed], {name: at for at, name in enumerate(names)}
    if len(by_name) < count or all(by_name.get(name, at) == at for at, name in enumerate(listed)):
        return {index: index for index in range(count)}
    return {at: by_name[name] for at, name in enumerate(listed) if name in by_name}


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
        return {_code_of(name): name for name in names}
    codes = [int(name) for name in names if re.fullmatch("[0-9]{1,5}", name)]
    return dict(zip(codes, names, strict=True)) if codes and len(codes) == len(names) and _levels(codes) else {}


def _code_of(value: str) -> int:
    """Returns the code of a value such as "128" or "#804000"."""
    if not value.startswith("#"):
        return int(value)
    return COLOR + rgb if (rgb := int(value[1:], 16)) % GRAY else rgb // GRAY


def _value_name(code: int) -> str:
    return _color_name(code) if code >= COLOR else str(code)


def _color_name(code: int) -> str:
    return f"#{code - COLOR if code >= COLOR else code * GRAY:06x}"


def _counted(codes: list[int]) -> str:
    return f"only the value {codes[0]}" if len(codes) == 1 else f"{len(codes):,} values, over {MAX_CLASSES} classes"


def _unknown_value(values: Values, known: Collection[int], count: int, owner: str) -> ConvnetError:
    code = max(code for code in values.examples if code not in known and code != IGNORED)
    if code >= COLOR:
        return ConvnetError(
            f"{values.examples[code]} has the color {_color_name(code)}, which is no class of {owner}; save the masks "
            "as class indices, or list every class in classes.txt as `name red green blue`."
        )
    is_run = sorted(known) == list(range(first := min(known), first + count))
    classes = f"{first} to {first + count - 1}" if is_run else "other values or have other names"
    return ConvnetError(
        f"{values.examples[code]} holds {code}, but the {count} classes of {owner} are {classes}; add that class, "
        "or mark its pixels with 255, which is ignored."
    )
