"""The course's one training loop, and the moving average of weights that it keeps."""

import copy
import hashlib
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from cis6270.console import InputError, progress
from cis6270.optimizers import Muon, autocast, is_mixed, learning_rate_factor
from cis6270.ranks import Ranks
from cis6270.replay import Replay
from cis6270.stopping import StopRequests, stopped

RATE, SAVE_SECONDS = 5e-3, 30.0
UNREAD = 50  # losses that may stay on an accelerator, which stands idle whenever we read one
HALVES = torch.float16, torch.bfloat16


class EMA:
    """A frozen copy of a model, whose weights trail the model's by an exponential average."""

    def __init__(self, model: nn.Module, decay: float = 0.999, warmup: bool = True) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"decay must lie in [0, 1], not {decay}")
        # A normalised layer may hold its last computed weight, which deepcopy alone would refuse.
        held = (value for layer in model.modules() for value in vars(layer).values())
        computed = {id(v): v.detach() for v in held if isinstance(v, Tensor) and not v.is_leaf}
        self.model = copy.deepcopy(model, computed).eval().requires_grad_(False)
        self.decay, self.warmup, self.updates = decay, warmup, 0
        # Half precision would round each small step away, so such weights are averaged here.
        self._precise: dict[int, Tensor] = {}

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        """Call after each optimiser step. Warm-up forgets the random initial weights quickly."""
        ceiling = (1 + self.updates) / (10 + self.updates) if self.warmup else 1
        share = 1 - min(self.decay, ceiling)
        pairs = zip(self.model.parameters(), model.parameters(), strict=True)
        averages: list[Tensor] = []
        weights: list[Tensor] = []
        for index, (average, weight) in enumerate(pairs):
            if average.dtype in HALVES:
                before = self._precise.get(index, average).to(average.device, torch.float32)
                self._precise[index] = before.lerp(weight.float(), share)
                average.copy_(self._precise[index])
            elif average.is_floating_point() or average.is_complex():
                averages.append(average)
                weights.append(weight if weight.dtype == average.dtype else weight.to(average))
            else:
                average.copy_(weight)
        if averages:
            torch._foreach_lerp_(averages, weights, share)  # on a GPU, one kernel for them all
        for ours, theirs in zip(self.model.buffers(), model.buffers(), strict=True):
            ours.copy_(theirs)
        self.updates += 1

    def state_dict(self) -> dict[str, Any]:
        weights = self.model.state_dict()
        return {"weights": weights, "updates": self.updates, "precise": dict(self._precise)}

    def restore(self, state: dict[str, Any] | None, model: nn.Module) -> None:
        """Load a saved average; without one, start from the weights of `model`."""
        state = state or {"weights": model.state_dict(), "updates": 0}
        load_weights(self.model, state["weights"])
        self.updates, self._precise = state["updates"], dict(state.get("precise", {}))


def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Load strictly, whether or not either side is wrapped by torch.compile or DDP."""

    def bare(name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in ("_orig_mod", "module"))

    names = {bare(name): name for name in model.state_dict()}
    model.load_state_dict({names.get(bare(name), name): value for name, value in weights.items()})


def own_generator(device: torch.device) -> AbstractContextManager[None]:
    """Whatever is seeded or drawn inside, the caller's next draws are what they would have been."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    count = torch.get_device_module(device).device_count()
    return torch.random.fork_rng(range(count), device_type=device.type)


def seed_step(seed: int, step: int, rank: int, device: torch.device) -> None:
    """Seed torch from (seed, step, rank), so that a step's batch and noise depend on no more."""
    number = int.from_bytes(hashlib.sha256(f"{seed}:{step}:{rank}".encode()).digest()[:7])
    torch.default_generator.manual_seed(number)  # quicker than seeding every backend
    if device.type == "cuda":
        torch.cuda.manual_seed_all(number)
    elif device.type != "cpu":
        torch.manual_seed(number)


def require_finite(loss: float, step: int) -> None:
    """Stop before spoilt weights are saved. On a CPU, that is before they are spoilt."""
    if not math.isfinite(loss):
        raise InputError(f"the loss is {loss} at step {step}: check the data, or lower the rate")


