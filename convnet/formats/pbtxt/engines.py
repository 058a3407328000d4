"""Which engine runs each convolution: the caller's choice, else the edge's, else the model's. See docs/engines.md."""

from collections.abc import Iterator

from convnet.formats.pbtxt.schema import Config, edge_name, enum_name
from convnet.formats.pbtxt.writer import set_from
from convnet.support.errors import ConvnetError
from cudamat.ops.conv_engines import Engine
from cudamat.runtime.devices import may_use_gpus
from cudamat.runtime.extras import how_to_install

TYPES_WITH_ENGINES = ("CONVOLUTIONAL", "CONV_ONETOONE")


def set_engine(model: Config, name: str | None, device_name: str | None) -> None:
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


def check_engines(model: Config, device_name: str | None) -> None:
    """Opens no device."""
    places = [place for place, _ in _asking_for_cudnn(model)]
    if places and (problem := _why_no_cudnn(may_use_gpus(device_name))):
        remedy = "Change the field or, in convnet's own commands, give --engine auto."
        raise ConvnetError(f"{places[0]}engine is CUDNN, which {problem} {remedy}")


def engines_of(model: Config, is_on_gpu: bool) -> dict[str, Engine]:
    """By the name of each edge that has one."""
    check_engines(model, "cuda" if is_on_gpu else "cpu")
    return {
        edge_name(edge): Engine[enum_name(edge if edge.HasField("engine") else model, "engine")]
        for edge in model.edge
        if enum_name(edge, "edge_type") in TYPES_WITH_ENGINES
    }


def make_portable(model: Config) -> None:
    """So that it opens where there is no cuDNN."""
    for _, message in _asking_for_cudnn(model):
        set_from(message, {"engine": "AUTO"})


def engine_choices() -> str:
    """A sentence or two."""
    from cudamat.runtime import cudnn

    if cudnn.is_installed():
        return "The choices are: native, auto and, on a GPU, cudnn."
    return f"The choices are: native, auto. For cudnn, on a GPU, {how_to_install('cudnn')}."


def _asking_for_cudnn(model: Config) -> Iterator[tuple[str, Config]]:
    """The model and the edges that do, each after its place in words."""
    if enum_name(model, "engine") == "CUDNN":
        yield "", model
    for edge in model.edge:
        if enum_name(edge, "engine") == "CUDNN" and enum_name(edge, "edge_type") in TYPES_WITH_ENGINES:
            yield f"edge '{edge_name(edge)}': ", edge


def _why_no_cudnn(is_on_gpu: bool) -> str | None:
    from cudamat.runtime import cudnn

    if is_on_gpu and cudnn.is_installed():
        return None
    return f"{'is not installed' if is_on_gpu else 'does not run on the CPU'}. {engine_choices()}"
