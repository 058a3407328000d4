"""Compares pretrained ResNets with timm on a folder of photos, each side through its own preprocessing.

A JSON line for each model has `same_top_class`, the share of photos on which the two agree, and `least_cosine`, the
lowest cosine similarity of a photo's pooled features. timm always runs in true float32. The exit status is 1 if
float32 agrees on under 99% of the photos, or any cosine is under 0.999 (0.99 in bfloat16, which has 3 bits fewer).
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps

import convnet
from convnet.commands.arguments import PRECISIONS
from convnet.data.images.listing import find_photos

MODELS = ("hf:timm/resnet18.a1_in1k", "hf:timm/resnet50.a1_in1k")
LEAST_SHARE, LEAST_COSINE, LEAST_BFLOAT16_COSINE = 0.99, 0.999, 0.99
BATCH = 20


@torch.no_grad()
def timms_results(name: str, photos: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The pooled features and the logits, from the CPU."""
    source = name.removeprefix("hf:")
    model = timm.create_model(f"{'local-dir' if Path(source).is_dir() else 'hf-hub'}:{source}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pooled = []
    for first in range(0, len(photos), BATCH):
        images = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in photos[first : first + BATCH]]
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
    photos, passes = find_photos([arguments.folder]), []
    for name in arguments.models:
        features, logits = timms_results(name, photos)
        for precision in arguments.precision:
            network = convnet.load(name, device=arguments.device, precision=precision)
            ours = network.features(photos, ["global_pool", "fc"])
            share = float(np.mean(ours["fc"].argmax(1) == logits.argmax(1)))
            mine, theirs = (rows.astype(np.float64) for rows in (ours["global_pool"], features))
            cosine = float(
                np.min((mine * theirs).sum(1) / np.linalg.norm(mine, axis=1) / np.linalg.norm(theirs, axis=1))
            )
            line = {"model": name, "precision": precision, "photos": len(photos)}
            print(json.dumps(line | {"same_top_class": share, "least_cosine": round(cosine, 7)}), flush=True)
            least_cosine = LEAST_BFLOAT16_COSINE if precision == "bfloat16" else LEAST_COSINE
            passes.append(cosine >= least_cosine and (share >= LEAST_SHARE or precision != "float32"))
    return 0 if all(passes) else 1


if __name__ == "__main__":
    sys.exit(main())
