"""Adds context to errors that a user can fix. The command line shows these without a traceback."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

from convnet.support.config_lines import with_line
from convnet.support.exceptions import ConvnetError
from cudamat.runtime.errors import ShapeError

__all__ = ["ConvnetError", "concerning", "suggestion"]

MAX_LISTED_CHOICES = 12
MAX_COMPARED_CHARACTERS = 200  # Comparing two names takes quadratic time.


@contextlib.contextmanager
def concerning(subject: object) -> Iterator[None]:
    """Prefixes `subject` to the message of any user error in the block. For a config, it adds the line number."""
    try:
        yield
    except (ConvnetError, ShapeError) as error:
        raise ConvnetError(with_line(f"{subject}: {error}")) from None


def suggestion(name: str, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest of `choices`, or else lists them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if len(name) <= MAX_COMPARED_CHARACTERS and (nearest := difflib.get_close_matches(name.lower(), by_lower_case)):
        return "Did you mean " + " or ".join(f"'{by_lower_case[choice]}'" for choice in nearest) + "?"
    listed = [*by_lower_case.values()]
    if not listed:
        return "It has none."
    return f"The choices are: {', '.join(listed[:MAX_LISTED_CHOICES])}{', ...' * (len(listed) > MAX_LISTED_CHOICES)}."
