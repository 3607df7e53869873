"""Build the course's web site, and its notes as a PDF, from the notes and scripts as they are."""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from publishing import book, checks, installing, quarto, runs, script_pages, sources, website
from publishing.pages import Page, of_documents

from cis6270.console import InputError, OneLineParser, user_path


def web_address(text: str) -> str:
    if not text.startswith(("https://", "http://")):
        raise argparse.ArgumentTypeError(f"must start with https://, and {text!r} does not")
    return text


def parse_flags() -> argparse.Namespace:
    parser = OneLineParser(prog="python notes/build.py", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help=f"run the scripts with {runs.QUICK}")
    add("--only", nargs="*", metavar="SCRIPT", help="run only these; other pages show code alone")
    add("--handout", type=user_path, help="publish this handout, a zip or a folder: no answers")
    add("--repository", type=web_address, metavar="URL", help="link to the code, at this address")
    add("--out", type=user_path, default="outputs/site", help="the site's folder (%(default)s)")
    return parser.parse_args()


def all_pages(course: sources.Course, quick: bool, only: list[str] | None) -> list[Page]:
    scripts = course.scripts
    names = None if only is None else runs.chosen(only, scripts)
    outputs = runs.outputs_of(scripts, quick, names)
    pages = list(of_documents(course))
    pages += [script_pages.of_script(course, name, outputs.get(name), quick) for name in scripts]
    others = [name for name in course.files if name.endswith(".py") and name not in scripts]
    return pages + [script_pages.of_listing(course, name) for name in others]


def main() -> None:
    flags = parse_flags()
    quarto.find()
    installing.check_folder(flags.out)
    course = sources.handout(flags.handout) if flags.handout else sources.checkout()
    pages = all_pages(course, flags.quick, flags.only)
    print(f"rendering {len(pages)} pages and the PDF", flush=True)
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor() as pool:
        pdf = pool.submit(book.render, course, pages, Path(work, "book"))
        site = website.render(course, pages, Path(work, "site"), flags.repository)
        (site / website.PDF).write_bytes(pdf.result())
        if faults := list(checks.faults(site)):
            more = f" (and {len(faults) - 1} more faults)" * (len(faults) > 1)
            raise InputError(f"{flags.out} is unchanged, since {faults[0]}{more}")
        installing.install(site, flags.out)
    print(
        f"The site is in {flags.out}. To read it: python -m http.server -b 127.0.0.1 -d {flags.out}"
    )


if __name__ == "__main__":
    main()
