"""Collects all the reasons why an ONNX file cannot be run, so that one error lists them."""

from convnet.formats.onnx.graph.node import Node
from convnet.support.errors import ConvnetError

MAX_REASONS = 10


class Refusals:
    """Groups the nodes whose operator is not supported, and those that are refused for the same reason."""

    def __init__(self) -> None:
        self._operators: dict[str, list[Node]] = {}
        self._reasons: dict[str, list[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._operators or self._reasons)

    def add_operator(self, node: Node) -> None:
        self._operators.setdefault(node.kind, []).append(node)

    def add(self, message: str, node: Node | None = None) -> None:
        """Adds an error, whose `message` starts with the label of any `node`."""
        self._reasons.setdefault(message.removeprefix(node.label if node else ""), []).append(message)

    def check(self) -> None:
        """Raises the error, if there is a reason for one."""
        sentences = []
        if self._operators:
            listed = [
                f"{kind} ({first.label}{f' and {len(others)} more' if others else ''})"
                for kind, (first, *others) in self._operators.items()
            ]
            sentences.append(
                f"{'these operators are' if listed[1:] else 'this operator is'} not supported: {', '.join(listed)}. "
                "Export the model without them, or cut it before them with onnx.utils.extract_model."
            )
        for first, *others in list(self._reasons.values())[:MAX_REASONS]:
            sentences.append(first + (f" The same holds for {len(others)} more." if others else ""))
        if sentences:
            raise ConvnetError(" Also, ".join(sentences))
