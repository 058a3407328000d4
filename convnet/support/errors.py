"""Mistakes that a user can fix. The command line shows them without a traceback."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

from convnet.support.config_lines import with_line
from convnet.support.exceptions import ConvnetError
from cudamat.runtime.errors import ShapeError

__all__ = ["ConvnetError", "concerning", "suggestion"]

MOST_LISTED = 12
MOST_COMPARED = 200  # characters; the time is quadratic in them


@contextlib.contextmanager
def concerning(subject: object) -> Iterator[None]:
    """Puts `subject` before the message of any such mistake inside and, if it is a config, the line in question."""
    try:
        yield
    except (ConvnetError, ShapeError) as error:
        raise ConvnetError(with_line(f"{subject}: {error}")) from None


def suggestion(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or else lists them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if len(name) <= MOST_COMPARED and (nearest := difflib.get_close_matches(name.lower(), by_lower_case)):
        return "Did you mean " + " or ".join(f"'{by_lower_case[choice]}'" for choice in nearest) + "?"
    listed = [*by_lower_case.values()]
    if not listed:
        return "It has none."
    return f"The choices are: {', '.join(listed[:MOST_LISTED])}{', ...' * (len(listed) > MOST_LISTED)}."
