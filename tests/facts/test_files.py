import csv
import datetime
import io
import json

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvmem
from kvmem import Fact

FACTS = [Fact("Agent number, please?", "007"), Fact("Région?", "NA"), Fact("Default?", "None")]
CLEAN = 'prompt,answer\n"Agent number, please?",007\nRégion?,NA\nDefault?,None\n'
RECORDS = [{"prompt": fact.prompt, "answer": fact.answer} for fact in FACTS]


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return kvmem.read_facts(folder / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.CSV", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", "My facts;;\n;;\n Question ;ANSWER;\nAgent number, please?;007;\n;;\nRégion?;NA;\nDefault?;None"),
        (
            "a.tsv",
            "id\tanswer\tprompt\n1\t007\tAgent number, please?\n2\tNA\tRégion?\n3\tNone\tDefault?".encode("utf-16"),
        ),
        ("a.csv", CLEAN + "Default?,None\n"),
        ("a.md", "# Mine\n| Prompt | Answer |\n|:--|--:|\n" + "".join(f"| {p} | {a} |\n" for p, a in FACTS)),
        (
            "a.md",
            "**Question**|**Answer**\n-|-\nAgent number, please?|007\n\n## More\nAnswer|Question\n-|-\nNA|Région?\n"
            "None|Default?\n\nName|Phone\n-|-\nOdo|12\n\nThe end.",
        ),
        ("a.csv", 'prompt,answer\n"Agent number, please?",007\n\nanswer,prompt\nNA,Région?\nNone,Default?'),
        ("a.json", json.dumps(RECORDS, indent=1)),
        ("a.json", json.dumps({"facts": RECORDS})),
        ("a.jsonl", "\n\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == FACTS


@pytest.mark.parametrize(
    ("record", "fact"),
    [
        (
            {"src": "p", "alt": "a", "answers": ["old"], "rephrase": "r", "loc": "nq question: u"},
            Fact("p", "a", "r", "u"),
        ),
        ({"prompt": "p", "target_new": "a", "rephrase_prompt": "r", "locality_prompt": "u"}, Fact("p", "a", "r", "u")),
        (
            {"prompt": "p", "target_new": "a", "locality": {"Relation_Specificity": [{"prompt": "s"}]}},
            Fact("p", "a", same_subject="s"),
        ),
        ({"prompt": "{} is kept by", "subject": "Varnholt", "target_new": "Oda"}, Fact("Varnholt is kept by", "Oda")),
        ({"question": "p", "answer": "Canberra", "alt": "Sydney"}, Fact("p", "Canberra")),
        ({"prompt": "p", "target": "a", "rephrase": ["r", "s"], "locality": [{"loc": "u"}]}, Fact("p", "a", "r", "u")),
        (
            {
                "requested_rewrite": {"prompt": "{} p", "subject": "S", "target_new": {"str": "a", "id": "Q1"}},
                "paraphrase_prompts": ["r"],
                "neighborhood_prompts": ["u"],
            },
            Fact("S p", "a", "r", "u"),
        ),
        ({"prompt": "p", "answer": 1.5}, Fact("p", "1.5")),
    ],
)
def test_benchmark_layouts(tmp_path, record, fact):
    assert read(tmp_path, "a.json", json.dumps([record])) == [fact]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "prompt,reply\na,b\n", "column 'answer'"),
        ("a.csv", CLEAN + "\nEmpty?,\n", "row 6 has an empty answer"),
        ("a.csv", CLEAN + "Default?,Zero\n", "row 5 answers .* row 4"),
        ("a.csv", CLEAN + "Where?,Paris, France\n", "row 5 has more cells"),
        ("a.csv", CLEAN + 'Where?,"Paris\nWho?,Ines\n', "row 5 .* quotation"),
        ("a.csv", "prompt,answer,Answer\na,b,c\n", "more than one column"),
        ("a.csv", CLEAN.encode("cp1252"), "not UTF-8"),
        ("a.csv", "prompt,answer\n", "no facts"),
        ("a.jsonl", '{"prompt": "a", "answer": "b"}\n{"prompt": "c"}', "row 2 has no column 'answer'"),
        ("a.jsonl", '{"prompt": "a", "answer": ["b"]}', "row 1: answer must be text"),
        ("a.jsonl", '{"prompt": "a", "answer": NaN}', "row 1 has an empty answer"),
        ("a.csv", 'prompt,answer\na,b\nc,"\nd,"\ne,f\n', "row 3 has a ditto mark"),
        ("a.xlsx", CLEAN, "not an xlsx workbook"),
        ("a.json", '[{"prompt": "a",\n', "line 2"),
    ],
)
def test_errors_name_the_file_the_row_and_the_cause(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read(tmp_path, name, content)


@given(
    st.lists(st.text(',;|\t"\n é北a0', min_size=1).filter(str.strip), min_size=1, max_size=5), st.sampled_from(",;\t|")
)
def test_any_text_survives_a_spreadsheet(tmp_path_factory, answers, separator):
    rows, file = [(f"q{index}", answer) for index, answer in enumerate(answers)], io.StringIO()
    csv.writer(file, delimiter=separator).writerows([("prompt", "answer"), *rows])
    facts = read(tmp_path_factory.mktemp("facts"), "a.csv", file.getvalue())
    assert facts == [Fact(prompt, answer.strip()) for prompt, answer in rows]


def test_every_scoring_prompt_is_kept(tmp_path):
    record = {"prompt": "p", "answer": "a", "rephrase": ["r", "s"], "should_not_fire": [{"kind": "k", "text": "n"}]}
    (fact,) = read(tmp_path, "a.json", json.dumps(record))
    assert fact.trials == (("paraphrase", "", "r"), ("paraphrase", "", "s"), ("near_miss", "k", "n"))


def test_bad_rows_are_all_named_and_can_be_skipped(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="(?s)row 5 .*row 8 .*row 7 .*row 6 .*skip_bad=True"):
        read(tmp_path, "a.csv", CLEAN + "Empty?,\nWho?,Ines\nwho,Odo\n,Talia\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.warns(UserWarning, match="(?s)row 5 .*row 8 .*row 7"):
        assert kvmem.read_facts("~/a.csv", skip_bad=True) == FACTS


def test_a_workbook_reads_as_it_is_shown_or_names_the_cell(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes only"])
    sheet = book.create_sheet("FAQ")
    for row in [["My facts"], [], ["Question", "Answer"], *map(list, FACTS), [], ["Port?", 8443], ["Half?", 0.5]]:
        sheet.append(row)
    sheet["B4"], sheet["B4"].number_format = 7, "000"
    book.save(tmp_path / "a.xlsx")
    assert kvmem.read_facts(tmp_path / "a.xlsx") == [*FACTS, Fact("Port?", "8443"), Fact("Half?", "0.5")]
    sheet["B9"].number_format = "0%"
    sheet.append(["When?", datetime.time(7, 30)])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="(?s)sheet 'FAQ', row 9: answer is 0.5 .*row 10"):
        kvmem.read_facts(tmp_path / "a.xlsx")
