"""Strings to learn from: synthetic DNA whose law is known, or windows of a text or FASTA file."""

import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cis6270.console import InputError
from cis6270.files import reading

BASES, MOTIF, DNA_LENGTH = "ACGT", "ATG", 6
DNA_CLASSES = ("AT-rich", "GC-rich")
BACKGROUNDS = [[0.45, 0.08, 0.12, 0.35], [0.1, 0.35, 0.5, 0.05]]  # each class's chances of BASES
FASTA = (".fa", ".faa", ".fas", ".fasta", ".ffn", ".fna", ".frn")
MOST_BYTES, MOST_SYMBOLS, MOST_WINDOWS = 50 * 2**20, 256, 200_000


class Sequences(NamedTuple):
    symbols: str  # token i is symbols[i]
    classes: tuple[str, ...]
    tokens: Tensor  # [N, L] to train on
    labels: Tensor  # [N] all 0 if there are no classes
    held_out: Tensor  # [M, L]
    law: Tensor | None = None  # [classes + 1, V^L] of `all_strings`, if known; last for any class
    reading: str = ""  # how a file was understood


def all_strings(V: int, length: int) -> Tensor:
    """[V^L, L] in counting order: the last position changes fastest."""
    return torch.arange(V**length)[:, None] // V ** torch.arange(length - 1, -1, -1) % V


def law_of(tokens: Tensor, V: int) -> Tensor:
    """The share of these strings [N, L] that each of `all_strings` has."""
    length = tokens.shape[1]
    numbers = (tokens * V ** torch.arange(length - 1, -1, -1)).sum(dim=1)
    return torch.bincount(numbers, minlength=V**length).double() / len(tokens)


def spelt(tokens: Tensor, symbols: str) -> list[str]:
    return ["".join(symbols[token] for token in row) for row in tokens.tolist()]


def tokens_of(strings: list[str], symbols: str) -> Tensor:
    return torch.tensor([[symbols.index(symbol) for symbol in string] for string in strings])


def synthetic_dna() -> Sequences:
    """Six bases. The motif stands at a random place, and the class sets the chances of the rest."""
    strings, laws = all_strings(len(BASES), DNA_LENGTH), []
    planted = F.one_hot(torch.tensor([BASES.index(base) for base in MOTIF]), len(BASES))
    for background in BACKGROUNDS:
        at_each_place = []
        for start in range(DNA_LENGTH - len(MOTIF) + 1):
            chances = torch.tensor([background] * DNA_LENGTH, dtype=torch.float64)
            chances[start : start + len(MOTIF)] = planted
            at_each_place.append(chances[torch.arange(DNA_LENGTH), strings].prod(dim=1))
        laws.append(torch.stack(at_each_place).mean(dim=0))
    law, draws = torch.stack(laws), torch.Generator().manual_seed(0)
    drawn = torch.multinomial(law.flatten(), MOST_WINDOWS + 2000, True, generator=draws)
    tokens, labels = strings[drawn % len(strings)], drawn // len(strings)
    law = torch.cat([law, law.mean(dim=0, keepdim=True)])
    return Sequences(BASES, DNA_CLASSES, tokens[2000:], labels[2000:], tokens[:2000], law)


def _pieces(path: Path) -> tuple[list[str], str]:
    """The unbroken stretches of a file, and what they are: text, nucleotides or amino acids."""
    with reading(path, "UTF-8 text file"):
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is too large: the limit is {MOST_BYTES // 2**20} MB")
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig")).strip()
    if odd := re.search(r"[\x00-\x08\x0e-\x1f]", text):
        raise InputError(f"{path} is not UTF-8 text: it holds the control code {odd[0]!r}")
    if re.match(r"@.*\n[A-Za-z]+\n\+|LOCUS  ", text):
        raise InputError(f"{path} is FASTQ or GenBank: convert it to FASTA")
    records = re.split(r"^[ \t]*[>;].*", text, flags=re.MULTILINE)
    if len(records) == 1:  # with no headers, we cannot know that two lines belong together
        records = text.splitlines()
    joined = "*".join(re.sub(r"[\s-]", "", record) for record in records).upper()
    bases, letters = sum(map(joined.count, "ACGTUN")), len(joined) - joined.count("*")
    nucleotides, stray = bases >= 0.9 * letters, re.search(r"[^A-Z*]", joined)
    if not (nucleotides or path.suffix.lower() in FASTA or text.startswith(">") and not stray):
        return [" ".join(text.split())], "text"
    if stray:
        raise InputError(f"{path} has {stray[0]!r} in a sequence, where FASTA has only letters")
    if nucleotides:
        return re.findall("[ACGTU]+", joined), "nucleotides"
    return re.findall("[A-Z]+", joined), "amino acids"


def read_sequences(path: Path, length: int) -> Sequences:
    """Overlapping windows of a file. The last tenth are held out, and overlap no others."""
    found, kind = _pieces(path)
    pieces = [piece for piece in found if len(piece) >= length]
    symbols = "".join(sorted(set("".join(pieces))))
    sizes = np.array([len(piece) for piece in pieces], dtype=np.int64)
    counts = sizes - length + 1
    if (total := int(counts.sum())) < 2 * length + 20:
        raise InputError(
            f"{path} has {total} stretches of {length} symbols, and we need {2 * length + 20}: "
            "give more data, or a smaller --length"
        )
    if not 2 <= len(symbols) <= MOST_SYMBOLS:
        raise InputError(f"{path} has {len(symbols)} different symbols, not 2 to {MOST_SYMBOLS}")

    chosen = np.linspace(0, total - 1, min(total, MOST_WINDOWS)).astype(np.int64)
    starts = chosen + (length - 1) * np.searchsorted(counts.cumsum(), chosen, side="right")
    codes = np.frombuffer("".join(pieces).encode("utf-32-le"), dtype=np.uint32)
    windows = codes[starts[:, None] + np.arange(length)]
    tokens = torch.from_numpy(np.searchsorted([ord(symbol) for symbol in symbols], windows))
    first_held_out = len(starts) - len(starts) // 10
    training = tokens[: int((starts + length <= starts[first_held_out]).sum())]

    labels = torch.zeros(len(training), dtype=torch.long)
    if kind == "nucleotides":
        strong = torch.tensor([symbol in "GC" for symbol in symbols])[training].sum(dim=1)
        labels = (strong > strong.median()).long()
    classes = DNA_CLASSES if labels.any() else ()
    told = f"{kind}: {len(symbols)} symbols, {len(training)} windows to train on"
    if short := len(found) - len(pieces):
        told += f"; {short} of {len(found)} stretches are shorter than --length, and left out"
    return Sequences(symbols, classes, training, labels, tokens[first_held_out:], reading=told)
