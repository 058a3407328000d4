"""The entry points that pyproject.toml names: a function for each tool."""

import functools

from convnet.cli import script
from convnet.commands.toronto_arguments import TOOLS

globals().update({name: functools.partial(script, name) for name in TOOLS})
