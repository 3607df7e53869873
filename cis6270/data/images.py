"""Loading pictures, folders, IDX files and arrays as square tensors in [-1, 1]."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cis6270.console import InputError, whole_number
from cis6270.data import folders, labels
from cis6270.data.array_files import FORMS, IDX_FILES, choose_idx, open_idx, open_npy, open_npz
from cis6270.data.arrays import ArrayImages
from cis6270.data.pictures import PICTURES, Pictures, is_our_figure, refuse_unread
from cis6270.data.tables import from_tables
from cis6270.files import replacing
from cis6270.plots import to_bytes

MAX_SIZE = 1024
DIGITS = tuple("0123456789")


class ImageSet(NamedTuple):
    """Images [N, C, size, size] in [-1, 1]; if labelled, labels [N] that index `classes`."""

    images: Tensor
    labels: Tensor | None
    classes: tuple[str, ...]

    def numbered_as(self, classes: Sequence[str]) -> "ImageSet":
        """The same images, with labels that index a model's `classes`, matched by name."""
        if not classes:
            return ImageSet(self.images, None, ())
        if self.labels is None:
            raise InputError(f"the images have no labels, but the model has {len(classes)} classes")
        places = torch.tensor(labels.places_among(self.classes, classes))
        return ImageSet(self.images, places[self.labels], tuple(classes))

    def kept_on(self, device: torch.device) -> "ImageSet":
        """The same set on a CUDA device, if it takes less than a quarter of the free memory."""
        if device.type != "cuda" or 4 * self.images.nbytes > torch.cuda.mem_get_info(device)[0]:
            return self
        labels = None if self.labels is None else self.labels.to(device)
        return ImageSet(self.images.to(device), labels, self.classes)


class Found(NamedTuple):
    """Images that are not yet decoded. Their labels are read only by those who need them."""

    images: Pictures | ArrayImages
    read_labels: Callable[[], labels.Labels | None]


class OnlySamples(InputError):
    """A run's folder was given for images, and has none but its `samples`."""

    def __init__(self, samples: Path) -> None:
        super().__init__(f"{samples.parent} is a run's folder: for its samples, give {samples}")
        self.samples = samples


def load_images(
    path: str | Path, size: int = 28, channels: int | None = None
) -> tuple[Tensor, Tensor | None]:
    """Images in [-1, 1], and labels or None, from any form that docs/your_data.md lists.

    A label is the place of its class in sorted order, but the digits of an array keep their values.
    """
    if not str(path).strip():
        raise InputError("the path of the images is empty")
    found = find_images(Path(path).expanduser())
    data = read_image_set(found, size, channels)
    if isinstance(found.images, ArrayImages) and data.classes and set(data.classes) <= set(DIGITS):
        data = data.numbered_as(DIGITS)
    return data.images, data.labels


def save_images(
    path: str | Path, images: Tensor, labels: Tensor, classes: Sequence[str] | None = None
) -> None:
    """Write images in [-1, 1] as an 8-bit .npz. `labels` index `classes`; () means no labels."""
    pixels = to_bytes(images).numpy()
    arrays: dict[str, Any] = {"format": 1, "images": pixels, "value_range": (0, 255)}
    if classes is None or len(classes):
        arrays["labels"] = labels.cpu().numpy()
    if classes:
        arrays["classes"] = classes
    with replacing(Path(path).expanduser()) as file:
        np.savez(file, **arrays)


def read_image_set(
    found: Found, size: int, channels: int | None, limit: int | None = None, shuffle: bool = False
) -> ImageSet:
    """Decode the images; `limit` keeps that many, evenly spread over the set."""
    size = whole_number("size", size, least=1, most=MAX_SIZE)
    if channels is not None and (channels := whole_number("channels", channels)) not in (1, 3):
        raise InputError(f"channels must be 1 or 3, not {channels}")
    source, named = found.images, found.read_labels()
    count = min(len(source), limit or len(source))
    keep = np.arange(count) * len(source) // count
    if shuffle:
        keep = np.random.RandomState(0).permutation(keep)
    images = source.read(keep, size, channels or source.channels(keep))
    if named is None:
        return ImageSet(images, None, ())
    return ImageSet(images, torch.from_numpy(named.places[keep]), named.classes)


def find_images(path: Path) -> Found:
    """The images at `path`, a file or a folder."""
    if path.is_dir():
        return _find_in_folder(path)
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if path.suffix.lower() in PICTURES:
        if is_our_figure(path):
            raise InputError(f"{path} is a figure that one of our scripts drew, and not data")
        return Found(Pictures([path], path), lambda: None)
    refuse_unread([path], [])
    images = {".npy": open_npy, ".npz": open_npz}.get(path.suffix.lower(), open_idx)(path)
    return Found(images, images.read_labels)


def _find_in_folder(folder: Path) -> Found:
    files = folders.users_files(folder)
    others = [file for file in files if file.suffix.lower() not in PICTURES]
    pictures = [f for f in files if f.suffix.lower() in PICTURES and not is_our_figure(f)]
    if archives := [file for file in others if file.name.lower().endswith(IDX_FILES)]:
        archive = choose_idx(folder, archives)
        if pictures:
            raise InputError(f"{folder} holds both {archive} and pictures: give one or the other")
        return find_images(archive)
    refuse_unread(others, pictures)
    if not pictures:
        raise _no_pictures(folder, others)
    routes = folders.training_split(folder, pictures)
    pictures = [file for file in pictures if file in routes]
    folders.refuse_masks(pictures)
    classes = folders.folder_classes({file: routes[file] for file in pictures})
    images = Pictures(pictures, folder)

    def read_labels() -> labels.Labels | None:
        named = classes
        if len(set(classes.values())) < 2:
            homes = folders.homes(pictures)
            if listed := from_tables([file for file in others if file.parent in homes], pictures):
                named = dict(zip(pictures, listed, strict=True))
        return labels.from_names([named[file] for file, _ in images.pages]) if named else None

    return Found(images, read_labels)


def _no_pictures(folder: Path, others: list[Path]) -> InputError:
    arrays = [file for file in others if file.suffix.lower() in (".npy", ".npz")]
    if folders.is_run(folder):
        if folder / "samples.npz" in arrays:
            return OnlySamples(folder / "samples.npz")
        if not arrays:
            return InputError(f"{folder} is a run's folder, with no samples.npz and no pictures")
    advice = f"for an array, give the file, such as {arrays[0]}" if arrays else f"give {FORMS}"
    return InputError(f"{folder} holds no pictures (.png, .jpg, ...): {advice}")
