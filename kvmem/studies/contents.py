"""The pages that lead to reports: the front page, and the sections that a study's variants add to its own."""

from base64 import b64encode
from html import escape
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from nbformat import NotebookNode

from kvmem.files import read_json, write_atomically
from kvmem.studies import pages
from kvmem.studies.study import BUILT_IN

VARIANTS = "<!-- variants -->"
INTRODUCTION = (
    "<h1>kvmem reports</h1>\n<p>Key–value slot memories fail silently: the loss falls while attention is uniform, one "
    "slot takes everything, or nothing is ever written. Each section is one study: what it asked, and what its runs "
    "found. Its link leads to every seed, and from there to single runs, which explain the mechanism.</p>\n"
)


def home_of(out: Path, study: str, variant: str | None = None) -> Path:
    return out / study / "variants" / variant if variant else out / study


def is_variant(home: Path) -> bool:
    return home.parent.name == "variants" and home.parents[1].name == read_json(home / "study.json")["name"]


def keep_figure(summary: NotebookNode, home: Path) -> str:
    """Save the summary's first panel as figure.png, and return its alt text; empty if it has no figure."""
    outputs = [output for cell in summary.cells for output in cell.get("outputs", [])]
    figures = [output for output in outputs if "image/png" in output.get("data", {})]
    if not figures:
        return ""
    png, alt = pages.panels_of(figures[0], "The study's first figure")[0]
    write_atomically(home / "figure.png", png)
    return alt


def _entry(home: Path, link: str, heading: str) -> str:
    about = read_json(home / "study.json")
    settings = [f"{name} = {value}" for name, value in about["settings"].items()]
    settings += [f"{name} varied" for name in about["swept"]]
    parts = [heading, f"<p>With {escape(', '.join(settings))}.</p>"] if settings else [heading]
    parts.append(f'<p class="verdict">{escape(about["verdict"])}</p>')
    if about.get("figure"):
        # Embedded, since a page that JupyterLab serves may not fetch other files.
        png = b64encode((home / "figure.png").read_bytes()).decode()
        parts.append(f'<img alt="{escape(about["figure"])}" src="data:image/png;base64,{png}">')
    return "\n".join([*parts, f'<p><a href="{link}/index.html">The report of {escape(home.name)}</a></p>\n'])


def _summarised(parent: Path) -> list[Path]:
    return [path.parent for path in sorted(parent.glob("*/study.json")) if path.with_name("index.html").exists()]


def _add_variants(home: Path) -> None:
    variants, path = _summarised(home / "variants"), home / "index.html"
    if not variants:
        return
    about = read_json(variants[0] / "study.json")
    own = path.read_text("utf-8") if path.exists() else pages.page(home.name, f"<h1>{escape(about['title'])}</h1>")
    own = own.partition(VARIANTS)[0].removesuffix("</html>\n")
    sections = [_entry(each, f"variants/{quote(each.name)}", f"<h3>{escape(each.name)}</h3>") for each in variants]
    write_atomically(path, f"{own}{VARIANTS}\n<h2>Variants</h2>\n{''.join(sections)}</html>\n")


def _front_page(out: Path) -> str:
    order, entries = {name: place for place, name in enumerate(BUILT_IN)}, []
    for home in sorted(out.iterdir(), key=lambda home: (order.get(home.name, len(order)), home.name)):
        # A study that has run only as variants is shown by the first of them.
        shown = [home] if home in _summarised(out) else _summarised(home / "variants")
        if shown:
            title = escape(read_json(shown[0] / "study.json")["title"])
            heading = f'<h2><a href="{quote(home.name)}/index.html">{title}</a></h2>'
            entries.append(_entry(shown[0], quote(shown[0].relative_to(out).as_posix()), heading))
    return pages.page("kvmem reports", INTRODUCTION + "".join(entries))


def refresh(summarised: Path) -> None:
    """Bring the pages that lead to this study's or variant's folder up to date."""
    home = summarised.parents[1] if is_variant(summarised) else summarised
    with FileLock(home.parent / ".lock"):
        _add_variants(home)
        write_atomically(home.parent / "index.html", _front_page(home.parent))
