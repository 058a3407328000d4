"""Implements `convnet.train`, which checks a program's arguments, trains, and returns a predictor."""

import os
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from convnet.data.labeled import as_data
from convnet.formats.pbtxt.builder import Builder
from convnet.formats.runs.saved import SavedRun
from convnet.formats.runs.weight_choice import best_of
from convnet.inference.opening import ModelSource
from convnet.inference.predictor import Predictor
from convnet.support.errors import ConvnetError, spelling_flags_as_keywords, suggestion
from convnet.support.notices import note
from convnet.training.display import show_progress
from convnet.training.job import OPTIONS, Job, train_model
from convnet.training.progress import no_display

KEYWORDS = (*OPTIONS, "verbose")


def train_from_python(model: Any, data: Any, valid: Any, options: Mapping[str, Any]) -> Predictor:
    if unknown := [name for name in options if name not in KEYWORDS]:
        raise ConvnetError(f"train has no option '{unknown[0]}'. {suggestion(unknown[0], KEYWORDS)}")
    if not isinstance(model, str | os.PathLike | Builder):
        raise ConvnetError(f"the model must be a name or a path, as for `load`, or a Builder; not {model!r:.60}.")
    for name in ("output", "weights"):
        if not isinstance(options.get(name), str | os.PathLike | None):
            raise ConvnetError(f"{name} is {options[name]!r:.60}; it must be a path.")
    if isinstance(valid, float):
        raise ConvnetError(f"valid is {valid}; to validate on that fraction of the data, give hold_out={valid}.")
    device, is_verbose = options.get("device") and str(options["device"]), options.get("verbose", True)
    with spelling_flags_as_keywords(KEYWORDS):
        job = Job.of(
            model.model if isinstance(model, Builder) else Path(os.path.expanduser(model)),
            None if data is None else as_data(data, "the training data"),
            None if valid is None else as_data(valid, "the validation data"),
            {**options, "device": device},
        )
        result = train_model(job, display=show_progress if is_verbose else no_display)
    if result.checkpoint and not result.is_finished:
        note(f"To continue, make the same call with output={str(result.checkpoint.parent)!r} and resume=True.")
    if result.signal:  # The run is saved, so the signal may now do what it would have done.
        signal.raise_signal(result.signal)
    if not (result.is_finished and result.checkpoint):
        raise KeyboardInterrupt
    weights = best_of(SavedRun(result.checkpoint)).checkpoint.absolute()
    source = ModelSource(str(result.model or job.settings.model), weights, engine=options.get("engine"))
    return Predictor(source.open_on(device), device, source)
