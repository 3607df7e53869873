"""An experiment: the splits as the networks read them, and what a checkpoint says of them."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from cis6270.checkpoints import Checkpoint, require_same
from cis6270.field_settings import Settings, restore_settings
from lecture_4.helpers.batches import as_batch, fit_scales
from lecture_4.helpers.fields import Batch, Fields, Labels, Scale, in_chunks, to_unit
from lecture_4.helpers.life_cycle import other_data, same_data, sketch
from lecture_4.helpers.limits import check_fields_fit, has_room
from lecture_4.helpers.logbook import Logbook
from lecture_4.helpers.netcdf_flags import Layout

KIND = "conditional_diffusion"
MAY_CHANGE = ("batch_size", "ema_decay", "condition_dropout", "validate_every")  # at a resume
MOST_SET_ASIDE = 128  # one number for each channel needs no more


@dataclass(frozen=True, eq=False)
class Experiment:
    """Normalised fields, with the settings and scales that a checkpoint keeps."""

    settings: Settings
    scales: dict[str, Scale]
    training: Batch
    validation: Batch
    data: str | None  # a folder or a NetCDF file, or None for synthetic storms
    samples: int | None = None  # how many are held out, or None for every file
    set_aside: Batch | None = None
    layout: Layout | None = None  # of a NetCDF file
    guess_is_input: bool = False  # whether the first guess is among the condition's channels
    allows_doubts: bool = False  # whether doubtful files gave a warning, and no refusal
    logbook: Logbook = field(default_factory=Logbook)
    _kept: dict[torch.device, Batch] = field(default_factory=dict, init=False, repr=False)

    @property
    def calibration(self) -> Batch:
        """The samples, perhaps none, that are kept from training in order to fit the widening."""
        return self.set_aside or self.training.first(0)

    @property
    def labels(self) -> Labels:
        return (self.training or self.validation).labels

    @property
    def held_out(self) -> Batch:
        return self.validation.first(self.samples or len(self.validation))

    def config(self) -> dict[str, Any]:
        about: dict = {"settings": asdict(self.settings), "scales": self.scales, "data": self.data}
        about |= {"held_out": self.samples, "labels": self.labels._asdict()}
        about |= {"layout": self.layout.config() if self.layout else None}
        about |= {"allows_doubts": self.allows_doubts}
        return about | {"set_aside": batch_sketch(self.set_aside) if self.set_aside else None}

    def data_sketch(self) -> list[float] | None:
        if self.data is None:
            return None
        splits = self.training, self.validation, self.calibration
        return [number for split in splits if split for number in batch_sketch(split)]

    def description(self) -> tuple[str, dict[str, Any], list[float] | None]:
        """What a checkpoint says of itself: its kind, its config and its data's sketch."""
        return KIND, self.config(), self.data_sketch()

    def draw_batch(self, device: torch.device | str = "cpu") -> Batch:
        """Training samples, drawn at random. A GPU with room for them all gets them only once."""
        device = torch.device(device)
        if device not in self._kept:
            self._kept[device] = (
                self.training.to(device) if has_room(device, self.training) else self.training
            )
        return self._kept[device].at_random(self.settings.batch_size).to(device)

    def require_resumable(self, saved: Checkpoint, refitted: dict[str, Scale]) -> None:
        """Refuse other settings, and other data. `refitted` are the scales that this data gives."""
        recipe = {k: v for k, v in self.settings.recipe().items() if k not in MAY_CHANGE}
        require_same(saved.path, restore_settings(saved.config["settings"]).recipe(), recipe)
        same = bool(self.data) == bool(saved.config["data"])
        if same and self.data:  # a file with no sketch still shows its data by their scales
            pairs = ((refitted[key], self.scales[key]) for key in ("condition", "target"))
            same = all(torch.tensor(ours).allclose(torch.tensor(theirs)) for ours, theirs in pairs)
        if not same or (
            saved.data_sketch and not same_data(saved.data_sketch, self.data_sketch() or [])
        ):
            raise other_data(saved, self.data)


def batch_sketch(batch: Batch) -> list[float]:
    """Checkpoints hold sketches of maps in [0, 1], followed by their masks."""

    def read(part: Tensor) -> Tensor:
        return to_unit(part) if part.is_floating_point() else part

    maps = batch.condition, batch.target, batch.era5
    masks = batch.condition_mask, batch.target_mask, batch.era5_mask
    return sketch((part for part in maps + masks if part is not None), read)


def set_aside_count(samples: int, settings: Settings) -> int:
    """How many of so many training samples, the last ones, are kept for the widening."""
    return min(samples // 10, MOST_SET_ASIDE) if settings.residual else 0


def with_set_aside(training: Fields, settings: Settings) -> tuple[Fields, Fields]:
    """What is left to train on, and what is set aside."""
    left = len(training) - set_aside_count(len(training), settings)
    return training.first(left), training.take(slice(left, None))


def scales_for(training: Fields, settings: Settings) -> dict[str, Scale]:
    return fit_scales(training, settings.robust_scaling, own_masks=settings.residual)


def normalised(fields: Fields, scales: dict[str, Scale], settings: Settings) -> Batch:
    """The fields as a model with these settings reads them."""
    return as_batch(fields, scales, clip=not settings.residual)


def experiment_from(
    settings: Settings,
    training: Fields,
    held_out: Fields,
    calibration: Fields | None = None,
    data: str | None = None,
    scales: dict[str, Scale] | None = None,
) -> Experiment:
    """Normalise the splits, by the training split's scales unless given others.

    With no `calibration`, a residual model sets the last tenth of `training` aside.
    """
    if calibration is None:
        training, calibration = with_set_aside(training, settings)
    check_fields_fit(training, held_out, calibration)
    scales = scales or scales_for(training, settings)
    validation = normalised(held_out, scales, settings)
    trained_on = normalised(training, scales, settings) if training else validation.first(0)
    aside = normalised(calibration, scales, settings) if calibration and settings.residual else None
    channels, generated = validation.condition.shape[1] + 1, validation.target.shape[1]
    settings = replace(settings, condition_channels=channels, generated_channels=generated)
    told = _guess_is_input(in_chunks(held_out)[0])
    return Experiment(settings, scales, trained_on, validation, data, None, aside, None, told)


def _guess_is_input(fields: Fields) -> bool:
    """Whether each channel of the first guess equals one of the condition's, where both exist."""

    def equal(guess: Tensor, channel: Tensor) -> bool:
        both = guess.isfinite() & channel.isfinite()
        return bool(both.any()) and guess[both].allclose(channel[both], rtol=1e-3)

    if fields.era5_wind_speed is None:
        return False
    guesses, channels = fields.era5_wind_speed.unbind(1), fields.condition.unbind(1)
    return all(any(equal(guess, channel) for channel in channels) for guess in guesses)
