"""Adds context to errors that a user can fix. The command line shows these without a traceback."""

import contextlib
import difflib
import re
from collections.abc import Collection, Iterable, Iterator

from convnet.support.config_lines import with_line
from convnet.support.exceptions import ConvnetError
from cudamat.runtime.errors import ShapeError

__all__ = ["ConvnetError", "concerning", "suggestion"]

MAX_LISTED_CHOICES = 12
MAX_COMPARED_CHARACTERS = 200  # Comparing two names takes quadratic time.
SWITCHES = ("resume", "overwrite", "skip_bad", "allow_changed_data", "random_weights")
_FLAG = re.compile(r"`convnet [^`]*`|(?<![\w/-])--(?P<flag>[a-z-]+)(?: (?P<value>\d+\b|(?<=--task )\w+))?")


@contextlib.contextmanager
def concerning(subject: object) -> Iterator[None]:
    """Prefixes `subject` to the message of any user error in the block. For a config, it adds the line number."""
    try:
        yield
    except (ConvnetError, ShapeError) as error:
        raise ConvnetError(with_line(f"{subject}: {error}")) from None


@contextlib.contextmanager
def spelling_flags_as_keywords(keywords: Collection[str]) -> Iterator[None]:
    """Makes the block's errors name those of a Python function's `keywords` in place of the command's flags."""
    try:
        yield
    except ConvnetError as error:
        raise ConvnetError(_as_keywords(str(error), keywords)) from None


def _as_keywords(message: str, keywords: Collection[str]) -> str:
    """Turns `--hold-out 0` into `hold_out=0`, and `--resume` into `resume=True`. Quoted commands stay as they are."""

    def spelled(match: re.Match[str]) -> str:
        if not match["flag"] or (name := match["flag"].replace("-", "_")) not in keywords:
            return match[0]
        if value := match["value"]:
            return f"{name}={value}" if value.isdecimal() else f'{name}="{value}"'
        return f"{name}=True" if name in SWITCHES else f"`{name}`"

    return _FLAG.sub(spelled, message)


def suggestion(name: str, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest of `choices`, or else lists them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if len(name) <= MAX_COMPARED_CHARACTERS and (nearest := difflib.get_close_matches(name.lower(), by_lower_case)):
        return "Did you mean " + " or ".join(f"'{by_lower_case[choice]}'" for choice in nearest) + "?"
    listed = [*by_lower_case.values()]
    if not listed:
        return "It has none."
    return f"The choices are: {', '.join(listed[:MAX_LISTED_CHOICES])}{', ...' * (len(listed) > MAX_LISTED_CHOICES)}."