def require_more_steps(done: int, steps: int) -> None:
    if steps <= done:
        raise InputError(f"the checkpoint has made {done} steps; --steps is the total, so raise it")


def _optimise(
    model: nn.Module,
    lr: float | None,
    optimizer: torch.optim.Optimizer | None,
    schedule: LRScheduler | None,
) -> tuple[torch.optim.Optimizer, LRScheduler | None]:
    """The user's optimiser and schedule, as they are; failing both, ours."""
    optimizer = optimizer or (schedule.optimizer if schedule else None)
    if optimizer is None:
        if any(weight.dtype in HALVES for weight in model.parameters()):
            raise ValueError(
                "half-precision weights would round their updates away: "
                'keep them in float32, and pass precision="bfloat16"'
            )
        optimizer = Muon(model, RATE if lr is None else lr)
        return optimizer, LambdaLR(optimizer, learning_rate_factor)
    groups = optimizer.param_groups
    if schedule and schedule.optimizer is not optimizer:
        raise ValueError("the schedule belongs to another optimiser")
    if lr is not None and any(group.get("initial_lr", group["lr"]) != lr for group in groups):
        raise ValueError(f"lr is {lr}, but the optimiser has a rate of its own: give only one")
    if {*model.parameters()}.isdisjoint(weight for group in groups for weight in group["params"]):
        raise ValueError("the optimiser holds none of this model's parameters")
    return optimizer, schedule


