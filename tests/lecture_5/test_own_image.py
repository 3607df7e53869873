"""A user's image and mask, as people save them."""

import numpy as np
import pytest
import torch
from helpers import close
from PIL import Image, ImageFilter

from cis6270.console import InputError
from lecture_5.helpers.own_image import read_observation

HOLE = np.zeros((64, 64), "u1")
HOLE[32:, :40] = 255
KEPT = torch.from_numpy(HOLE[::8, ::8] == 0)
MASK, BLACK, WHITE = Image.fromarray(HOLE), Image.new("L", (64, 64)), Image.new("L", (64, 64), 255)
GREY = Image.new("L", (64, 64), 204)  # which is 0.6


def palette(colours):
    picture = Image.fromarray(HOLE // 255)
    picture.putpalette(colours)
    return picture


def lying_on_its_side():
    picture = MASK.rotate(90)
    (exif := picture.getexif())[0x0112] = 6
    picture.info["exif"] = exif.tobytes()
    return picture


def read(folder, image, mask=None, suffix="png", shape=(1, 8, 8)):
    image.save(folder / "image.png")
    if mask:
        mask.save(folder / f"mask.{suffix}", exif=mask.info.get("exif", b""))
    return read_observation(folder / "image.png", mask and folder / f"mask.{suffix}", shape)


MASKS = {
    "grey": MASK,
    "one bit": MASK.convert("1"),
    "zeros and ones": Image.fromarray(HOLE // 255),
    "sixteen bits": Image.fromarray(HOLE.astype("u2") * 257),
    "RGB": MASK.convert("RGB"),
    "opaque RGBA": MASK.convert("RGBA"),
    "dark red in a palette": palette([0, 0, 0, 128, 0, 0]),
    "soft edges": MASK.filter(ImageFilter.GaussianBlur(2)),
    "white on transparent": Image.merge("LA", [WHITE, MASK]),
    "faint red on transparent": Image.merge(
        "RGBA", [WHITE, BLACK, BLACK, MASK.point(lambda v: v // 3)]
    ),
    "small": MASK.resize((8, 8), Image.NEAREST),
    "large": MASK.resize((300, 301)),
    "turned by EXIF": lying_on_its_side(),
    "jpg": MASK,
}


@pytest.mark.parametrize("name", MASKS)
def test_every_form_of_a_mask_marks_the_same_pixels(name, tmp_path):
    y, is_kept = read(tmp_path, GREY, MASKS[name], "jpg" if name == "jpg" else "png")
    assert torch.equal(is_kept[0, 0], KEPT)
    close(y[0, 0], 0.6 * KEPT, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_what_lies_under_the_mask_reaches_no_pixel(seed, tmp_path):
    draws = np.random.RandomState(seed)
    hole = np.roll(HOLE, draws.randint(64, size=2), (0, 1))
    spoilt = np.where(hole[..., None], draws.randint(256, size=(64, 64, 3)), [255, 51, 0])
    erased = np.dstack([spoilt, 255 - hole])
    for pixels, mask in ((spoilt, Image.fromarray(hole)), (erased, None)):
        y, is_kept = read(tmp_path, Image.fromarray(pixels.astype("u1")), mask, shape=(3, 11, 11))
        close(y, torch.tensor([1, -0.6, -1]).view(3, 1, 1) * is_kept, atol=1e-5)


def test_a_wide_image_and_its_mask_are_cropped_alike(tmp_path):
    image = Image.fromarray(np.pad(np.array(GREY), [(0, 0), (32, 32)]))
    mask = Image.fromarray(np.pad(HOLE, [(0, 0), (32, 32)])[::2, ::2])
    close(read(tmp_path, image, mask)[0][0, 0], 0.6 * KEPT, atol=1e-5)


@pytest.mark.parametrize(
    "image, mask, says",
    [
        (GREY, BLACK, "all black"),
        (GREY, WHITE, "no black"),
        (GREY, MASK.resize((64, 48)), "64 x 48 pixels, and the image 64 x 64"),
        (GREY, Image.linear_gradient("L"), "neither black nor white"),
        (GREY, Image.merge("LA", [BLACK, MASK]), "only black and transparent"),
        (GREY, Image.fromarray(255 * np.eye(64, dtype="u1")), "nothing missing .* 8 x 8"),
        (GREY, None, "give --mask"),
        (Image.merge("LA", [GREY, BLACK]), None, "nothing known"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unclear_mask_gets_a_line(image, mask, says, tmp_path):
    with pytest.raises(InputError, match=says):
        read(tmp_path, image, mask)


@pytest.mark.parametrize("flags, label", [((), 10), (("--label", "b"), 1)])
def test_the_files_keep_what_was_known_and_fill_in_the_class(flags, label, stage, tmp_path):
    stage.use_model(classes=tuple("abcdefghij"))
    stage.model.forward = stage.oracle(
        lambda x, t, labels: 0 * x + (0 if labels is None else stage.pictures[labels])
    )
    read(tmp_path, GREY, MASK)
    files = "--image", tmp_path / "image.png", "--mask", tmp_path / "mask.png"
    stage.run("inverse_problems", [], "--steps", 2, "--samples", 2, *files, *flags)
    wanted = torch.where(KEPT, 204, 127.5 * (stage.pictures[label, 0] + 1))
    for name in ("replacement_1", "guidance_7"):
        with Image.open(tmp_path / f"{name}.png") as picture:
            close(torch.tensor(np.array(picture)).float(), wanted, atol=0.51)
    with pytest.raises(InputError, match="'z' is not among .*a, b"):
        stage.run("inverse_problems", [], "--steps", 2, "--samples", 2, *files, "--label", "z")
    with pytest.raises(InputError, match="no --image"):
        stage.run("inverse_problems", [], *files[2:])
