"""Damages configs and imported networks at random, and runs the commands on them. Each must end well, or in one error.

    python tests/fuzz.py FOLDER FIRST COUNT

runs the cases of those numbers, and prints a line for each failure, whose files stay in FOLDER/<number>.
"""

import contextlib
import faulthandler
import io
import os
import random
import re
import resource
import shutil
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from fuzz_seeds import PROJECTS, WORDS, write_files
from google.protobuf import text_format
from google.protobuf.message import Message

from convnet.cli import main
from convnet.formats.pbtxt import schema

MAX_SECONDS, MAX_ADDRESS_SPACE, MAX_RESIDENT_BYTES = 60, 4 << 30, 1 << 30
INTEGERS = [-(2**31), -7, -1, 0, 1, 2, 3, 4, 5, 8, 13, 300, 70_000, 2**31 - 1]
REALS = [-3e38, -1.0, -1e-3, 0.0, 1e-45, 1e-3, 0.5, 0.999999, 1.0, 2.0, 400.0, 1e9, 3e38, float("inf"), float("nan")]
TOKENS = [*"{}<>[]:;,#\"'\\\n=-", "true", "1e99", "0x10", "1.5", "9" * 5000, "\0", "é", *map(str, INTEGERS)]
KINDS = {"net.pbtxt": schema.Model, "inner.pbtxt": schema.Model, "data.pbtxt": schema.DatasetConfig}
KINDS["features.pbtxt"] = schema.FeatureExtractorConfig
COMMANDS = {
    "train": "train {} data.pbtxt data.pbtxt --max-iter 3 --device cpu",
    "extract": "extract {} --feature-config features.pbtxt --device cpu",
    "photos": "extract {} a.png --layers output --output features.h5 --preset unit --device cpu",
    "layers": "layers {}",
    "export": "export {} --output out.onnx",
    "import": "import {} --output out.pbtxt --classes 3",
}
LEAVES_THE_FOLDER = re.compile(rb"""(checkpoint_dir|output_file|boundary_file)\W*[/~\\]""")


def damage_bytes(data, rng):
    at, other = rng.randrange(len(data)), rng.randrange(len(data))
    end = rng.choice([at, at + 1, at + 1, at + 8, len(data)])
    return (
        data[:at] + rng.choice([b"", rng.randbytes(1), rng.randbytes(end - at), data[other : other + 30]]) + data[end:]
    )


def damage_tokens(data, rng):
    tokens = re.findall(r'"[^"]*"|[\w.-]+|\s+|.', data.decode())
    at = rng.choice([at for at, token in enumerate(tokens) if token.strip()])
    is_number = tokens[at].lstrip("-")[:1].isdigit()
    tokens[at] = str(rng.choice(INTEGERS + REALS if is_number else rng.choice([TOKENS, tokens, [""]])))
    return "".join(tokens).encode()


def damage_cfg(data, rng):
    """Gives a section a key of any section, with an extreme value."""
    lines = data.decode().split("\n")
    at = rng.choice([at for at, line in enumerate(lines) if line])
    key = lines[at] if "=" in lines[at] else rng.choice([line for line in lines if "=" in line])
    lines.insert(at + ("=" not in lines[at]), f"{key.split('=')[0]}={rng.choice(INTEGERS + REALS[:6])}")
    return "\n".join(lines).encode()


def messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from messages_in(child)


def value_for(field, rng):
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    choices = {field.TYPE_BOOL: [True, True, False], field.TYPE_STRING: WORDS, field.TYPE_BYTES: [b"", b"\xff" * 4]}
    choices |= dict.fromkeys((field.TYPE_FLOAT, field.TYPE_DOUBLE), REALS)
    return rng.choice(choices.get(field.type, [0, 1, 2**40] if field.type == field.TYPE_UINT64 else INTEGERS))


def damage_field(message, rng):
    """Sets, adds to or clears any field that its descriptor has; more often one that is in use."""
    in_use = [field for field, _ in message.ListFields()]
    field = rng.choice(in_use if in_use and rng.random() < 0.3 else message.DESCRIPTOR.fields)
    current = getattr(message, field.name)
    if field in in_use and rng.random() < 0.15:
        message.ClearField(field.name)
    elif isinstance(current, Message):
        damage_field(current, rng)
    elif not hasattr(current, "extend"):
        setattr(message, field.name, value_for(field, rng))
    elif field.message_type:
        added = current.add()
        if len(current) > 1:
            added.CopyFrom(current[rng.randrange(len(current) - 1)])
        damage_field(added, rng)
    elif current and rng.random() < 0.7:
        current[rng.randrange(len(current))] = value_for(field, rng)
    else:
        current.append(value_for(field, rng))