class Trainer:
    """A model with its optimiser, moving average and history.

    Build the loss on `.network`, which under torchrun is the model inside DistributedDataParallel.
    Each step has its own seed, so ranks differ, and on a CPU a resumed run repeats an unbroken one
    bit for bit. With no `seed`, the state of torch's generator at the first step stands for one.

    `replay=True` promises that the batch's loss does the same at each step, but for what it draws
    from torch's generator. On one CUDA device it is then recorded once, and replayed.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float | None = None,
        seed: int | None = None,
        precision: str = "float32",
        optimizer: torch.optim.Optimizer | None = None,
        schedule: LRScheduler | None = None,
        ema: EMA | None = None,
        replay: bool = False,
    ) -> None:
        if not any(weight.requires_grad for weight in model.parameters()):
            raise ValueError("the model has nothing to train: call requires_grad_() on it")
        self.model, self.seed = model, seed
        self.device = next(model.parameters()).device
        self.precision = "bfloat16" if is_mixed(self.device, precision) else "float32"
        self.optimizer, self.schedule = _optimise(model, lr, optimizer, schedule)
        self.ranks = Ranks(self.device)
        self.network = self.ranks.share(model)  # which gives every rank the first one's weights
        self.ema = ema or EMA(model)
        self.losses = []
        self.replay = replay and self.device.type == "cuda" and self.ranks.count == 1
        self._recording: tuple[Callable[[], Tensor], Replay] | None = None

    @property
    def losses(self) -> list[float]:
        """The loss of each step so far."""
        self._read_losses()
        return self._losses

    @losses.setter
    def losses(self, losses: list[float]) -> None:
        self._losses = losses
        self._unread: list[Tensor] = []

    def _read_losses(self) -> None:
        unread, self._unread = self._unread, []
        for loss in torch.stack(unread).tolist() if unread else []:
            value = self.ranks.mean(loss)
            require_finite(value, len(self._losses) + 1)
            self._losses.append(value)

    def _backward(self, batch_loss: Callable[[], Tensor]) -> Tensor:
        with autocast(self.device, self.precision):
            loss = batch_loss()
        self.optimizer.zero_grad()
        loss.backward()
        if self.replay and isinstance(self.optimizer, Muon):
            self.optimizer.steer()  # most of its kernels, which are best recorded too
        return loss.detach().reshape(())

    def _gradients(self, batch_loss: Callable[[], Tensor]) -> Tensor:
        if not self.replay:
            return self._backward(batch_loss)
        if self._recording is None or self._recording[0] != batch_loss:
            self._recording = batch_loss, Replay(partial(self._backward, batch_loss), self.model)
        return self._recording[1]()

    @torch.inference_mode(False)
    @torch.enable_grad()
    def step(self, batch_loss: Callable[[], Tensor]) -> None:
        """One update, on the loss of a batch that `batch_loss` draws with torch's generator."""
        with own_generator(self.device):
            if self.seed is None:
                self.seed = int(torch.randint(2**31 - 1, ()))
            done = len(self._losses) + len(self._unread)
            seed_step(self.seed, done, self.ranks.number, self.device)
            loss = self._gradients(batch_loss)
            self._unread.append(loss)
            if self.device.type == "cpu" or self.ranks.count > 1 or len(self._unread) == UNREAD:
                self._read_losses()
            if self.replay and isinstance(self.optimizer, Muon):
                self.optimizer.step(steered=True)
            else:
                self.optimizer.step()
        if self.schedule and not isinstance(self.schedule, ReduceLROnPlateau):
            self.schedule.step()
        self.ema.update(self.model)

    def fit(
        self,
        batch_loss: Callable[[], Tensor],
        steps: int,
        quiet: bool = False,
        save: Callable[[dict[str, Any]], object] | None = None,
        after_step: Callable[[int], None] | None = None,
    ) -> Any:
        """Train until `steps` updates have been made in all, and return the averaged model.

        `save` is handed the state twice a minute, at the end, and on a request to stop.
        """
        saved_at, done = time.monotonic(), len(self.losses)
        if steps < done:
            raise ValueError(f"steps is the total, so it cannot be {steps} after {done} updates")
        if isinstance(self.schedule, ReduceLROnPlateau) and not after_step:
            raise ValueError("a plateau schedule needs a score: step it with one in `after_step`")
        self.model.train()
        bar = progress(range(done + 1, steps + 1), "training", quiet, initial=done, total=steps)
        with bar, StopRequests() as requests:
            for step in bar:
                self.step(batch_loss)
                if after_step:
                    after_step(step)
                if self._losses:
                    bar.set_postfix_str(f"loss {self._losses[-1]:.4f}", refresh=False)
                stop = self.ranks.largest(requests.received)
                due = stop or step == steps or time.monotonic() > saved_at + SAVE_SECONDS
                if save and due and self.ranks.number == 0:
                    save(self.state_dict())
                    saved_at = time.monotonic()
                if stop:
                    break
        self._read_losses()
        if stop := self.ranks.largest(requests.received):  # one may have come in the last save
            raise stopped(stop, len(self.losses), saved=bool(save))
        return self.ema.model

    def state_dict(self) -> dict[str, Any]:
        self._read_losses()
        if not all(weight.isfinite().all() for weight in self.model.parameters()):
            raise InputError(f"the weights are not finite at step {len(self.losses)}; not saved")
        return {
            "weights": self.model.state_dict(),
            "ema": self.ema.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "schedule": self.schedule.state_dict() if self.schedule else {},
            "losses": torch.tensor(self.losses, dtype=torch.float64),
            "seed": self.seed,
        }

    def resume(self, state: dict[str, Any], steps: int) -> None:
        """Take up a saved state, in order to train on to `steps` in all."""
        if missing := sorted({"optimizer", "schedule", "losses", "seed"} - state.keys()):
            raise InputError(f"the checkpoint cannot be resumed: it has no {', '.join(missing)}")
        require_more_steps(len(state["losses"]), steps)
        load_weights(self.model, state["weights"])
        self.ema.restore(state.get("ema"), self.model)
        self.optimizer.load_state_dict(state["optimizer"])
        if self.schedule:
            self.schedule.load_state_dict(state["schedule"])
        self.losses, self.seed = state["losses"].tolist(), state["seed"]
        self._recording = None  # it would go on with the optimiser's former tensors

    def leave_group(self) -> None:
        """Under torchrun, end every process but the first, which goes on to report."""
        self.network = self.model
        self.ranks.disband()
