# %% [markdown]
# # Start here
#
# A *slot memory* is a table of vectors that a network reads by resemblance: a query is compared with a key for each
# slot, and the slots that match are mixed into the read. Such memories fail silently. The loss falls while attention is
# uniform, one slot takes everything, or nothing is ever written.
#
# Each notebook here asks one question. It holds the experiment's equations, losses and loop, so you can change one and
# run it again. Choose an `arm` in the cell of parameters, then *Run All Cells*.
#
# | To | Open |
# |---|---|
# | learn why an agent's memory reads nothing | [01](01_diagnose_bias_dominance.ipynb), which is the place to begin |
# | repair how it is written | [02](02_wire_write_paths.ipynb) |
# | tell whether it then works | [04](04_comparison_418d.ipynb) |
# | see that memory change behaviour | [05](05_memory_changes_behaviour.ipynb) |
# | put a learnt slot memory where a GRU was | [09](09_learn_the_addresses.ipynb), and [the manual](../docs/agents.md) |
# | train a slot memory inside a language model | [03](03_anti_collapse_training.ipynb) |
# | teach a language model your own facts | [06](06_teach_facts.ipynb), and [the manual](../docs/facts.md) |
# | let it use those facts | [11](11_use_the_facts.ipynb) |
# | diagnose your own memory | [07](07_diagnose_your_memory.ipynb), and [the manual](../docs/diagnosis.md) |
# | see how often that diagnosis is right | [10](10_score_the_diagnosis.ipynb) |
# | check the speed | [08](08_speed.ipynb) |
# | run every arm and seed, or a study of your own | [studies](../docs/studies.md) |
# | look a figure up | [findings](../docs/findings.md), or [the reports](../reports/reference/index.html) |
#
# JupyterLab's own viewer shows a report, but cannot follow the links in it. Under `scripts/lab`, open
# <a href="/static/index.html" target="_blank">the reports in a browser tab</a>.
#
# ## What was found
#
# These are the verdicts of the reference runs, each over all its arms and seeds.

# %%
from pathlib import Path

from IPython.display import Image, Markdown, display

from kvmem.files import read_json
from kvmem.studies.run import say
from kvmem.studies.study import BUILT_IN, NOTEBOOKS

for study, notebook in BUILT_IN.items():
    report = Path("..", "reports", "reference", study)
    about = read_json(NOTEBOOKS / report / "study.json")
    display(Markdown(f"### {about['title']}\n\n[Notebook]({notebook}.ipynb) · [report]({report}/index.html)"))
    say(about["verdict"])
    display(Image(NOTEBOOKS / report / "figure.png", alt=about["figure"]))
