"""The figures of `text_conditioning`. They draw what they are given."""

from collections.abc import Sequence

from torch import Tensor

from cis6270 import plots


def samples(prompts: Sequence[str], drawings: Tensor) -> plots.Figure:
    """A row for each prompt. The last is the user's own."""
    sheet = drawings.unflatten(0, (len(prompts), -1))
    return plots.image_sheet("Held-out prompts, and last your own", sheet, prompts)


def attention(prompts: Sequence[str], drawings: Tensor, maps: Tensor) -> plots.Figure:
    """Each drawing, and beside it the map [H, W] of each of its tokens, on one scale."""
    columns = 1 + maps.shape[1]
    fig, axes = plots.figure("Where each word is heard", columns, len(prompts), size=(1.35, 1.6))
    for row, prompt in enumerate(prompts):
        first, *others = axes[row * columns : (row + 1) * columns]
        first.imshow(drawings[row, 0].numpy(), cmap="gray", vmin=-1, vmax=1)
        first.set_title("the drawing")
        for ax, word, weights in zip(others, ["<start>", *prompt.split()], maps[row], strict=True):
            shown = ax.imshow(weights.numpy(), cmap="viridis", vmin=0, vmax=maps.max().item())
            ax.set_title(word)
    for ax in axes:
        ax.set_axis_off()
    fig.colorbar(shown, ax=axes, label="weight", shrink=0.8)
    return fig
