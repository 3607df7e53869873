"""The autoencoders, the transformer, and the way from images to latents and back."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import close, make_run
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from cis6270.data import TOY_CLASSES, ImageSet
from lecture_3.preconditioning import EDMPreconditioner
from lecture_4.conditional_unet import sinusoidal_embedding
from lecture_4.helpers.image_settings import Settings
from lecture_5.helpers.latent_settings import LatentSettings
from lecture_5.latent_diffusion import (
    Autoencoder,
    LatentModel,
    Transformer,
    TransformerBlock,
    linear_autoencoder,
    load_model,
)

SCALE, SHIFT = torch.tensor([0.1, 2, 30, 5]), torch.tensor([3.0, -7, 20, 0])


def rearranging(coder, error=0.0):
    """Make the 64 pixels 16 tokens, whose four channels differ greatly in size and in place."""
    coder.encode = lambda images: images.reshape(-1, 16, 4) * SCALE + SHIFT
    coder.decode = lambda z, size: ((z - SHIFT) / SCALE).reshape(-1, 1, size, size) + error
    return coder


def rearranged(trainer, batch_loss):
    return rearranging(trainer.model).eval()


def randomised(module):
    for weight in module.parameters():
        nn.init.normal_(weight, std=0.3)
    return module.double()


def plain_block(block, x, embedding):
    """adaLN around torch's own attention of four heads, and around the MLP."""
    width = x.shape[2]
    attention = nn.MultiheadAttention(width, 4, batch_first=True).double()
    attention.in_proj_weight, attention.in_proj_bias = block.qkv.weight, block.qkv.bias
    attention.out_proj = block.out
    controls = block.modulation(embedding).view(-1, 1, 2, 3, width)
    for branch, f in enumerate([lambda h: attention(h, h, h)[0], block.mlp]):
        shift, scale, gate = controls[:, :, branch].unbind(2)
        centred = x - x.mean(dim=2, keepdim=True)
        normal = centred / (centred.square().mean(dim=2, keepdim=True) + 1e-5).sqrt()
        x = x + gate * f((1 + scale) * normal + shift)
    return x


@given(st.integers(0, 7))
def test_a_linear_autoencoder_loses_the_discarded_eigenvalues(m):
    x = torch.cat([torch.eye(6), -torch.eye(6)]).double() * (6 * torch.arange(1, 7)).sqrt()
    x = x @ torch.linalg.qr(torch.randn(6, 6).double())[0] + torch.randn(6)  # eigenvalues 1..6
    rebuilt, discarded = linear_autoencoder(x, m)
    close([discarded, (rebuilt - x).square().sum(1).mean()], [sum(range(7 - m))] * 2, atol=1e-5)


@pytest.mark.parametrize("size, channels, tokens", [(8, 1, 1), (17, 3, 4), (28, 1, 4), (33, 2, 9)])
def test_an_image_of_any_size_comes_back_in_its_own_shape(size, channels, tokens):
    coder, images = Autoencoder(channels), torch.randn(2, channels, size, size)
    assert coder.encode(images).shape == (2, tokens, 16)
    assert coder.decode(coder.encode(images), size).shape == images.shape


@given(st.integers(8, 33), st.integers(1, 3))
def test_decoding_puts_each_token_back_where_it_came_from(size, patch):
    coder, images = Autoencoder(1, patch=patch), torch.rand(2, 1, size, size)
    coder.encoder, coder.decoder = nn.PixelUnshuffle(8), nn.PixelShuffle(8)
    tokens = coder.encode(images)
    assert torch.equal(coder.decode(tokens, size), images)
    corner = images[:, 0, : 8 * patch, : 8 * patch].flatten(1)  # the first token holds just this
    assert torch.equal(tokens[:, 0].topk(corner.shape[1]).values, corner.sort(1, True).values)
    assert (tokens[tokens < 0] == -1).all() and (tokens >= 0).sum() == images.numel()  # black pads


def test_a_new_block_is_the_identity_and_can_still_learn():
    block, x = TransformerBlock(8), torch.randn(2, 3, 8)
    y = block(x, torch.randn(2, 8))
    y.square().sum().backward()
    assert torch.equal(x, y) and block.modulation.weight.grad.abs().sum() > 0


