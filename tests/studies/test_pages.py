"""Reports as a reader meets them."""

import base64
import re

from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from kvmem import plots
from kvmem.studies import pages


def test_set_up_is_folded_and_each_panel_is_an_image_with_alt_text(monkeypatch):
    drawn = []
    monkeypatch.setattr(plots, "display", lambda data, raw, metadata: drawn.append((data, metadata)))
    with plots.figure(3) as panels:
        for index, axes in enumerate(panels):
            axes.set(xlabel="<time>", ylabel=f"height {index}")
    data, metadata = drawn[0]
    picture = {"image/png": base64.b64encode(data["image/png"]).decode()}
    figures = [new_output("display_data", picture, metadata=metadata), new_output("display_data", picture)]
    cells = [
        new_markdown_cell("# Does it grow?"),
        new_code_cell("hidden_one = 1", metadata={"tags": ["parameters"]}),
        new_code_cell("run = kvmem.Run(globals())", outputs=figures),
        new_code_cell("shown_one = 1"),
    ]
    page = pages.render(new_notebook(cells=cells), "title", "..")
    (fold,) = re.findall(r"<details>.*</details>", page, re.DOTALL)
    assert "hidden_one" in fold and "globals" in fold and "shown_one" not in fold and "<img" not in fold
    own = [f"Chart of height {index} against &lt;time&gt;" for index in range(3)]
    assert re.findall(r'<img alt="([^"]*)"', page) == [*own, "A figure in the section: Does it grow?"]


def test_a_variant_is_a_section_of_its_studys_page_and_the_front_page_has_a_figure(command, home):
    assert command("--variant", "fast", "--set", "rate=2").returncode == 0
    assert (
        base64.b64encode((home / "variants/fast/figure.png").read_bytes()).decode()
        in (home.parent / "index.html").read_text()
    )
    assert command().returncode == 0
    page, front = (home / "index.html").read_text(), (home.parent / "index.html").read_text()
    assert page.count("<h3>fast</h3>") == 1 and "rate = 2.0" in page and 'href="variants/fast/index.html"' in page
    assert base64.b64encode((home / "figure.png").read_bytes()).decode() in front and not (home / "superseded").exists()
