"""Defines the exception for user errors. It imports nothing heavy, because `import convnet` needs it."""


class ConvnetError(Exception):
    """Reports an error that a user can fix. Its message names the file, line or layer, and the remedy."""

    __module__ = "convnet"  # Tracebacks and pickles use its public name.

    def __str__(self) -> str:
        """Escapes the control characters in users' names, since Python may print the message to a terminal."""
        from convnet.support.terminal import escape

        return escape(super().__str__())
