"""A stage for Lecture 5's scripts, on which oracles stand in for networks, data and training."""

import inspect
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import run_here
from torch import nn

import cis6270.data
from cis6270 import plots
from cis6270.data import ImageSet
from cis6270.runner import Run
from cis6270.training import Trainer
from lecture_3.helpers import animation
from lecture_4 import image_diffusion
from lecture_4.helpers import saved_models
from lecture_5 import fid


class Oracle:
    """A function in a model's place, which keeps what it was asked."""

    def __init__(self, answer):
        self.answer, self.calls = answer, []

    def __call__(self, x, t, condition=None):
        tracked = torch.is_grad_enabled()
        self.calls.append(SimpleNamespace(x=x.detach(), t=t, condition=condition, tracked=tracked))
        return self.answer(x, t.view(-1, *[1] * (x.ndim - 1)), condition)

    def __deepcopy__(self, memo):
        return self

    def all(self, name):
        return torch.cat([getattr(call, name) for call in self.calls])


class Shared(nn.Module):
    """Stands where DistributedDataParallel would: only what passes through it is shared."""

    def __init__(self, module):
        super().__init__()
        self.module, self.used = module, False

    def forward(self, *args, **kwargs):
        self.used |= torch.is_grad_enabled()
        return self.module(*args, **kwargs)


class Stage:
    """Class k's images are all `pictures[k]`, and `model` is the exact denoiser of each class.

    A set's distance is 10, plus 100 times its mean gap from the pictures of classes 0, 1, 2, ...
    """

    oracle = Oracle

    def __init__(self, patch, out):
        self.patch, self.out, self.data, self.seed = patch, out, None, torch.initial_seed()
        self.pictures = torch.rand(11, 1, 8, 8, generator=torch.Generator().manual_seed(1)) - 0.5
        self.use_model()
        self.scored, self.sheets, self.claims, self.trainers = [], {}, {}, []
        self._fit, build, require = Trainer.fit, Trainer.__init__, Run.require
        self.real_images = cis6270.data.image_source

        def build_shared(trainer, *args, **kwargs):
            build(trainer, *args, **kwargs)
            trainer.network = Shared(trainer.model)

        def fit(trainer, batch_loss, steps, *args, **kwargs):
            batch_loss()
            assert trainer.network.used, "under torchrun the ranks would train apart"
            self.trainers.append(SimpleNamespace(seed=trainer.seed, steps=steps))
            trainer.network = trainer.model
            return self.fits[len(self.trainers) - 1](trainer, batch_loss)

        def keep_claim(*args, **kwargs):
            claim = inspect.signature(require).bind(*args, **kwargs)
            claim.apply_defaults()
            self.claims[claim.arguments["name"].strip()] = SimpleNamespace(**claim.arguments)
            return require(*args, **kwargs)

        def save_if_a_network(run, kind, model, *config, save=saved_models.save_model):
            if isinstance(model, nn.Module):
                save(run, kind, model, *config)

        patch.setattr(saved_models, "save_model", save_if_a_network)
        patch.setattr(Trainer, "__init__", build_shared)
        patch.setattr(Trainer, "fit", fit)
        patch.setattr(Run, "require", keep_claim)
        patch.setattr(Run, "show", lambda *_: None)
        patch.setattr(image_diffusion, "shared_model", lambda run: self.model.to(run.device))
        for name, module in list(sys.modules.items()):
            if name.startswith(("lecture_", "cis6270")) and hasattr(module, "image_source"):
                patch.setattr(module, "image_source", self.images)
        patch.setattr(fid, "yardstick", lambda images, n: (images[:n], self.distance))
        for name in ("chart", "curves", "plane", "paths"):
            patch.setattr(plots, name, mock.Mock())
        patch.setattr(plots, "figure", lambda title, n, **_: (None, [mock.Mock()] * n))
        patch.setattr(plots, "image_sheet", self.keep_sheet)
        patch.setattr(animation, "animate_points", mock.Mock())

    def use_model(self, **settings):
        settings = image_diffusion.Settings(size=8, width=8, **settings)
        self.model = image_diffusion.ImageModel(settings).eval().requires_grad_(False)
        self.model.forward = Oracle(lambda x, t, labels: self.pictures[labels])

    def images(self, data, size, channels=None, limit=None, labelled=True):
        if self.data is not None and size == 8:
            return self.data
        if size != 8:
            return self.real_images(data, size, channels, 100)
        labels = torch.arange(600) % 10
        return ImageSet(self.pictures[labels], labels, cis6270.data.TOY_CLASSES)

    def distance(self, images):
        self.scored.append(images)
        return (
            10 + 100 * (images - self.pictures[torch.arange(len(images)) % 10]).abs().mean().item()
        )

    def keep_sheet(self, title, images, rows=(), columns=()):
        self.sheets.update(zip(rows, images, strict=True))

    def run(self, script, fits=(), *flags):
        """The script's report. Each `fit` is replaced, in turn, by `fits[i](trainer, loss)`."""
        self.fits, self.trainers = fits, []
        report = run_here(f"lecture_5/{script}.py", self.out, "--seed", self.seed, *flags)
        assert len(self.trainers) == len(fits)
        return report

    def really(self, steps):
        """A fit that does train."""
        return lambda trainer, loss: self._fit(trainer, loss, steps, quiet=True)

    @staticmethod
    def giving(model):
        """A fit that only hands back this model."""
        return lambda trainer, loss: model

    @staticmethod
    def losses(trainer, batch_loss, oracle, n):
        """n batches' losses, with the oracle in the network's place."""
        trainer.model.forward = oracle
        return torch.stack([batch_loss() for _ in range(n)])

    @staticmethod
    def assert_standard(z):
        """Mean 0 and variance 1, to five standard errors."""
        error = 5 / z.numel() ** 0.5
        assert z.mean().abs() < error and (z.std() - 1).abs() < error

    def device_of_first_loss(self, script):
        """Run with the meta device for --device. Like a GPU, it refuses tensors of the CPU."""

        def stop(trainer, batch_loss):
            raise SystemExit(batch_loss().device.type)

        self.patch.setattr("cis6270.runner.pick_device", lambda name: torch.device("meta"))
        with pytest.raises(SystemExit) as stopped:
            self.run(script, [stop])
        return stopped.value.code


@pytest.fixture
def stage(monkeypatch, tmp_path, isolated):
    return Stage(monkeypatch, tmp_path)
