"""Imports pretrained models of timm and transformers, from the Hub or from a folder. See docs/guides/importing.md."""

from pathlib import Path
from typing import Any

from convnet.formats.draft import Draft, Imported
from convnet.formats.hub import timm_layout, transformers_layout
from convnet.formats.hub.blocks import Architecture, Blocks
from convnet.formats.hub.config import MAX_COUNT, Config
from convnet.formats.hub.files import CONFIG, PREFIX, WEIGHTS, Files
from convnet.formats.hub.image_processors import read_processor
from convnet.formats.hub.tensors import RandomTensors, StoredTensors
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.heads import EMBEDDING
from convnet.formats.pbtxt.preprocessing import rescale
from convnet.formats.pbtxt.writer import set_from
from convnet.support.errors import ConvnetError, concerning

INDEX = f"{WEIGHTS}.index.json"
PROCESSOR, COMBINED_PROCESSOR = "preprocessor_config.json", "processor_config.json"
IMAGENET_NAMES, IMAGENET_CLASSES = "microsoft/resnet-50", 1000  # timm keeps the names in its package, not on the Hub.
DEFAULT_SIZE = (224, 224)
Size = tuple[int, int]


def read_hub(name: str, input_size: Size | None = None) -> Imported:
    """Imports hf:OWNER/MODEL or hf:FOLDER. Files that are in the cache are used without asking the Hub."""
    source = name[len(PREFIX) :]
    with concerning(name):
        files = Files(source)
        config = Config.read(files.get(CONFIG))
        # An unsupported model is refused before the long download.
        if "architecture" in config.values:
            architecture, size, preprocessing = _from_timm(config, input_size)
            classes = timm_layout.stated_classes(config)
            is_classifier, remedy = bool(classes), "set num_classes to 0"
        elif "model_type" in config.values:
            architecture, size, preprocessing = _from_transformers(config, files, input_size)
            classes, is_classifier = None, "ForImageClassification" in str(config.get("architectures"))
            remedy = "remove architectures"
        else:
            raise ConvnetError(f"its {CONFIG} is neither timm's nor transformers'; use an ONNX export of the model.")
        tensors = StoredTensors(_weight_files(files))
        blocks = Blocks(
            Draft(Path(source).absolute().name), tensors, size, IMAGENET_CLASSES if classes is None else classes
        )
        output = architecture.build(blocks)
        tensors.check_all_used()
        if is_classifier and EMBEDDING in blocks.draft.configs[output].alias:
            raise ConvnetError(
                f"its {CONFIG} describes a classifier, but the weights have none. Save them again with it or, "
                f"to get the embedding, {remedy} in {CONFIG}."
            )
        return _finish(blocks, output, preprocessing)


def random_network(name: str, input_size: Size | None = None, classes: int = 1000, seed: int = 0) -> Imported:
    """Builds one of timm's architectures from its name alone, with random weights. With 0 classes it is a backbone.

    The default size is a transformer's own, and otherwise 224x224. Images get ImageNet's usual preprocessing.
    """
    with concerning(name):
        architecture, size, preprocessing = _from_timm(Config(CONFIG, {"architecture": name}), input_size)
        blocks = Blocks(Draft(name), RandomTensors(seed), size, classes)
        return _finish(blocks, architecture.build(blocks), preprocessing)


def class_names(name: str) -> list[str]:
    """Returns the model's own class names, or ImageNet's, which may take a download; or none if neither can be had.

    Where the model has `label_descriptions`, they replace its `label_names`, which are then ids such as n01440764.
    """
    try:
        config = _config_of(name[len(PREFIX) :])
        settings = timm_layout.settings(config)
        count = config.values.get("num_classes", settings.get("num_classes"))
        descriptions = config.get("label_descriptions") or settings.get("label_descriptions")
        names = config.get("label_names") or settings.get("label_names") or settings.get("labels")
        names = names or config.get("id2label")
        if not names and count == IMAGENET_CLASSES and "in1k" in str(settings.get("tag") or Path(name).name):
            names = _config_of(IMAGENET_NAMES).get("id2label")
    except ConvnetError:
        return []
    if isinstance(names, dict):  # The keys are indices, perhaps with gaps.
        size = count if isinstance(count, int) and count <= MAX_COUNT else len(names)
        names = [names.get(str(number), number) for number in range(size)]
    if not isinstance(names, list) or (isinstance(count, int) and count != len(names)):
        return []
    described = descriptions if isinstance(descriptions, dict) else {}
    return [str(described.get(str(label)) or label) for label in names]


def _config_of(source: str) -> Config:
    return Config.read(Files(source, retry=False).get(CONFIG))


def _from_timm(config: Config, size: Size | None) -> tuple[Architecture, Size, schema.Preprocessing]:
    architecture, size = timm_layout.architecture_of(config), size or timm_layout.input_size(config)
    return architecture, size, _preprocessing(timm_layout.preprocessing(config, size))


def _from_transformers(
    config: Config, files: Files, size: Size | None
) -> tuple[Architecture, Size, schema.Preprocessing]:
    architecture = transformers_layout.architecture_of(config)
    processor = Config.read(path) if (path := files.find(PROCESSOR, COMBINED_PROCESSOR)) else None
    if processor and processor.file == COMBINED_PROCESSOR:
        processor = processor.part("image_processor")
    if not processor or not processor.values:
        own = architecture.encoder.size if isinstance(architecture, transformers_layout.Transformer) else DEFAULT_SIZE
        return architecture, size or own, _preprocessing({"unknown_scale": f"the model has no {PROCESSOR}"})
    own, fields = read_processor(processor, transformers_layout.MODEL_TYPES[config.get("model_type")][1])
    rescale(preprocessing := _preprocessing(fields), own, size or own)
    return architecture, size or own, preprocessing


def _preprocessing(fields: dict[str, Any]) -> schema.Preprocessing:
    set_from(preprocessing := schema.Preprocessing(), fields)
    return preprocessing


def _weight_files(files: Files) -> list[Path]:
    """Returns the one file of weights, or the shards that its index lists."""
    if (path := files.get(WEIGHTS, INDEX)).name == WEIGHTS:
        return [path]
    shards = sorted(set(map(str, Config.read(path).part("weight_map").values.values())))
    if odd := [shard for shard in shards if Path(shard).name != shard or not shard.endswith(".safetensors")]:
        raise ConvnetError(f"{INDEX} lists {odd[0]!r}, which is not a safetensors file beside it; get it again.")
    return [files.get(shard) for shard in shards]


def _finish(blocks: Blocks, output: str, preprocessing: schema.Preprocessing) -> Imported:
    blocks.draft.configs["input"].preprocessing.CopyFrom(preprocessing)
    return blocks.draft.finish(output)
