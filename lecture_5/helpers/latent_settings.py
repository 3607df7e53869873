"""What a latent model's checkpoint keeps: its images' settings, and its own networks' sizes."""

from dataclasses import dataclass, replace

from cis6270.checkpoints import Checkpoint
from lecture_4.helpers.image_settings import Settings, saved_settings

# The sizes of a model whose checkpoint does not say.
UNSTATED = {"coder_width": 16, "patch": 1, "token_width": 64, "depth": 3}


@dataclass(frozen=True)
class LatentSettings(Settings):
    """All that rebuilds a latent model. Of Lecture 4's settings it needs those of the images."""

    coder_width: int = 24  # channels of the autoencoder's first layer
    patch: int = 2  # a token holds patch x patch places of the autoencoder's grid
    token_width: int = 96  # channels of a token inside the transformer
    depth: int = 3  # the transformer's blocks


def saved_latent_settings(saved: Checkpoint) -> LatentSettings:
    config = {**UNSTATED, **saved.config}
    sizes = {name: config.pop(name) for name in UNSTATED}
    of_images = saved_settings(saved._replace(config=config))
    return replace(LatentSettings(**vars(of_images)), **sizes)
