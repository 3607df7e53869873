"""Putting a new site in an earlier one's place, without touching what the user keeps there."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from cis6270.console import InputError
from cis6270.files import check_writable, reading, replacing

LISTING = ".cis6270-site.json"  # the files that builds have written, and may remove


def _ours(out: Path) -> set[str]:
    if not (out / LISTING).exists():
        return set()
    with reading(out / LISTING, "list of a site's files; delete the site, or give another --out"):
        listed = json.loads((out / LISTING).read_bytes())
        return {name for name in listed if (out / name).resolve().is_relative_to(out.resolve())}


def _list(out: Path, names: set[str]) -> None:
    with replacing(out / LISTING) as file:
        file.write(json.dumps(sorted(names), indent=0).encode())


def check_folder(out: Path) -> None:
    """Refuse, before any work, a folder that holds something else. A `.git` is no obstacle."""
    check_writable(out)
    if not _ours(out) and any(out.glob("[!.]*")):
        raise InputError(f"{out} holds files that are not an earlier site: give another --out")


def install(site: Path, out: Path) -> None:
    """Every file of the earlier site goes, since it may show answers that this one withholds."""
    new = {path.relative_to(site).as_posix() for path in site.rglob("*") if path.is_file()}
    old = _ours(out)
    if theirs := sorted(name for name in new - old if (out / name).exists()):
        raise InputError(f"the site would replace your {out / theirs[0]}: move that away")
    # Both sets are listed first, so that a build which is cut short leaves no file unlisted.
    _list(out, old | new)
    for name in old - new:
        (out / name).unlink(missing_ok=True)
        with suppress(OSError):
            (out / name).parent.rmdir()
    shutil.copytree(site, out, dirs_exist_ok=True, copy_function=shutil.copyfile)
    _list(out, new)
