"""Parses hand-written .pbtxt files, tolerating common spelling variants and explaining syntax errors."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import TypeVar

from google.protobuf import text_format
from google.protobuf.message import Message

from convnet.formats.pbtxt import limits, schema
from convnet.formats.pbtxt.engines import engine_choices
from convnet.support.config_lines import STRING
from convnet.support.errors import ConvnetError, suggestion
from convnet.support.text import decode, read_bytes

MessageT = TypeVar("MessageT", bound=Message)

INPUT_PATHS = (
    *("file_pattern", "mean_file", "bbox_file", "boundary_file"),
    *("pretrained_model", "shared_prior_file", "model_file", "parameters_file"),
)
OUTPUT_PATHS = ("checkpoint_dir", "output_file")
CONFIG_KINDS = {
    "Model": "a model",
    "DatasetConfig": "a data config",
    "FeatureExtractorConfig": "a feature config",
    "Layer": "a layer",
}

ARGUMENT_ORDER_HINT = "The model comes first, and `convnet init` writes one."
FIELD_SYNONYMS = {  # other frameworks' names for our fields
    **dict.fromkeys(("learning_rate", "lr"), "epsilon"),
    **{"weight_decay": "l2_decay", "momentum": "final_momentum", "epochs": "max_epochs", "dropout": "dropprob"},
}

_FIELDS = [field for message in schema.DESCRIPTOR.message_types_by_name.values() for field in message.fields]
_CASE_OF_VALUE = {
    f.name: str.upper if f.enum_type else str.lower for f in _FIELDS if f.enum_type or f.type == f.TYPE_BOOL
}
# Strings and comments are matched too, so that nothing inside them is taken for a field or a space.
_TOKEN = re.compile(
    rf"{STRING}|#.*"
    rf"|\b(?P<field>{'|'.join([*_CASE_OF_VALUE, *INPUT_PATHS, *OUTPUT_PATHS])})(?P<colon>\s*+:\s*+)"
    rf"(?P<value>[A-Za-z]\w*|{STRING})"
    r"|(?P<space>(?! [^\s\u200b\ufeff])(?:[^\S\n]|[\u200b\ufeff])++)"
)
_BLOCK = re.compile(rf"{STRING}|#.*|\b(layer|edge|subnet|data_config|feature)[\s:]*+[{{<]")
# This matches a path with only the escapes that protobuf writes: quotes, backslashes and whole non-ASCII characters.
_ESCAPED_PATH = re.compile(r"""(?i)(?:[^\\]++|\\[\\"']|\\3\d\d(?:\\2\d\d)+|(?:\\x[89a-f][\da-f])+|\\u[\da-f]{4})*+""")

_CLEARER_MESSAGES = {
    r"^Couldn't parse integer: [\[(]$": (
        "this field takes one integer. A window's axes have fields of their own, such as stride_y and stride_x."
    ),
    r"^Couldn't parse integer: (.+)": r"this field takes an integer, not \1; write it in digits alone, such as 100000.",
    r"missing ending quote|at end of string$": (
        "a string has no closing quote on its line; add one, or remove the backslash before it."
    ),
    r"^Expected string but found: (.+)": r"this field takes a string, not \1; put it in double quotes.",
    r'^Expected ":"': "a field's name must be followed by a colon, as in seed: 1.",
    r"^Expected identifier or number, got /": "a comment starts with #, and a path needs double quotes.",
    r'should not have multiple "(\w+)" fields': r"\1 is set twice; remove one.",
    r'Field "(\w+)" is specified along with field "(\w+)"': r"an edge has one op, but this has \2 and \1; remove one.",
}


def parse_file(path: Path, kind: type[MessageT]) -> MessageT:
    """Returns the message of class `kind` in a text file. Its fields are not validated yet."""
    text = _TOKEN.sub(_normalize_token, _read_text(path))
    for field, count in Counter(filter(None, _BLOCK.findall(text))).items():  # Parsing too many entries would be slow.
        limits.check_count(field, count, f"{path}: ")
    try:
        return text_format.Parse(text, kind())
    except text_format.ParseError as error:
        line = error.GetLine() or text.rstrip().count("\n") + 1
        raise ConvnetError(f"{path}, line {line}: {_explain(error, kind)}") from None


def _read_text(path: Path) -> str:
    """Returns a config's text. Refuses other kinds of file, and curly quotes."""
    if os.path.isdir(path):
        raise ConvnetError(f"{path} is a folder; a .pbtxt file is expected here. {ARGUMENT_ORDER_HINT}")
    data = read_bytes(path, limits.MAX_CONFIG_BYTES + 1)
    if data.startswith((b"\xff\xd8\xff", b"\x89PNG")):
        raise ConvnetError(f"{path} is an image; a .pbtxt file is expected here. {ARGUMENT_ORDER_HINT}")
    if data.startswith(b"\x89HDF"):
        raise ConvnetError(f"{path} is HDF5; a .pbtxt file is expected here.")
    if len(data) > limits.MAX_CONFIG_BYTES:
        raise ConvnetError(
            f"{path} is over the limit of {limits.MAX_CONFIG_BYTES >> 20} MiB; a .pbtxt file is expected here."
        )
    if "\0" in (text := decode(data, path)):
        raise ConvnetError(f"{path} is not text, or is UTF-16 without a byte order mark; save it as UTF-8.")
    for token in re.finditer(rf"{STRING}|#.*|([\u201c-\u201e\u2018\u2019])", text):
        if curly := token[token.re.groups]:
            raise ConvnetError(f'{path}, line {text.count(chr(10), 0, token.start()) + 1}: {curly} is curly; type ".')
    return text


def _normalize_token(token: re.Match[str]) -> str:
    """Returns a token in the spelling that protobuf's parser accepts."""
    field, colon, value, space = token.groups()
    if space:
        return " "
    if field == "engine" and re.fullmatch(r"""(["'])\w+\1""", value):  # Other frameworks' files quote it.
        value = value[1:-1]
    if field in _CASE_OF_VALUE:
        return field + colon + _CASE_OF_VALUE[field](value)
    if field and not _ESCAPED_PATH.fullmatch(value):  # In the Windows path "data\train.h5", \t is not a tab.
        return field + colon + value.replace("\\", "\\\\")
    return token[0]


def _explain(error: text_format.ParseError, kind: type[Message]) -> str:
    """Returns the parser's message without its position and its copy of the line, and with a suggested fix."""
    message = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error))
    message = re.sub(r"(\w{60})\w+", r"\1...", message)
    if unknown := re.search(r'Message type "([\w.]+)" has no field named "(.*)"', message):
        owner = schema.DESCRIPTOR.pool.FindMessageTypeByName(unknown[1])
        if unknown[2][:1].isdecimal():
            return f"'{unknown[2]}' follows no field's name. Write a number as 1000.5, without commas or spaces."
        for name, description in CONFIG_KINDS.items():
            if owner is kind.DESCRIPTOR and unknown[2] in schema.DESCRIPTOR.message_types_by_name[name].fields_by_name:
                remedy = "move it, or check the order of the files"
                return f"'{unknown[2]}' belongs in {description}, not {CONFIG_KINDS[owner.name]}; {remedy}."
        if owner is not kind.DESCRIPTOR and unknown[2] in ("layer", "edge", "data_config", "feature"):
            return f"{owner.name} has no field '{unknown[2]}'; an earlier block may lack its closing brace."
        if (synonym := FIELD_SYNONYMS.get(unknown[2])) in owner.fields_by_name:
            return f"{owner.name} has no field '{unknown[2]}'. Did you mean '{synonym}'?"
        return f"{owner.name} has no field '{unknown[2]}'. {suggestion(unknown[2], owner.fields_by_name)}"
    if unknown := re.search(r'Enum type "([\w.]+)" has no value (?:named|with number) (.*)\.', message):
        if unknown[1].endswith(".Engine"):
            return f"{unknown[2]} is no engine. {engine_choices()}"
        if unknown[1].endswith(".EdgeType") and (op := unknown[2].lower()) in schema.OP_FIELDS:
            return f"{unknown[2]} is an op with a message of its own; write {op} {{ }} in place of the edge_type."
        values = schema.DESCRIPTOR.pool.FindEnumTypeByName(unknown[1]).values_by_name
        # All values are listed, because the closest name misleads: RELU is RECTIFIED_LINEAR, not RELU6.
        return f"{unknown[2]} is no {unknown[1].split('.')[-1]}. The choices are: {', '.join(values)}."
    for pattern, clearer in _CLEARER_MESSAGES.items():
        if match := re.search(pattern, message := message[:300]):
            return match.expand(clearer)
    return message
