"""Whether the slots that reads pick follow their labels."""

import math

import torch
from torch import Tensor

from kvmem.diagnosis import metrics
from kvmem.diagnosis.report import Finding, Report

CROWDED = 3  # labels a slot, both counted by the exponential of their entropy
LABEL_READS = 50_000


def judge_labels(labels: Tensor, winners: Tensor, report: Report) -> None:
    picks = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:LABEL_READS]
    labels, winners = labels[picks], winners[picks]
    information, shuffled = metrics.mutual_information(labels, winners), metrics.shuffled_information(labels, winners)
    chance, noise = float(shuffled.mean()), float(shuffled.std())
    room = min(metrics.class_entropy(labels), metrics.class_entropy(winners)) - chance
    alignment = (information - chance) / max(room, 1e-6)
    report.metrics.update(label_information=information, label_information_shuffled=chance, label_alignment=alignment)
    # A few slots can beat shuffled labels and still be unable to tell most labels apart, while others lie idle.
    crowding = math.exp(metrics.class_entropy(labels) - metrics.class_entropy(winners))
    if crowding > CROWDED and 1 < len(winners.unique()) <= report.metrics["slots"] / 4:
        report.findings.append(Finding("label_blind", "labels for each slot in use", crowding, f"under {CROWDED}"))
        return
    if len(labels.unique()) > 1 and len(winners.unique()) == 1:
        blind = True
    elif alignment < 0.5 and room < max(8 * noise, 1e-6) or room < 1e-6:
        report.doubts.append("labels: too few reads share a slot or a label to tell them from shuffled ones")
        return
    else:
        blind = information - chance < max(3.5 * noise, 0.01 * room) and alignment < 0.5
    if blind:
        healthy = f"clearly over {chance:.4g}, which shuffled labels give"
        report.findings.append(Finding("label_blind", "label–slot mutual information", information, healthy))
