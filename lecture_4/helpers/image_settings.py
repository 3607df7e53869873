"""What an image model is and how it trains: the settings that its checkpoint keeps."""

from dataclasses import dataclass, replace

from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from cis6270.checkpoints import Checkpoint
from cis6270.data import TOY_CLASSES, ImageSet, image_source
from cis6270.files import reading
from cis6270.optimizers import Muon, learning_rate_factor
from cis6270.training import Trainer

# How a model was trained, if its checkpoint does not say.
UNSTATED = {"plain": True, "batch_size": 96, "lr": 8e-3}


@dataclass(frozen=True)
class Settings:
    """All that rebuilds a model, and trains it on. The defaults are for the toy images."""

    data: str | None = None
    size: int = 28
    channels: int = 1
    classes: tuple[str, ...] = TOY_CLASSES
    width: int = 24
    schedule: str = "edm"
    prediction_type: str = "x0"
    plain: bool = False
    batch_size: int = 64
    lr: float = 1e-2
    flips: bool = False

    def images(self, limit: int | None = None) -> ImageSet:
        """The data of a model with these settings, labelled as that model counts its classes."""
        found = image_source(self.data, self.size, self.channels, limit, bool(self.classes))
        return found.numbered_as(self.classes)

    @property
    def images_for_gaussian(self) -> int:
        """As many as fit in 64 MB, but no fewer than the Gaussian has patterns."""
        return max(128, min(4096, 2**24 // (self.channels * self.size**2)))


def saved_settings(saved: Checkpoint) -> Settings:
    with reading(saved.path, "checkpoint"):
        stated = Settings(**{**UNSTATED, **saved.config})
        return replace(stated, classes=tuple(saved.config["classes"]))


def trainer_for(model: nn.Module, settings: Settings, seed: int, precision: str) -> Trainer:
    """A trainer for a small network of images, whose loss a GPU may record and replay.

    Beside so small a network Muon's own work counts, and three iterations teach as well as five.
    """
    if settings.plain:
        return Trainer(model, settings.lr, seed, precision, replay=True)
    schedule = LambdaLR(Muon(model, settings.lr, momentum=0.8, iterations=3), learning_rate_factor)
    return Trainer(model, seed=seed, precision=precision, schedule=schedule, replay=True)
