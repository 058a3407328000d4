"""Compares pretrained models with timm or transformers on a folder of images, each side through its own preprocessing.

A JSON line for each model has `same_top_class`, the fraction of images on which both agree, and `least_cosine`, the
lowest cosine similarity of an image's embedding. A backbone has no classes, so its largest feature stands for the top
class. The source always runs in true float32, on a GPU if PyTorch has one. The exit status is 1 if float32 agrees on
under 99% of the images, or any cosine is under 0.999 (0.99 in bfloat16, which has 3 bits fewer).
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import hub_sources
import numpy as np
import torch
from comparisons import min_cosine
from PIL import Image, ImageOps

import convnet
from convnet.cli.arguments import PRECISIONS
from convnet.data.images.listing import find_images

MODELS = (
    "hf:timm/resnet18.a1_in1k",
    "hf:timm/resnet50.a1_in1k",
    "hf:timm/efficientnet_b0.ra_in1k",
    "hf:timm/mobilenetv3_small_100.lamb_in1k",
    "hf:timm/mobilenetv4_conv_small.e2400_r224_in1k",
    "hf:timm/convnext_atto.d2_in1k",
    "hf:timm/convnext_tiny.fb_in1k",
    "hf:facebook/dinov2-small",
    "hf:google/vit-base-patch16-224",
    "hf:microsoft/resnet-50",
)
MIN_AGREEMENT, MIN_COSINE, MIN_BFLOAT16_COSINE = 0.99, 0.999, 0.99
BATCH_SIZE = 20


def source_outputs(source: str, paths: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the source's embeddings and outputs."""
    model, transform = hub_sources.load(source)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    device, results = "cuda" if torch.cuda.is_available() else "cpu", []
    for first in range(0, len(paths), BATCH_SIZE):
        images = [
            ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths[first : first + BATCH_SIZE]
        ]
        x = torch.stack([transform(image) for image in images])
        results.append(hub_sources.run(model.to(device), x.to(device)))
    embeddings, outputs = (torch.cat(batches).cpu().numpy() for batches in zip(*results, strict=True))
    return embeddings, outputs


def compare(name: str, source: str, paths: list[str], device: str | None, precisions: list[str]) -> bool:
    """Prints a line for each precision, and returns whether all of them pass."""
    embeddings, outputs = source_outputs(source, paths)
    passes = []
    for precision in precisions:
        network = convnet.load(f"hf:{source}", device=device, precision=precision)
        ours = network.features(paths, ["embedding", "output"])
        agreement = float(np.mean(ours["output"].argmax(1) == outputs.argmax(1)))
        cosine = min_cosine(ours["embedding"].reshape(len(paths), -1), embeddings)
        line = {"model": name, "precision": precision, "photos": len(paths)}
        print(json.dumps(line | {"same_top_class": agreement, "least_cosine": round(cosine, 7)}), flush=True)
        threshold = MIN_BFLOAT16_COSINE if precision == "bfloat16" else MIN_COSINE
        passes.append(cosine >= threshold and (agreement >= MIN_AGREEMENT or precision != "float32"))
    return all(passes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER")
    kinds = "hf:OWNER/NAME, hf:FOLDER, or random:NAME for any name of hub_variants.py with random weights"
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help=kinds)
    parser.add_argument("--device")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=["float32"])
    arguments = parser.parse_intermixed_args()
    paths, passes = find_images([arguments.folder]), []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as source:
            if name.startswith("random:"):
                hub_sources.save_random(name.removeprefix("random:"), Path(source))
            else:
                source = name.removeprefix("hf:")
            passes.append(compare(name, source, paths, arguments.device, arguments.precision))
    return 0 if all(passes) else 1


if __name__ == "__main__":
    sys.exit(main())
