"""Chooses each convolution's engine: the caller's, else the edge's, else the model's. See docs/guides/engines.md."""

from collections.abc import Iterator

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.schema import edge_kind, edge_name, enum_name
from convnet.formats.pbtxt.writer import set_from
from convnet.support.errors import ConvnetError
from cudamat.ops.conv_engines import Engine
from cudamat.runtime.devices import may_use_gpus
from cudamat.runtime.extras import how_to_install

TYPES_WITH_ENGINES = ("CONVOLUTIONAL", "CONV_ONETOONE")


def set_engine(model: schema.Model, name: str | None, device_name: str | None) -> None:
    """Gives the model and all its edges that engine, if one is named and can run."""
    if name is None:
        return
    if (word := str(name).upper()) not in Engine.__members__:
        raise ConvnetError(f"there is no engine '{name}'. {engine_choices()}")
    if Engine[word] is Engine.CUDNN and (problem := _why_no_cudnn(may_use_gpus(device_name))):
        raise ConvnetError(f"the engine cudnn {problem}")
    set_from(model, {"engine": word})
    for edge in model.edge:
        edge.ClearField("engine")


def check_engines(model: schema.Model, device_name: str | None) -> None:
    """Refuses an engine that cannot run. It opens no device."""
    places = [place for place, _ in _asking_for_cudnn(model)]
    if places and (problem := _why_no_cudnn(may_use_gpus(device_name))):
        remedy = "Change the field or, in convnet's own commands, give --engine auto."
        raise ConvnetError(f"{places[0]}engine is CUDNN, which {problem} {remedy}")


def engines_of(model: schema.Model, is_on_gpu: bool) -> dict[str, Engine]:
    """Returns the engine of each edge that has one, by its name."""
    check_engines(model, "cuda" if is_on_gpu else "cpu")
    return {
        edge_name(edge): Engine[enum_name(edge if edge.HasField("engine") else model, "engine")]
        for edge in model.edge
        if edge_kind(edge) in TYPES_WITH_ENGINES
    }


def make_portable(model: schema.Model) -> None:
    """Replaces CUDNN by AUTO, so that the model opens where there is no cuDNN."""
    for _, message in _asking_for_cudnn(model):
        set_from(message, {"engine": "AUTO"})


def engine_choices() -> str:
    """Returns a sentence or two that list the engines."""
    from cudamat.runtime import cudnn

    if cudnn.is_installed():
        return "The choices are: native, auto and, on a GPU, cudnn."
    return f"The choices are: native, auto. For cudnn, on a GPU, {how_to_install('cudnn')}."


def _asking_for_cudnn(model: schema.Model) -> Iterator[tuple[str, schema.Model | schema.Edge]]:
    """Yields the model and the edges that ask for cuDNN, each after its place in words."""
    if enum_name(model, "engine") == "CUDNN":
        yield "", model
    for edge in model.edge:
        if enum_name(edge, "engine") == "CUDNN" and edge_kind(edge) in TYPES_WITH_ENGINES:
            yield f"edge '{edge_name(edge)}': ", edge


def _why_no_cudnn(is_on_gpu: bool) -> str | None:
    from cudamat.runtime import cudnn

    if is_on_gpu and cudnn.is_installed():
        return None
    return f"{'is not installed' if is_on_gpu else 'does not run on the CPU'}. {engine_choices()}"