def test_one_open_gate_in_a_new_block_fails_the_run(stage, monkeypatch):
    def all_but_the_last(weight):
        weight.detach().zero_().view(-1)[-1] = 1

    monkeypatch.setattr(nn.init, "zeros_", all_but_the_last)
    with pytest.raises(SystemExit, match="largest change"):
        stage.run("latent_diffusion", [rearranged, lambda t, _: t.ema.model], "--samples", 2)


def test_a_block_is_plain_attention_and_then_a_plain_mlp():
    block = randomised(TransformerBlock(8))
    x, embedding = torch.randn(3, 5, 8).double(), torch.randn(3, 8).double()
    close(block(x, embedding), plain_block(block, x, embedding).detach())
    assert block.mlp[0].weight.shape == (16, 8)


def test_the_transformer_hears_of_place_time_and_class():
    network = Transformer(5, 3, classes=2, width=8, depth=2)
    for block in network.blocks:
        nn.init.normal_(block.modulation.weight, std=0.3)
    x, t, labels = torch.randn(3, 5, 3), torch.tensor([-1, 0.1, 0.8]), torch.tensor([1, 0, 2])
    embedding = F.silu(network.time(sinusoidal_embedding(10 * t, 32)) + network.label(labels))
    h = network.read(x) + network.position
    for block in network.blocks:
        h = block(h, embedding)
    close(network(x, t, labels), network.write(h).detach(), atol=1e-6)
    close(network(x, t), network(x, t, torch.full([3], 2)).detach(), atol=1e-6)  # none is "any"


def test_positions_start_about_zero_at_half_the_size_of_a_token():
    position = Transformer(64, 4).position.detach()
    close([position.mean(), position.std()], [0, 0.5], atol=0.03)


def test_the_autoencoder_is_trained_with_a_tenth_of_noise_and_judged_without(stage):
    def fit(trainer, batch_loss):
        coder, noise = trainer.model, []
        coder.encode = lambda images: 3 * images

        def decode(latents, size):
            gaps = (latents / 3)[:, None] - stage.pictures[:10]
            noise.append(gaps[range(len(gaps)), gaps.flatten(2).norm(dim=2).argmin(dim=1)])
            return latents / 3

        coder.decode = decode
        loss = torch.stack([batch_loss() for _ in range(5)]).mean()
        close(loss, (0.01 / 12 + 1e-4) ** 0.5, rtol=0.05)
        stage.assert_standard(torch.cat(noise) / (0.1 * stage.pictures[:10].std()))
        return rearranging(coder, error=0.3).eval()

    report = stage.run("latent_diffusion", [fit, lambda t, _: t.ema.model], "--samples", 20)
    close(report["squared error of the learned autoencoder"], 0.09, rtol=1e-4)
    close([report["distance, real"], report["distance, rebuilt"]], [10, 40], rtol=1e-4)


def test_latents_are_standardised_for_the_transformer_and_restored_for_the_decoder(stage):
    tokens = stage.pictures.view(11, 16, 4)
    mean, std = tokens[:10].mean(dim=(0, 1)), tokens[:10].std(dim=(0, 1), correction=0)
    model = stage.oracle(lambda x, t, labels: (tokens[labels] + 0.2 - mean) / std)

    def fit(trainer, batch_loss):
        assert trainer.model.sigma_data == 1
        zero = stage.oracle(lambda x, t, labels: 0 * x)
        stage.losses(trainer, batch_loss, zero, 5)
        x, t, labels = zero.all("x"), zero.all("t"), zero.all("condition")
        stage.assert_standard(((x - (tokens[labels] - mean) / std) / t[:, None, None])[labels < 10])
        stage.assert_standard(t.log() / 1.2)
        return model

    stage.seed = 7
    report = stage.run("latent_diffusion", [rearranged, fit], "--samples", 253, "--steps", 33)
    close(report["distance, latent diffusion"], 30, atol=0.01)
    close(report["distance, pixel diffusion"], 10, atol=0.01)
    assert [len(images) for images in stage.scored] == [253] * 4
    assert len(model.all("t")) == len(stage.model.forward.all("t")) == 10 * 253
    assert [(t.seed, t.steps) for t in stage.trainers] == [(7, 33)] * 2
    assert all(0 < report[f"seconds to sample, {name}"] < 60 for name in ("latent", "pixel"))
    assert report["largest change"] == 0 < report["squared error for each pixel"] - 1e-4


