"""Declares the subcommands of `convnet`. It imports nothing heavy.

Their help is also docs/reference/commands.md, so run scripts/build_reference.py after a change.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from convnet.cli.arguments import (
    ANY_MODEL,
    BIT_DEPTH,
    CLASS_NAMES,
    COLUMNS,
    COMPILER_OPTIONS,
    DEVICE,
    DEVICES,
    ENGINE,
    IMAGE_OPTIONS,
    INFERENCE_PRECISION,
    MODEL,
    OVERWRITE,
    PRECISION,
    PRECISIONS,
    PREPROCESSING,
    RANDOM_WEIGHTS,
    RECIPE,
    RUN_OPTIONS,
    SKIP_BAD,
    Argument,
    Commands,
    add_arguments,
    count,
    fixed_precision,
    seed,
    size,
    switch,
    temperature,
)
from convnet.support.tasks import TASKS

INPUTS_HELP = "Image files, folders, quoted patterns, or lists and tables of images."

COMMANDS: Commands = {
    "init": (
        "Write a starter network and its data configs for a folder of images. `net.pbtxt` has 3x3 convolutions with "
        "batch norm, an average pool called `features` and a softmax, and trains for 30 epochs with AdamW. "
        "`train.pbtxt` takes random crops of at least 0.6 of each image, and `valid.pbtxt` the center. Up to 200 "
        "images decide the input's size, mean and standard deviation, and whether it is gray.",
        [
            Argument("images", metavar="PHOTOS", help="A folder of class folders, or a table of images and labels."),
            Argument(
                "valid",
                nargs="?",
                metavar="VALID",
                help="The images to validate on. Without them, the lists `train.txt` and `valid.txt` hold out a tenth "
                "of each class, and images that you add later are in neither list.",
            ),
            Argument("--output", default=".", metavar="FOLDER", help="Writes the files there, by default here."),
            Argument(
                "--input-size",
                type=size,
                metavar="H[xW]",
                help="Sets the input's size; a larger one gets a deeper network. The default is the images' median "
                "shorter side, kept between 8 and 64.",
            ),
            OVERWRITE,
            BIT_DEPTH,
            COLUMNS,
        ],
    ),
    "train": (
        "Train a network, or fine-tune a pretrained one. It first prints each layer's shape (channels x height x "
        "width), parameters and forward FLOPs for one image. The logged loss and accuracy are means since the line "
        "before, and images/s leaves out validation and saving. A terminal also shows a progress bar; redirected "
        "output gets a line at least every 30 seconds.",
        [
            *ANY_MODEL,
            Argument(
                "train",
                type=Path,
                nargs="?",
                metavar="TRAIN",
                help="The training data: a folder or table of labeled images, a data config, or a text. The default "
                "is the model's `train_dataset`.",
            ),
            Argument(
                "valid",
                type=Path,
                nargs="?",
                metavar="VALID",
                help="The validation data, in the same forms. The default is the model's `valid_dataset`.",
            ),
            Argument("--task", type=str.lower, choices=TASKS, help="States the task, where the data leaves it open."),
            Argument(
                "--output",
                type=Path,
                metavar="FOLDER",
                help="Keeps the run in this folder. The default is a new `runs/NAME-1`, `runs/NAME-2` and so on. For "
                "a .pbtxt with its own recipe, it only replaces `checkpoint_dir`, and each command starts a new run "
                "there unless it has `--resume`.",
            ),
            Argument(
                "--batch-size",
                type=count,
                metavar="N",
                help="Sets the samples in a training batch. For a folder or a table, the default is that of the "
                "model's `train_dataset`, else 64, or down to 8 to give an epoch 8 steps. Validation takes that of "
                "`valid_dataset`, or else the same.",
            ),
            switch(
                "--skip-bad",
                "Names each image that cannot be read, and continues. Another image takes its place in training, and "
                "none in validation.",
            ),
            DEVICE,
            DEVICES,
            PRECISION,
            ENGINE,
            *RUN_OPTIONS,
            RECIPE,
            PREPROCESSING,
            COLUMNS,
        ],
    ),
    "extract": (
        "Write a row of features for each image into an HDF5 or .npy file. After an interruption, the same command "
        "resumes. See docs/guides/features.md.",
        [
            *ANY_MODEL,
            RANDOM_WEIGHTS,
            Argument("inputs", nargs="*", metavar="INPUT", help=INPUTS_HELP),
            Argument(
                "--layers",
                metavar="A,B",
                help="Extracts these layers, by any names that `convnet layers` lists. The default is the layer that "
                "the network's head reads or, without a head, the output.",
            ),
            Argument(
                "--output",
                type=Path,
                metavar="OUT.h5",
                help="Names the HDF5 or .npy file, and is needed unless there is a feature config. The .npy files of "
                "one OUT share a list of filenames, so a later command can add layers for the same images. For other "
                "images it needs `--overwrite`, which removes the earlier layers.",
            ),
            OVERWRITE,
            Argument(
                "--pool", type=str.lower, choices=("average", "max"), help="Pools each channel's map to one value."
            ),
            Argument(
                "--feature-config",
                type=Path,
                metavar="FILE",
                help="Takes the layers, the data and the output from a `FeatureExtractorConfig`, in place of INPUT.",
            ),
            DEVICE,
            DEVICES,
            INFERENCE_PRECISION,
            ENGINE,
            *IMAGE_OPTIONS,
        ],
    ),
    "predict": (
        "Print the likeliest classes of each image, print its values, or write its mask. Unless the network ends in a "
        "softmax or a logistic, the scores get a softmax or, if there is only one, a logistic. A regression prints "
        "all its values in order, and so does a lone linear output that has neither a name nor a loss function.",
        [
            *ANY_MODEL,
            RANDOM_WEIGHTS,
            Argument("inputs", nargs="+", metavar="INPUT", help=INPUTS_HELP),
            Argument("--top", type=count, default=5, metavar="K", help="Prints K classes per image, by default 5."),
            Argument("--layer", metavar="NAME", help="Takes the scores from this layer, not from the last output."),
            CLASS_NAMES,
            switch(
                "--json",
                "Prints a JSON object for each image, with `file` and `classes`, each of which has `index`, `name` "
                "and `probability`. A regression has `values`, and `names` if there are any. A segmentation has "
                "`mask`, and each class's `fraction` of the pixels in place of its probability.",
            ),
            Argument(
                "--output",
                type=Path,
                metavar="FOLDER",
                help="Writes a segmentation's masks there, by default into `predicted_masks`. With this flag, any "
                "network whose output is a map gives masks, and a map of one channel is the foreground's score.",
            ),
            OVERWRITE,
            DEVICE,
            INFERENCE_PRECISION,
            ENGINE,
            *IMAGE_OPTIONS,
        ],
    ),
    "evaluate": (
        "Print a network's accuracy, or the other metrics of its task, on labeled data. If the run was given a "
        "table's columns, they are the default for any table that has them; an export does not keep them. See "
        "docs/guides/evaluation.md.",
        [
            *ANY_MODEL,
            RANDOM_WEIGHTS,
            Argument(
                "data",
                type=Path,
                metavar="DATA",
                help="A folder or table of labeled images, or a data config, whose augmentation, `multiplicity`, "
                "`batch_size` and `drop_last` are ignored.",
            ),
            switch("--json", "Prints one JSON object, with every class, in place of the tables."),
            Argument(
                "--task",
                type=str.lower,
                metavar="T",
                help="Scores an imported model's plain logits as `multilabel` or `regression`. By default a sigmoid "
                "is multi-label, a single number or a map of one channel is a regression, a map of several channels "
                "is a segmentation, and any other output is a classification.",
            ),
            CLASS_NAMES,
            SKIP_BAD,
            DEVICE,
            INFERENCE_PRECISION,
            ENGINE,
            COLUMNS,
            PREPROCESSING,
        ],
    ),
    "sample": (
        "Sample text from a character-level model. It runs one frame at a time, so prompts and samples may have any "
        "length. It refuses what cannot run that way: a bidirectional edge; a window, an FC edge or a softmax over "
        "frames; a bias for each frame; `LENGTHS`; initial states; other inputs; and two recurrent edges into a layer.",
        [
            Argument("model", type=Path, metavar="MODEL.pbtxt", help="A character-level model."),
            Argument(
                "--weights",
                type=Path,
                metavar="FILE",
                help="Takes the weights from a checkpoint or a folder, not from the model's newest finished run.",
            ),
            RANDOM_WEIGHTS,
            Argument(
                "--prompt",
                default="",
                metavar="TEXT",
                help="Prints this text, and continues it. Without it, the model starts as after a line break.",
            ),
            Argument(
                "--temperature",
                type=temperature,
                default=1.0,
                metavar="T",
                help="Divides the logits by T, by default 1. With 0, the likeliest character is taken.",
            ),
            Argument("--length", type=count, default=500, metavar="N", help="Adds N characters, by default 500."),
            Argument("--seed", type=seed, metavar="N", help="Makes the sample repeatable."),
            DEVICE,
            Argument(
                "--precision", type=fixed_precision, choices=PRECISIONS, help="Sets the precision, by default float32."
            ),
        ],
    ),
    "layers": (
        "List a network's layers, and its preprocessing. The table shows a sum as `a + b`, a concatenation as "
        "`[a | b]`, and a slice that is read as `layer[slice]`. With `--weights`, the preprocessing is what their run "
        "recorded.",
        ANY_MODEL,
    ),
    "import": (
        "Write any network as a .pbtxt and a checkpoint, ready to edit and fine-tune. The recipe for fine-tuning "
        "replaces any that the source had. The precision is bfloat16 with `--classes`, and otherwise a source "
        ".pbtxt's, or float32.",
        [
            *ANY_MODEL,
            RANDOM_WEIGHTS,
            Argument(
                "--output",
                type=Path,
                metavar="OUT.pbtxt",
                help="Names the model file, by default after the network. OUT.h5 gets the weights, and must stay "
                "beside it.",
            ),
            Argument(
                "--classes",
                metavar="N|PHOTOS",
                help="Replaces the head by a softmax for N classes, or for those of a folder or table, with a "
                "learning rate of 0.01. The new head reads the same layer through the same window, averages any "
                "pixels that remain, and takes the old output's name. Other outputs are dropped. A backbone gets a "
                "layer `classifier` after its output.",
            ),
            Argument(
                "--freeze",
                nargs="?",
                const="",
                metavar="LAYER",
                help="Freezes this layer and all that it depends on, with their batch-norm statistics, or without a "
                "name everything but the head. A transformer must be frozen at least up to its last attention.",
            ),
            OVERWRITE,
            COLUMNS,
            PREPROCESSING,
        ],
    ),
    "export": (
        "Write a network as ONNX. See docs/reference/onnx.md.",
        [
            *ANY_MODEL,
            RANDOM_WEIGHTS,
            Argument(
                "--output",
                type=Path,
                required=True,
                metavar="OUT.onnx",
                help="Names the file. Weights of over 2 GB go into OUT.onnx.data.",
            ),
            OVERWRITE,
            Argument("--layers", metavar="A,B", help="Makes these layers the outputs, in place of the network's."),
        ],
    ),
    "report": (
        "Write an HTML page of a run's curves, metrics, filters, mistakes and network. See docs/guides/reports.md.",
        [
            Argument(
                "run",
                type=Path,
                metavar="RUN",
                help="One of a run's files, or what their names start with. A folder, a model file or "
                "`CHECKPOINT_DIR/NAME` stands for its newest run. For an untrained model, the page draws the network.",
            ),
            Argument("--output", type=Path, metavar="OUT.html", help="Names the page, by default beside the run."),
            OVERWRITE,
            DEVICE,
        ],
    ),
    "profile": (
        "Time each kernel of a network's training step, or of its inference. A row gives one launch, timed alone, "
        "with the work that was fused into it. A step can be shorter than their sum, because its launches overlap on "
        "a GPU. Floor is the time of a launch's arithmetic or of its bytes, whichever is longer, at ceilings that are "
        "measured with a large convolution and a large copy. A launch whose operands fit the cache can beat its "
        "floor. A multiply-add counts as two FLOPs, and each operand's bytes count once. An adder's term counts as a "
        "float32 multiply-add without tensor cores.",
        [
            MODEL,
            Argument(
                "train",
                type=Path,
                nargs="?",
                metavar="TRAIN",
                help="A data config or a text. Without it, the data is random. Nothing is learned or saved.",
            ),
            switch(
                "--inference",
                "Times the forward pass of extraction on random images, with a .pbtxt's initial weights. Any other "
                "kind of model is always timed this way.",
            ),
            Argument(
                "--batch-size",
                type=count,
                metavar="N",
                help="Sets the batch size. The default is that of TRAIN, else of the model's `train_dataset`, else "
                "128. A step has one batch, whatever `accumulate_steps` is.",
            ),
            switch("--json", "Prints one JSON object in place of the tables."),
            DEVICE,
            PRECISION,
            ENGINE,
            *COMPILER_OPTIONS,
        ],
    ),
    "doctor": (
        "Check the installation and the devices, and say how to fix what is missing.",
        [
            Argument(
                "--device",
                metavar="D",
                help="Checks only this device, which must work. The default is `CUDAMAT_DEVICE`, else every device.",
            )
        ],
    ),
}


def arguments_for(command: str, **given: object) -> Namespace:
    """Returns a subcommand's arguments, with the default of each one that is not `given`."""
    parser = ArgumentParser()
    add_arguments(parser, COMMANDS[command][1])
    return Namespace(**vars(parser.parse_args(["MODEL"])) | given)
