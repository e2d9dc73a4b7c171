import csv
import io
import json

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