def test_decoded_images_are_clipped_to_their_range(stage):
    extreme = stage.giving(lambda x, t, condition: 0 * x + torch.tensor([50.0, -50, 50, -50]))
    stage.run("latent_diffusion", [rearranged, extreme], "--samples", 2)
    assert stage.sheets["latent diffusion"].unique().tolist() == [-1, 1]


def test_blacker_than_black_costs_the_autoencoder_nothing_and_is_shown_as_black(stage):
    def fit(trainer, batch_loss):
        trainer.model.decode = lambda latents, size: torch.full([len(latents), 1, 8, 8], -3.0)
        close(batch_loss(), 1e-4**0.5, rtol=1e-4)
        return trainer.model.eval()

    stage.data = ImageSet(-torch.ones(20, 1, 8, 8), torch.arange(20) % 10, TOY_CLASSES)
    stage.data.images[0, 0, 0, 0] = -1.5  # latents that are all alike cannot be standardised
    stage.run("latent_diffusion", [fit, stage.giving(lambda x, *_, **__: 0 * x)], "--samples", 2)
    assert stage.sheets["rebuilt"].unique().tolist() == [-1]


@pytest.mark.parametrize(
    "sizes, stated", [((8, 3, 12, 1), True), ((16, 1, 64, 3), False)], ids=["stated", "unstated"]
)
def test_a_saved_model_opens_with_its_own_sizes_whatever_the_defaults(sizes, stated, tmp_path):
    coder_width, patch, width, depth = sizes
    named = {"coder_width": coder_width, "patch": patch, "token_width": width, "depth": depth}
    settings = LatentSettings(size=24, **named) if stated else Settings(size=24)
    N, C = (3 // patch) ** 2, 4 * patch**2
    denoiser = EDMPreconditioner(Transformer(N, C, 10, width, depth), 1)
    model = LatentModel(settings, Autoencoder(1, coder_width, patch), denoiser, N, C).eval()
    model.save(make_run(tmp_path))
    drawn = []
    for each in (model, load_model(tmp_path / "model.pt")):
        torch.manual_seed(1)
        drawn.append(each.draw([3, 10]))
    assert torch.equal(*drawn)


def test_the_autoencoder_trains_on_the_device(stage):
    assert stage.device_of_first_loss("latent_diffusion") == "meta"


def test_trained_latent_diffusion_draws_the_class_asked_for(stage):
    report = stage.run("latent_diffusion", [stage.really(200), stage.really(150)], "--samples", 50)
    assert report["squared error of the learned autoencoder"] < 0.005  # a blank has 0.083
    assert report["distance, latent diffusion"] < 15  # a blank has 35, and another class 43


def test_the_small_demonstrations_by_hand(stage):
    report = stage.run("latent_diffusion", [rearranged, lambda t, _: t.ema.model], "--samples", 2)
    assert report["shape of the latents"] == report["shape of its output"] == [32, 4, 16]
    assert report["shape of the decoded images"] == [32, 1, 28, 28]
    assert report["shape of the queries, in heads"] == [2, 4, 16, 16]
    assert report["shape of the sampled latents"] == [2, 4, 16]
    close(report["scale once standardised"], [1] * 4, rtol=1e-5)
    assert max(report["scale of the raw latents"]) < 0.05  # the remark says that 0.1 drowns them
    block = 97 * (288 + 96 + 192 + 576) + 193 * 96
    assert report["its parameters"] == 3 * block + 97 * 16 + (17 + 4 + 33 + 11) * 96


def test_attention_without_its_root_fails_the_run(stage, monkeypatch):
    unscaled = partial(F.scaled_dot_product_attention, scale=1.0)
    monkeypatch.setattr(F, "scaled_dot_product_attention", unscaled)
    with pytest.raises(SystemExit, match="plain attention"):
        stage.run("latent_diffusion", [rearranged, lambda t, _: t.ema.model], "--samples", 2)
