"""Sets of images, each with real ones held out, and the judges of samples against those."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from cis6270.data import ImageSet, image_source, load_images, resize, toy_dataset
from lecture_4.helpers.classifier import train_classifier
from lecture_4.helpers.image_settings import Settings
from lecture_5.fid import fid, gather
from lecture_5.helpers.features import feature_network

SAMPLES = 2000
DATA = "drawings, photographs, a folder of MNIST's four files, or any labelled images"
PHOTOGRAPHS = "astronaut coffee chelsea rocket hubble_deep_field immunohistochemistry retina"
Judge = Callable[[Tensor], list[float]]


def photograph_crops() -> ImageSet:
    """5,600 colour crops of 32 x 32 from scikit-image's photographs, which are the classes."""
    import skimage.data

    crops, draws, names = [], torch.Generator().manual_seed(0), tuple(PHOTOGRAPHS.split())
    for name in names:
        whole = torch.tensor(getattr(skimage.data, name)()).permute(2, 0, 1)[None] / 127.5 - 1
        shrink = 160 / min(whole.shape[2:])
        small = F.interpolate(whole, scale_factor=shrink, mode="bilinear", antialias=True)[0]
        corners = [torch.randint(side - 31, (800,), generator=draws) for side in small.shape[1:]]
        crops += [small[:, i : i + 32, j : j + 32] for i, j in zip(*corners, strict=True)]
    return ImageSet(torch.stack(crops), torch.arange(len(names)).repeat_interleave(800), names)


def split(name: str) -> tuple[ImageSet, Tensor]:
    """The images to train on, and those to compare with: a test file's, or else three in ten."""
    if name == "drawings":
        return Settings().images(), toy_dataset(10_000, seed=9)[0]
    data = photograph_crops() if name == "photographs" else image_source(name, 28)
    for test in Path(name).glob("t10k-images*"):
        return data, load_images(test)[0]
    order = torch.randperm(len(data.images), generator=torch.Generator().manual_seed(0))
    test, rest = order.tensor_split([3 * len(order) // 10])
    return ImageSet(data.images[rest], data.labels[rest], data.classes), data.images[test]


def make_judge(data: ImageSet, test: Tensor) -> Judge:
    """Frechet distances to `test`, in the features of a classifier of `data`, and of `edges`."""
    classifier = train_classifier(data.images, data.labels, 1500)[:-1]
    networks = [lambda images: classifier(resize(images, 28)), feature_network("edges").embed]
    real = [gather([network(test)]) for network in networks]
    return lambda x: [fid(gather([net(x)]), r) for net, r in zip(networks, real, strict=True)]


def labels_for(data: ImageSet) -> Tensor:
    return torch.arange(SAMPLES) % len(data.classes)


def settings_for(data: ImageSet, **changes: object) -> Settings:
    channels, size = data.images.shape[1:3]
    return Settings(size=size, channels=channels, classes=data.classes, **changes)
