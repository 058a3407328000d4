"""Converts durations in epochs to durations in steps."""

from convnet.formats.pbtxt import schema
from convnet.support.errors import ConvnetError

MAX_STEPS = 2**31 - 1
STEP_FIELDS = {
    "max_epochs": "max_iter",
    "print_after_epochs": "print_after",
    "validate_after_epochs": "validate_after",
    "save_after_epochs": "save_after",
    "epsilon_decay_epochs": "epsilon_decay_timescale",
    "warmup_epochs": "warmup_steps",
    "milestone_epochs": "milestones",
}


def convert_epochs(model: schema.Model, steps_per_epoch: int) -> None:
    """Replaces each field that counts epochs by the matching field that counts steps."""
    durations = [entry for entry in schema.set_fields(model) if entry[2].name in STEP_FIELDS]
    for place, message, field, value in durations:
        name, step_field = place + field.name, STEP_FIELDS[field.name]
        if any(other.name == step_field for other, _ in message.ListFields()):
            raise ConvnetError(f"{name} and {step_field} are both set; remove one.")
        if isinstance(value, float):
            setattr(message, step_field, _to_steps(name, value, steps_per_epoch))
        else:
            getattr(message, step_field).extend(_to_steps(name, epochs, steps_per_epoch) for epochs in value)
        message.ClearField(field.name)


def _to_steps(name: str, epochs: float, steps_per_epoch: int) -> int:
    """Returns the nearest number of steps, and at least 1 for a positive duration."""
    if not 0 <= epochs * steps_per_epoch <= MAX_STEPS:
        raise ConvnetError(
            f"{name} is {epochs:g}; with epochs of {steps_per_epoch} steps it must be from 0 to "
            f"{MAX_STEPS // steps_per_epoch}."
        )
    return max(round(epochs * steps_per_epoch), int(epochs > 0))
