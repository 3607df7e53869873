"""The strings of three scripts: the synthetic law, and files as people save them."""

import gzip
import importlib
import random

import pytest
import torch
from helpers import close, run_here

from cis6270.console import InputError
from lecture_5.helpers import sequences
from lecture_5.helpers.sequences import all_strings, law_of, read_sequences, spelt, synthetic_dna

SCRIPTS = ["masked_diffusion", "discrete_flows", "simplex_flows"]
GENES = ["".join(random.Random(seed).choices("ACGT", k=60)) for seed in range(4)]
FASTA = "".join(f">gene {i}, 100%\n{gene}\n" for i, gene in enumerate(GENES))
PROSE = " ".join(f"café number {i} is open," for i in range(12))


def read(folder, content, name="data.txt", length=8):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_sequences(folder / name, length)


def windows(data):
    return spelt(torch.cat([data.tokens, data.held_out]), data.symbols)


def test_the_synthetic_law():
    data = synthetic_dna()
    chance = dict(zip(spelt(all_strings(4, 6), "ACGT"), data.law.T.tolist(), strict=True))
    assert all(("ATG" in string) == (chances[2] > 0) for string, chances in chance.items())
    close(chance["CATGCA"][:2], [0.08 * 0.08 * 0.45 / 4, 0.35 * 0.35 * 0.1 / 4])
    close(chance["ATGATG"][0], 2 * 0.45 * 0.35 * 0.12 / 4)
    close(data.law.sum(dim=1), [1, 1, 1])
    for label in (0, 1):
        close(law_of(data.tokens[data.labels == label], 4), data.law[label], atol=0.002)


def test_windows_stay_within_a_record_and_the_held_out_ones_share_no_letter(tmp_path):
    data = read(tmp_path, FASTA)
    every = [gene[i : i + 8] for gene in GENES for i in range(53)]
    assert spelt(data.held_out, "ACGT") == every[-21:] and spelt(data.tokens, "ACGT") == every[:-28]
    strong = [sum(map(window.count, "GC")) for window in every[:-28]]
    assert data.labels.tolist() == [count > sorted(strong)[91] for count in strong]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.FA", FASTA.replace("\n", "\r\n")),
        ("a.txt", "\ufeff\n" + FASTA.lower()),
        ("a.fasta", FASTA.replace("\n", "\r")),
        ("a", FASTA.replace("AC", "A \n\nC").rstrip()),
        ("a.fna", "; a comment\n" + FASTA.replace("GT", "G-T") + ">short\nACG\n"),
        ("a.fa", "NNN".join(GENES)),
        ("a.fa", "\n".join(GENES)),
        ("list.txt", "\r\n".join(GENES).lower()),
    ],
)
def test_fasta_as_it_is_saved(name, content, tmp_path):
    assert windows(read(tmp_path, content, name)) == windows(read(tmp_path, FASTA))


@pytest.mark.parametrize(
    "content",
    [
        PROSE.replace(", ", ",\r\n\r\n"),
        "\ufeff" + PROSE.replace(" ", "\t") + "\n",
        PROSE.replace("é", "e\u0301"),
    ],
)
def test_text_as_it_is_saved(content, tmp_path):
    clean = read(tmp_path, PROSE)
    assert windows(clean)[0] == "café num" and clean.classes == ()
    assert windows(read(tmp_path, content)) == windows(clean)


def test_a_quotation_is_text_and_a_protein_keeps_its_letters(tmp_path):
    assert windows(read(tmp_path, f"> quoted\n{PROSE}"))[0] == "> quoted"
    protein = read(tmp_path, ">p\n" + "MKLVNQEFA" * 9 + "*\n")
    assert "1 of 2 stretches" in read(tmp_path, f">a\n{GENES[0]}\n>b\nACG").reading
    assert protein.symbols == "AEFKLMNQV" and protein.classes == ()


@pytest.mark.parametrize(
    "name, content, says",
    [
        ("a.txt", "", "0 stretches"), ("a.fa", ">x\nACGTACGTACGT", "smaller --length"),
        ("a.txt", PROSE.encode("cp1252"), "UTF-8"), ("a.txt", PROSE.encode("utf-16"), "UTF-8"),
        ("a.txt", FASTA.encode("utf-16-le"), "control code"), ("a.fa", FASTA + "61 ACGT", "'6'"),
        ("a.fa.gz", gzip.compress(FASTA.encode()), "UTF-8"), ("a.txt", "z" * 99, "1 different"),
        ("a.txt", "".join(map(chr, range(0x4E00, 0x5000))), "512 different"),
        ("a.txt", FASTA + "AC.GT", "'.'"), ("a.txt", f"@read\n{GENES[0]}\n+\n{'I' * 60}", "FASTQ"),
    ],
    ids=range(11),
)  # fmt: skip
def test_what_cannot_be_read_gets_a_line(name, content, says, tmp_path):
    with pytest.raises(InputError, match=says):
        read(tmp_path, content, name)


def test_a_large_file_is_thinned_and_a_huge_one_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sequences, "MOST_WINDOWS", 50)
    assert all(any(window in gene for gene in GENES) for window in windows(read(tmp_path, FASTA)))
    assert len(windows(read(tmp_path, FASTA))) <= 50
    monkeypatch.setattr(sequences, "MOST_BYTES", 100)
    with pytest.raises(InputError, match="the limit is"):
        read(tmp_path, FASTA)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_learns_a_file_and_its_model_then_needs_none(script, tmp_path, monkeypatch):
    monkeypatch.setattr("cis6270.runner.Run.show", lambda *_: None)
    path, file = f"lecture_5/{script}.py", tmp_path / "mine.txt"
    file.write_text(PROSE, encoding="utf-8")
    run_here(path, tmp_path / "a", "--data", file, "--length", 5, "--steps", 2, "--samples", 3)
    file.unlink()
    run_here(path, tmp_path / "b", "--model", tmp_path / "a/model.pt", "--samples", 3)
    lines = (tmp_path / "b/samples.txt").read_text(encoding="utf-8").splitlines()
    assert [len(line) for line in lines] == [5] * 3 and set("".join(lines)) <= set(PROSE)
    model = importlib.import_module(f"lecture_5.{script}").load_model(tmp_path / "a/model.pt")
    assert model.symbols == "".join(sorted(set(PROSE)))
    for flags, says in [("--length 9", "no effect"), (f"--data {file}", "does not exist")]:
        with pytest.raises(InputError, match=says):
            run_here(path, tmp_path / "c", *flags.split())
