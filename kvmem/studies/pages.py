"""Executed notebooks as HTML pages that need no network."""

import base64
import copy
import io
import itertools
import re
import threading
import uuid
from collections.abc import Iterator
from functools import cache
from html import escape
from typing import Any

from jinja2 import pass_context
from latex2mathml.converter import convert
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output, new_raw_cell
from PIL import Image
from pygments.formatters import HtmlFormatter

STYLE = """
body { font: 16px/1.55 system-ui, sans-serif; color: #1c2128; max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
p, li { max-width: 50rem; overflow-wrap: break-word } a { color: #0b5cad }
h1, h2 { line-height: 1.2 } h2 { margin-top: 2.2rem }
img { max-width: 100%; height: auto; vertical-align: top } .panels img { margin: .5rem 0 }
pre { font-size: 13px; overflow-x: auto; margin: .5rem 0 } code { font-size: 90% }
.output_text pre { white-space: pre-wrap; overflow-wrap: anywhere }
.input_area { background: #f6f8fa; border-radius: 6px; padding: .1rem .8rem; margin: .7rem 0 }
.prompt { display: none } .output_area, .rendered_html { overflow-x: auto }
math[display=block] { margin: .8rem 0 } summary { color: #57606a; font-size: 14px; cursor: pointer }
table { border-collapse: collapse; font-size: 14px; margin: .8rem 0; border: 0 }
th, td { border: 0; border-bottom: 1px solid #d8dee4; padding: .25rem .6rem; text-align: left !important }
.verdict, .failure { border-left: 5px solid #0b5cad; background: #eef5fc; padding: .8rem 1rem; max-width: none }
.failure { border-color: #c62828; background: #fdeeee }
@media (max-width: 600px) {
  body { padding: 0 .6rem; margin-top: 1rem } h1 { font-size: 1.5rem } pre { font-size: 12px }
  table { font-size: 12px } th, td { padding: .2rem .3rem }
}
"""
FOLDED = {"study", "parameters", "injected-parameters", "folded"}  # tags of cells whose code opens on request
OPEN_FOLD, CLOSE_FOLD = uuid.uuid4().hex, uuid.uuid4().hex  # stand-ins, since the exporter escapes raw cells
_rendering = threading.Lock()  # the exporter keeps state


class _MathML(IPythonRenderer):
    def _math(self, body: str, display: str) -> str:
        try:  # the converter copies \text{...} as it is
            return convert(body.replace("<", r"\lt ").replace(">", r"\gt "), display=display)
        except Exception:
            return escape(f"${body}$")

    def inline_math(self, body: str) -> str:
        return self._math(body, "inline")

    def block_math(self, body: str) -> str:
        return self._math(body, "block")


class _Exporter(HTMLExporter):
    @pass_context
    def markdown2html(self, context: Any, source: str) -> str:
        attachments = context.get("cell", {}).get("attachments", {})
        renderer = _MathML(escape=False, exclude_anchor_links=True, attachments=attachments)
        return MarkdownWithMath(renderer=renderer).render(source)


@cache
def _exporter(code: bool) -> HTMLExporter:
    return _Exporter(template_name="basic", exclude_input=not code)


def page(title: str, body: str) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    style = STYLE + HtmlFormatter().get_style_defs(".highlight") + ".highlight { background: none }"
    return (
        f'<!doctype html>\n<html lang="en">{head}<title>{escape(title)}</title><style>{style}</style>\n{body}</html>\n'
    )


def _plain(text: str) -> str:
    """Markdown that shows this text as it is."""
    return re.sub(r"[^\w ]|_", lambda match: f"&#{ord(match[0])};", text)


def heading(title: str) -> str:
    return f"# {_plain(title)}"


def _is_verdict(output: NotebookNode) -> bool:
    return bool(output.get("metadata", {}).get("verdict"))


def verdict_of(notebook: NotebookNode) -> str:
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return next((output.data["text/plain"] for output in outputs if _is_verdict(output)), "")


