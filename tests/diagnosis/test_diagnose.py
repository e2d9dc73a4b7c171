import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvmem
from kvmem.diagnosis import metrics
from kvmem.diagnosis.inputs import read_tensors
from kvmem.studies.borrowing import definitions

notebook = definitions("diagnose")
FAULTY, HEALTHY, make_case = notebook.FAULTY, notebook.HEALTHY, notebook.make_case
SIZES = {"slots": 16, "width": 32, "reads": 240}


@pytest.mark.parametrize("kind", FAULTY + HEALTHY)
def test_the_planted_fault_comes_first_and_health_gets_no_finding(kind):
    firsts = [kvmem.diagnose(**make_case(kind, seed)).codes[:1] for seed in range(5000, 5020)]
    assert firsts.count([kind] if kind in FAULTY else []) >= (18 if kind in FAULTY else 20)


@pytest.mark.parametrize("kind", ["flat_scores", "single_slot", "label_blind", "healthy"])
def test_ready_scores_get_the_same_diagnosis(kind):
    case = make_case(kind, 1, **SIZES)
    scores = case["queries"] @ case["keys"].T / 32**0.5
    assert kvmem.diagnose(scores=scores, labels=case["labels"]).codes == kvmem.diagnose(**case).codes


@given(st.sampled_from(FAULTY + HEALTHY), st.sampled_from(["float16", "bfloat16", "float64", "numpy"]))
def test_array_types_batch_axes_and_padding_do_not_matter(kind, form):
    case = make_case(kind, 2, **SIZES)
    padded = torch.cat([case["queries"].view(4, 60, 32), torch.full((4, 9, 32), torch.nan)], 1)
    labels = torch.cat([case["labels"].view(4, 60), torch.full((4, 9), -100)], 1)
    given = case | {"queries": padded, "labels": labels, "mask": labels >= 0}
    for name in ("queries", "keys", "values"):
        given[name] = given[name].numpy() if form == "numpy" else given[name].to(getattr(torch, form))
    assert kvmem.diagnose(**given).codes[:1] == kvmem.diagnose(**case).codes[:1]


def test_a_finding_has_evidence_an_experiment_and_a_remedy():
    report = kvmem.diagnose(**make_case("flat_scores", 1, **SIZES))
    finding = report.findings[0]
    before, after = (float(word.strip(",")) for word in finding.intervention.split("entropy from ")[1].split()[:3:2])
    assert report.status == "faulty" and after < before - 1
    assert all(part in str(report) for part in (finding.code, finding.evidence, finding.intervention, finding.remedy))


def test_a_shared_key_bias_is_ruled_out_by_experiment():
    case = make_case("flat_scores", 1, **SIZES)
    report = kvmem.diagnose(case["queries"], case["keys"] + 9 * torch.randn(32))
    assert report.codes == ["flat_scores"] and "shared bias" in report.notes[0]


def test_keys_that_are_mostly_copies_are_identical_keys():
    case = make_case("healthy", 1, **SIZES)
    assert kvmem.diagnose(case["queries"], case["keys"][[0, 1, 2] + [3] * 13]).codes[0] == "identical_keys"


def test_lopsided_labels_explain_lopsided_usage():
    labels = torch.tensor([0] * 470 + [1, 2, 3] * 10)
    scores = 8.0 * torch.eye(4)[labels]
    assert kvmem.diagnose(scores=scores).codes == ["single_slot"]
    assert kvmem.diagnose(scores=scores, labels=[f"class {label}" for label in labels]).status == "healthy"


def test_too_few_reads_are_inconclusive():
    assert kvmem.diagnose(**make_case("healthy", 1, **SIZES | {"reads": 8})).status == "inconclusive"
    assert kvmem.diagnose(scores=9 * torch.eye(64), labels=torch.arange(64) % 2).status == "inconclusive"


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("queries", torch.full((240, 32), torch.nan)),
        ("queries", torch.zeros(0, 32)),
        ("keys", torch.randn(16, 31)),
        ("keys", torch.full((16, 32), torch.inf)),
        ("values", torch.randn(15, 32)),
        ("labels", torch.zeros(7)),
        ("mask", torch.zeros(240)),
        ("scores", torch.zeros(240, 16)),
        ("top_k", 17),
        ("heads", 1),
        ("slot_mask", torch.ones(15)),
        ("temperature", 0),
    ],
)
def test_bad_input_is_refused_by_name(name, bad):
    with pytest.raises(ValueError, match=name):
        kvmem.diagnose(**make_case("healthy", 1, **SIZES) | {name: bad})


def test_tensor_files(tmp_path):
    case = make_case("single_slot", 1, **SIZES)
    safetensors.torch.save_file(case, tmp_path / "a.safetensors")
    np.savez(tmp_path / "a.npz", **{name.title(): tensor.numpy() for name, tensor in case.items()}, step=3)
    for name in ("a.safetensors", "a.npz"):
        assert kvmem.diagnose(**read_tensors(tmp_path / name)).codes[0] == "single_slot"
    (tmp_path / "b.npz").write_text("no arrays")
    with pytest.raises(ValueError, match="b.npz"):
        read_tensors(tmp_path / "b.npz")


@given(st.integers(0, 999))
def test_metrics_agree_with_their_definitions(seed):
    torch.manual_seed(seed)
    vectors, labels = torch.randn(9, 5) + 1, torch.randint(4, (200,))
    cosines = torch.cosine_similarity(vectors[:, None], vectors, dim=-1)[~torch.eye(9, dtype=torch.bool)]
    assert metrics.pair_cosine(vectors) == pytest.approx(cosines.mean().item(), abs=1e-5)
    assert metrics.mutual_information(labels, 3 - labels) == pytest.approx(metrics.class_entropy(labels))
    states = torch.randn(400, 5)
    assert metrics.readback_error(3 * states + 1, states) < 0.01
    rotated = states.roll(1, 1)
    assert metrics.readback_error(rotated, states, fitted=True) < 0.01 and metrics.readback_error(rotated, states) > 0.9
    assert metrics.readback_error(1e-7 * states, states) > 0.99


def test_slots_masked_with_minus_infinity_are_accepted():
    scores = torch.randn(200, 8)
    assert (
        kvmem.diagnose(scores=scores.masked_fill(scores < scores.topk(2).values[:, 1:], -torch.inf)).status == "healthy"
    )


def test_many_labels_in_a_few_of_many_slots_are_label_blind():
    labels = torch.arange(24).repeat(2)
    assert kvmem.diagnose(scores=9 * torch.eye(128)[labels % 5], labels=labels).codes == ["label_blind"]
    assert kvmem.diagnose(scores=9 * torch.eye(5)[labels % 5], labels=labels).status == "healthy"
