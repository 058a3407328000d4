"""Compares pretrained ResNets with timm on a folder of images, each side through its own preprocessing.

A JSON line for each model has `same_top_class`, the fraction of images on which both agree, and `least_cosine`, the
lowest cosine similarity of an image's pooled features. timm always runs in true float32. The exit status is 1 if
float32 agrees on under 99% of the images, or any cosine is under 0.999 (0.99 in bfloat16, which has 3 bits fewer).
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from comparisons import min_cosine
from PIL import Image, ImageOps

import convnet
from convnet.cli.arguments import PRECISIONS
from convnet.data.images.listing import find_images

MODELS = ("hf:timm/resnet18.a1_in1k", "hf:timm/resnet50.a1_in1k")
MIN_AGREEMENT, MIN_COSINE, MIN_BFLOAT16_COSINE = 0.99, 0.999, 0.99
BATCH_SIZE = 20


@torch.no_grad()
def timm_outputs(name: str, paths: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns timm's pooled features and logits, computed on the CPU."""
    source = name.removeprefix("hf:")
    model = timm.create_model(f"{'local-dir' if Path(source).is_dir() else 'hf-hub'}:{source}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pooled = []
    for first in range(0, len(paths), BATCH_SIZE):
        images = [
            ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths[first : first + BATCH_SIZE]
        ]
        maps = model.forward_features(torch.stack([transform(image) for image in images]))
        pooled.append(model.forward_head(maps, pre_logits=True))
    features = torch.cat(pooled)
    return features.numpy(), model.fc(features).numpy()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help="hf:timm/NAME or hf:FOLDER")
    parser.add_argument("--device")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=["float32"])
    arguments = parser.parse_intermixed_args()
    paths, passes = find_images([arguments.folder]), []
    for name in arguments.models:
        features, logits = timm_outputs(name, paths)
        for precision in arguments.precision:
            network = convnet.load(name, device=arguments.device, precision=precision)
            ours = network.features(paths, ["global_pool", "fc"])
            agreement = float(np.mean(ours["fc"].argmax(1) == logits.argmax(1)))
            cosine = min_cosine(ours["global_pool"], features)
            line = {"model": name, "precision": precision, "photos": len(paths)}
            print(json.dumps(line | {"same_top_class": agreement, "least_cosine": round(cosine, 7)}), flush=True)
            threshold = MIN_BFLOAT16_COSINE if precision == "bfloat16" else MIN_COSINE
            passes.append(cosine >= threshold and (agreement >= MIN_AGREEMENT or precision != "float32"))
    return 0 if all(passes) else 1


if __name__ == "__main__":
    sys.exit(main())