def _is_shown(output: NotebookNode, failed: bool) -> bool:
    """Warnings and progress bars stay in the .ipynb alone."""
    is_widget = "application/vnd.jupyter.widget-view+json" in output.get("data", {})
    return not (_is_verdict(output) or is_widget) and (failed or output.get("name") != "stderr")


def panels_of(output: NotebookNode, alt: str) -> list[tuple[bytes, str]]:
    """A figure as (PNG, alt text), cut into its panels if `plots.figure` drew it. Otherwise it gets this `alt`."""
    whole = base64.b64decode(output.data["image/png"])
    if not (layout := output.get("metadata", {}).get("panels")):
        return [(whole, alt)]
    image, (width, height), panels = Image.open(io.BytesIO(whole)), layout["size"], []
    for index, text in enumerate(layout["alt"]):
        row, column = divmod(index, image.width // width)
        panel = image.crop((column * width, row * height, (column + 1) * width, (row + 1) * height))
        panel.save(saved := io.BytesIO(), "png")
        panels.append((saved.getvalue(), text))
    return panels


def _reflowing(output: NotebookNode, section: str) -> NotebookNode:
    """A figure as an image a panel, so that a narrow page stacks the panels and does not shrink them."""
    if "image/png" not in output.get("data", {}):
        return output
    images = [
        f'<img alt="{escape(alt)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        for png, alt in panels_of(output, f"A figure in the section: {section}")
    ]
    return new_output("display_data", {"text/html": f'<div class="panels">{"".join(images)}</div>'})


def _is_folded(cell: NotebookNode) -> bool:
    tags = set(cell.metadata.get("tags", []))
    return cell.cell_type == "code" and bool(tags & FOLDED or "Run(globals())" in cell.source)


def _folding(cells: list[NotebookNode]) -> Iterator[NotebookNode]:
    """Each run of set-up cells goes behind one fold, and their outputs follow it."""
    for folded, group in itertools.groupby(cells, _is_folded):
        together = list(group)
        if not folded:
            yield from together
            continue
        yield new_raw_cell(OPEN_FOLD)
        yield from (new_code_cell(cell.source) for cell in together)
        yield new_raw_cell(CLOSE_FOLD)
        outputs = [output for cell in together for output in cell.outputs]
        yield new_code_cell(outputs=outputs, metadata={"transient": {"remove_source": True}})


def render(notebook: NotebookNode, title: str, up: str, error: str = "", code: bool = True) -> str:
    """With the verdict, or the failure, moved up to follow the opening cell."""
    notebook, banner = copy.deepcopy(notebook), f"This run failed: {error}" if error else verdict_of(notebook)
    cells = [cell for cell in notebook.cells if "papermill-error-cell-tag" not in cell.metadata.get("tags", [])]
    section = title
    for cell in cells:
        if cell.cell_type == "code":
            cell.outputs = [_reflowing(output, section) for output in cell.outputs if _is_shown(output, bool(error))]
            if re.fullmatch(r"source\(.*\)", cell.source):  # its output is the code to read
                cell.metadata["transient"] = {"remove_source": True}
        elif headings := re.findall(r"^#+ (.+)", cell.source, re.MULTILINE):
            section = headings[-1]
    if banner:
        box = new_markdown_cell(f'<p class="{"failure" if error else "verdict"}">{_plain(banner)}</p>')
        cells.insert(1 if cells[0].cell_type == "markdown" else 0, box)
    notebook.cells, notebook.nbformat_minor = list(_folding(cells)) if code else cells, 5
    notebook.metadata.pop("widgets", None)
    with _rendering:
        body = _exporter(code).from_notebook_node(notebook)[0]
    body = body.replace(OPEN_FOLD, "<details><summary>Show code</summary>").replace(CLOSE_FOLD, "</details>")
    return page(title, f'<nav><a href="{up}">↑ up</a> · {escape(title)}</nav>\n{body}')