def damage_message(message, rng):
    for _ in range(rng.choice([1, 1, 2, 3])):
        damage_field(rng.choice(list(messages_in(message))), rng)
    return message


def damage(path, rng):
    data, way = path.read_bytes(), rng.random()
    if way < 0.1 or path.suffix == ".weights":
        return damage_bytes(data, rng)
    if path.suffix == ".onnx":
        return damage_message(onnx.load_from_string(data), rng).SerializeToString()
    if way < 0.25:
        return damage_tokens(data, rng)
    if path.suffix == ".cfg":
        return damage_cfg(data, rng)
    message = damage_message(text_format.Parse(data.decode(), KINDS[path.name]()), rng)
    return text_format.MessageToString(message, as_utf8=True).encode()


def prepare(rng):
    """Damages one file of the working directory, and returns a command that reads it."""
    for name, text in rng.choice(list(PROJECTS.values())).items():
        Path(name).write_text(text)
    name = rng.choices([*KINDS, "net.onnx", "net.cfg", "net.weights"], [10, 0.5, 6, 2, 2, 2, 0.3])[0]
    if not LEAVES_THE_FOLDER.search(data := damage(Path(name), rng)):
        Path(name).write_bytes(data)
    if name not in KINDS:
        return COMMANDS[rng.choice(["photos", "layers", "export", "import"])].format(name.replace("weights", "cfg"))
    commands = {"data.pbtxt": ["train"], "features.pbtxt": ["extract"]}.get(name, ["train"] * 3 + list(COMMANDS))
    command = rng.choice(commands)
    return COMMANDS[command].format("net.pbtxt") + " --random-weights" * (command in ("extract", "photos", "export"))


def run(command):
    """Returns the exit status, and what was wrong, if anything."""
    inputs = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    read = command + re.sub("output_file.*", "", Path("features.pbtxt").read_text(errors="replace"))
    if "--feature-config" in command:  # It may replace a file that it does not read.
        inputs = {path: data for path, data in inputs.items() if path.name in read}
    peak, errors = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, io.StringIO()
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors):
            status = main(command.split())
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return None, f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {str(error)[:200]!r}"
    printed = errors.getvalue()
    if lost := [str(path) for path, data in inputs.items() if not path.is_file() or path.read_bytes() != data]:
        return status, f"it changed {lost}"
    if (used := resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) > max(peak, MAX_RESIDENT_BYTES >> 10):
        return status, f"it took {used >> 10} MiB"
    is_clear = len(re.findall("^error: ", printed, re.MULTILINE)) == status and len(printed) < 4000
    if not is_clear or re.search(r"Traceback|Warning:|Unable to allocate", printed):
        return status, f"it printed {printed[-300:]!r}"
    return status, None


def fuzz(folder, numbers):
    """Returns how many failed. A crash or a hang ends the process, and leaves its case's folder."""
    write_files(seeds := folder / "seeds", np.random.default_rng(0))
    outcomes = Counter()
    for number in numbers:
        os.chdir(shutil.copytree(seeds, folder / str(number)))
        command = prepare(random.Random(number))
        Path("command.txt").write_text(f"convnet {command}\n")
        faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)
        status, problem = run(command)
        outcomes["failed" if problem else "refused" if status else "ran"] += 1
        os.chdir(folder)
        if problem:
            print(f"{number}: convnet {command}: {problem}", flush=True)
        else:
            shutil.rmtree(str(number))
    print(", ".join(f"{outcomes[outcome]} {outcome}" for outcome in ("ran", "refused", "failed")))
    return outcomes["failed"]


if __name__ == "__main__":
    faulthandler.enable()
    warnings.simplefilter("always", RuntimeWarning)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE, MAX_ADDRESS_SPACE))
    first, count = map(int, sys.argv[2:])
    sys.exit(bool(fuzz(Path(sys.argv[1]).resolve(), range(first, first + count))))
