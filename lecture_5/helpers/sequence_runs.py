"""What the scripts on strings share: --data and --length, their checkpoints, and their samples."""

import argparse
from typing import Any

from cis6270.checkpoints import open_checkpoint
from cis6270.runner import Run, between, user_path
from lecture_4.helpers.saved_models import add_model_flag
from lecture_5.helpers.sequences import Sequences, read_sequences, synthetic_dna

SYNTHETIC = "synthetic-dna"


def add_sequence_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flag(parser)
    parser.add_argument("--data", help=f"a text or FASTA file to learn from, or {SYNTHETIC}")
    text = "symbols in each window of your file (default %(default)s)"
    parser.add_argument("--length", type=between(2, 128), default=24, help=text)


def sequences_from_flags(run: Run, kind: str, default: str | None = SYNTHETIC) -> Sequences | None:
    """The data that the flags name. A saved model needs none, but is judged if its law is known."""
    name = default if run.args.data is None else run.args.data
    if run.args.model:
        run.refuse("data", "length", because="--model does not train")
        return (
            synthetic_dna()
            if open_checkpoint(run.args.model, kind).config.get("synthetic")
            else None
        )
    if name is None or name == SYNTHETIC:
        run.refuse("length", because="it is for a file of your own, given as --data")
        return None if name is None else synthetic_dna()
    data = read_sequences(user_path(name), run.args.length)
    run.report({"--data was read as": data.reading})
    return data


def config_of(data: Sequences) -> dict[str, Any]:
    """What a checkpoint keeps of its data."""
    shape = {"symbols": data.symbols, "length": data.tokens.shape[1], "classes": list(data.classes)}
    return {**shape, "synthetic": data.law is not None}


def keep_strings(run: Run, strings: list[str]) -> None:
    """Report a few, and write them all, one to a line."""
    for number, string in enumerate(strings[:5], start=1):
        run.report({f"sample {number}": string})
    if run.leads:
        with run.out.writing("samples.txt") as file:
            file.write("".join(f"{string}\n" for string in strings).encode())
        run.report({"samples": str(run.out.path / "samples.txt")})
