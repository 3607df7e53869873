"""A class-conditional model of images, trained and sampled as a user of diffusers would."""

import time
from typing import NamedTuple

import diffusers
import torch
import torch.nn.functional as F
from diffusers.training_utils import EMAModel
from timing import finish
from torch import Tensor

from cis6270.data import ImageSet
from cis6270.optimizers import Muon
from lecture_4.helpers.image_drawing import images_at_once
from lecture_4.image_diffusion import clipped_error

NOISE = {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"}
TRAILING = {**NOISE, "timestep_spacing": "trailing"}
SDE = {**TRAILING, "algorithm_type": "sde-dpmsolver++"}
SAMPLERS = {
    "DDPM": lambda: diffusers.DDPMScheduler(**TRAILING),
    "2M": lambda: diffusers.DPMSolverMultistepScheduler(**TRAILING),
    "2M-SDE": lambda: diffusers.DPMSolverMultistepScheduler(**SDE),
    "2M-SDE, clipped": lambda: diffusers.DPMSolverMultistepScheduler(**SDE, thresholding=True),
}


class Peer(NamedTuple):
    widths: tuple[int, ...] = (16, 32, 64)
    batch: int = 32
    lr: float = 2e-3
    groups: int = 8  # of each GroupNorm
    modulation: str = "default"  # or "scale_shift"
    middle_times: bool = False  # logit-normal times, in place of uniform ones
    decay: float = 0.4  # the last share of the run, over which the rate falls to zero
    borrows: bool = False  # our optimiser and our clipped error

    def network(self, data: ImageSet) -> torch.nn.Module:
        channels, size = data.images.shape[1:3]
        return diffusers.UNet2DModel(
            size, channels, channels, block_out_channels=self.widths, layers_per_block=1,
            down_block_types=("DownBlock2D",) * len(self.widths),
            up_block_types=("UpBlock2D",) * len(self.widths),
            norm_num_groups=self.groups, resnet_time_scale_shift=self.modulation,
            add_attention=False, num_class_embeds=len(data.classes),
        ).to(data.images.device, memory_format=torch.channels_last)  # fmt: skip

    def train(self, data: ImageSet, seconds: float, seed: int) -> torch.nn.Module:
        """The averaged model, so many seconds after its making began."""
        torch.manual_seed(seed)
        began, model, device = time.perf_counter(), self.network(data), data.images.device
        if self.borrows:
            optimizer = Muon(model, self.lr, momentum=0.8, iterations=3)
        else:
            optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=True)
        ema = EMAModel(model.parameters(), 0.999, foreach=True)
        noising = diffusers.DDPMScheduler(**NOISE)
        while (done := (time.perf_counter() - began) / seconds) < 1:
            for group in optimizer.param_groups:
                group["lr"] = self.lr * min(done / 0.03, 1, (1 - done) / self.decay)
            rows = torch.randint(len(data.images), (self.batch,), device=device)
            z = torch.randn(self.batch, device=device)
            t = ((z.sigmoid() if self.middle_times else torch.special.ndtr(z)) * 999.99).long()
            x0 = data.images[rows]
            x = noising.add_noise(x0, eps := torch.randn_like(x0), t)
            v = model(x, t, data.labels[rows]).sample
            if self.borrows:  # v errs by 1 / sigma of what its x0 does
                sigma = (1 - noising.alphas_cumprod[t]).sqrt()[:, None, None, None]
                x0_hat = noising.get_velocity(v, x, t)  # a x - sigma v
                loss = (clipped_error(x0_hat, x0) / sigma).square().mean()
            else:
                loss = F.mse_loss(v, noising.get_velocity(x0, eps, t))
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            ema.step(model.parameters())
        ema.copy_to(model.parameters())
        finish(device)
        return model.eval()


@torch.no_grad()
def draw_peer(model: torch.nn.Module, sampler: str, labels: Tensor) -> Tensor:
    images, size = [], model.config.sample_size
    for batch in labels.to(model.device).split(images_at_once(size, model.device)):
        x = torch.randn(len(batch), model.config.in_channels, size, size, device=model.device)
        scheduler = SAMPLERS[sampler]()
        scheduler.set_timesteps(10)
        for t in scheduler.timesteps:
            x = scheduler.step(model(x, t.to(x.device), batch).sample, t, x).prev_sample
        images.append(x.clamp(-1, 1).cpu())
    return torch.cat(images)
