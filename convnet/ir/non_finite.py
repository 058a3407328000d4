"""Classifies ops by what they do with an infinity or a NaN, so that an overflow can be traced through a network."""

from enum import Enum, auto


class NonFinite(Enum):
    """Says what an op promises if any one element of any of its inputs is not finite."""

    HIDES = auto()  # It promises nothing: the output may be finite, and wrong.
    SATURATES = auto()  # It may hide the element, but its own output is too small ever to overflow.
    RECTIFIES = auto()  # Its output is never negative. It keeps +inf and NaN, and hides -inf.
    KEEPS = auto()  # Some element of the output is not finite, of either sign.
    KEEPS_SIGN = auto()  # Some element of the output is the same infinity, or NaN.
    MIXES = auto()  # It KEEPS the element, and multiplies it by a weight of each of the filters in its group.
