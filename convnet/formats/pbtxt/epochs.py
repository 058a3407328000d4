"""Lengths in epochs, and their conversion to steps."""

from convnet.formats.pbtxt.schema import Config, set_fields
from convnet.support.errors import ConvnetError

MOST_STEPS = 2**31 - 1
IN_STEPS = {
    "max_epochs": "max_iter",
    "print_after_epochs": "print_after",
    "validate_after_epochs": "validate_after",
    "save_after_epochs": "save_after",
    "epsilon_decay_epochs": "epsilon_decay_timescale",
    "warmup_epochs": "warmup_steps",
    "milestone_epochs": "milestones",
}


def convert_epochs(model: Config, epoch: int) -> None:
    """Replaces each length in epochs, of `epoch` steps each, by its field in steps."""
    lengths = [entry for entry in set_fields(model) if entry[2].name in IN_STEPS]
    for place, message, field, value in lengths:
        name, twin = place + field.name, IN_STEPS[field.name]
        if any(other.name == twin for other, _ in message.ListFields()):
            raise ConvnetError(f"{name} and {twin} are both set; remove one.")
        if isinstance(value, float):
            setattr(message, twin, _steps(name, value, epoch))
        else:
            getattr(message, twin).extend(_steps(name, epochs, epoch) for epochs in value)
        message.ClearField(field.name)


def _steps(name: str, epochs: float, epoch: int) -> int:
    """The nearest number, but never 0 for a length that is not."""
    if not 0 <= epochs * epoch <= MOST_STEPS:
        raise ConvnetError(
            f"{name} is {epochs:g}; with epochs of {epoch} steps it must be from 0 to {MOST_STEPS // epoch}."
        )
    return max(round(epochs * epoch), int(epochs > 0))
