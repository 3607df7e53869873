"""What each ingredient of the image model buys: the recipe with one taken out at a time.

    python benchmarks/image_recipe.py FOLDER drawings photographs [--device cuda] [--seeds 3]

Every row trains for the same number of steps, in float32, and gives its mean over the seeds.
"""

import argparse
from contextlib import ExitStack
from unittest.mock import patch

import torch
from image_judges import DATA, labels_for, make_judge, settings_for, split
from timing import row, start
from torch import Tensor

from cis6270.runner import pick_device
from cis6270.training import Trainer
from lecture_3.preconditioning import edm_coefficients
from lecture_4 import image_diffusion as image

STEPS = 800


def mean_of_squares(x0_hat: Tensor, x0: Tensor, w: Tensor) -> Tensor:
    return (w * (image.clipped_error(x0_hat, x0) ** 2).mean(dim=(1, 2, 3))).mean()


def with_adamw(model: torch.nn.Module, settings: object, seed: int, precision: str) -> Trainer:
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3, betas=(0.9, 0.99), fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    return Trainer(model, seed=seed, precision=precision, schedule=warm_up, replay=True)


NO_GAUSSIAN = [  # then g = 0, and the factors are those for whole pixels
    patch.object(image.GaussianDenoiser, "fit", lambda *_: None),
    patch.object(image.ImageModel, "coefficients", lambda _, t: edm_coefficients(t, 0.8)),
]
WITHOUT = {
    "nothing": [],
    "the Gaussian": NO_GAUSSIAN,
    "the clipped error": [patch.object(image, "clipped_error", torch.sub)],
    "the root": [patch.object(image, "pixel_loss", mean_of_squares)],
    "those three: --plain": [],
    "Muon, for AdamW": [patch.object(image, "trainer_for", with_adamw)],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help=DATA)
    parser.add_argument("--device", type=pick_device, default="cpu")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    start("data", "taken out", "classifier", "edges")
    for name in args.data:
        data, test = split(name)
        judge = make_judge(data, test)
        for ingredient, changes in WITHOUT.items():
            settings, found = settings_for(data, plain="plain" in ingredient), []
            for seed in range(2, 2 + args.seeds):
                with ExitStack() as stack:
                    for change in changes:
                        stack.enter_context(change)
                    trainer, loss = image.prepare(settings, data, args.device, seed, "float32")
                    found.append(judge(trainer.fit(loss, STEPS, True).draw(labels_for(data))))
            row(name, ingredient, *torch.tensor(found).mean(dim=0).tolist())
