"""Executed notebooks as HTML pages that need no network."""

import copy
import re
import threading
from functools import cache
from html import escape
from typing import Any
from urllib.parse import quote

from jinja2 import pass_context
from latex2mathml.converter import convert
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode
from nbformat.v4 import new_markdown_cell
from pygments.formatters import HtmlFormatter

STYLE = """
body { font: 16px/1.55 system-ui, sans-serif; color: #1c2128; max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
p, li { max-width: 50rem } a { color: #0b5cad } h2 { margin-top: 2.2rem } img { max-width: 100%; height: auto }
pre { font-size: 13px; white-space: pre-wrap; overflow-wrap: anywhere; margin: .5rem 0 } code { font-size: 90% }
.input_area { background: #f6f8fa; border-radius: 6px; padding: .1rem .8rem; margin: .7rem 0 }
.prompt { display: none } .output_area { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; margin: .8rem 0; border: 0 }
th, td { border: 0; border-bottom: 1px solid #d8dee4; padding: .25rem .6rem; text-align: left !important }
.verdict, .failure { border-left: 5px solid #0b5cad; background: #eef5fc; padding: .8rem 1rem; max-width: none }
.failure { border-color: #c62828; background: #fdeeee }
"""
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


def _page(title: str, body: str) -> str:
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


def render(notebook: NotebookNode, title: str, up: str, error: str = "", code: bool = True) -> str:
    """With the verdict, or the failure, moved up to follow the opening cell. Warnings stay in the .ipynb alone."""
    notebook, banner = copy.deepcopy(notebook), f"This run failed: {error}" if error else verdict_of(notebook)
    notebook.cells = [
        cell for cell in notebook.cells if "papermill-error-cell-tag" not in cell.metadata.get("tags", [])
    ]
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [
                out for out in cell.outputs if not _is_verdict(out) and (error or out.get("name") != "stderr")
            ]
    if banner:
        box = new_markdown_cell(f'<p class="{"failure" if error else "verdict"}">{_plain(banner)}</p>')
        notebook.cells.insert(notebook.cells[0].cell_type == "markdown", box)
    notebook.nbformat_minor = 5
    with _rendering:
        body = _exporter(code).from_notebook_node(notebook)[0]
    return _page(title, f'<nav><a href="{up}">↑ up</a> · {escape(title)}</nav>\n{body}')


def index(studies: dict[str, dict[str, Any]]) -> str:
    """Every study's verdict, by folder name."""
    entries = [
        f'<h2><a href="{quote(folder)}/index.html">{escape(folder)}</a>: {escape(about["title"])}</h2>\n'
        f'<p class="verdict">{escape(about["verdict"])}</p>\n'
        for folder, about in studies.items()
    ]
    return _page("kvmem reports", "<h1>kvmem reports</h1>\n" + "".join(entries))
