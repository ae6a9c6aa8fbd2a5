"""Says what is in a photo, with a pretrained ResNet-18.

pip install onnx pillow huggingface_hub safetensors
python examples/classify_photo.py cat.jpg
"""

import argparse

import numpy as np
import pretrained
from PIL import Image, ImageOps

import kscript as ks

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


@ks.function
def as_input(pixels):
    return ((pixels.astype(np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


@ks.function
def softmax(x):
    weights = np.exp(x - x.max())
    return weights / weights.sum()


def read_photo(path):
    """Upright, and cropped to a square in the middle."""
    with Image.open(path) as photo:
        return np.asarray(ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), (224, 224), bleed=0.025))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", nargs="+", metavar="PHOTO")
    try:
        photos = {path: read_photo(path) for path in parser.parse_args().photos}
    except OSError as error:
        parser.error(str(error))
    model, labels = ks.build(ks.from_onnx(pretrained.resnet(18))), pretrained.imagenet_labels()
    for path, pixels in photos.items():
        chances = softmax(model(as_input(pixels))[0])
        print(path, *(f"{chances[best]:7.1%}  {labels[best]}" for best in np.argsort(-chances)[:3]), sep="\n")


if __name__ == "__main__":
    main()
