"""Measures of addressing and content, as pure functions of tensors."""

import torch
from torch import Tensor
from torch.nn import functional as F


def entropy(probs: Tensor) -> Tensor:
    """Nats, over the last axis."""
    return torch.special.entr(probs).sum(-1)


def class_entropy(classes: Tensor) -> float:
    """Entropy of the histogram of integers [n]."""
    return float(entropy(classes.unique(return_counts=True)[1].cpu().double() / len(classes)))


def pair_cosine(vectors: Tensor) -> float:
    """Mean cosine between distinct rows of [n, d], in time linear in n."""
    units, n = F.normalize(vectors.detach().cpu().double(), dim=-1), len(vectors)
    return float((units.sum(0).square().sum() - units.square().sum()) / max(n * (n - 1), 1))


def slot_diversity(slots: Tensor) -> float:
    """1 − mean cosine between distinct slots. Slots that were never written score about 1."""
    return 1 - pair_cosine(slots)


def relative_spread(vectors: Tensor) -> float:
    """Size of the rows of [n, d] after centring ÷ before: 0 when all are equal."""
    vectors = vectors.detach().cpu().double()
    return float((vectors - vectors.mean(0)).norm() / vectors.norm().clamp_min(1e-300))


def directions(vectors: Tensor) -> float:
    """How many directions the rows of [n, d] vary along: the participation ratio of their covariance."""
    centred = (vectors - vectors.mean(0)).double()
    covariance = centred.T @ centred
    return float(covariance.trace().square() / covariance.square().sum().clamp_min(1e-300))


def margin(scores: Tensor) -> Tensor:
    """Largest minus second largest, over the last axis."""
    return -scores.topk(2).values.diff()[..., 0]


def slots_used(scores: Tensor) -> int:
    """Distinct top-1 slots over scores [..., slots]."""
    return len(scores.argmax(-1).unique())


def contingency(labels: Tensor, slots: Tensor, num_slots: int) -> Tensor:
    """Counts [labels, slots] for integers from 0."""
    return (labels * num_slots + slots).bincount(minlength=(int(labels.max()) + 1) * num_slots).view(-1, num_slots)


def mutual_information(labels: Tensor, slots: Tensor) -> float:
    """Nats between two integer vectors [n]. Few samples bias it upward: compare with `shuffled_information`."""
    joint = labels * (int(slots.max()) + 1) + slots
    return max(class_entropy(labels) + class_entropy(slots) - class_entropy(joint), 0.0)


def shuffled_information(labels: Tensor, slots: Tensor, shuffles: int = 24) -> Tensor:
    """The mutual information under each of several shuffles of the labels, drawn from a private random stream."""
    generator = torch.Generator().manual_seed(0)
    orders = (torch.randperm(len(labels), generator=generator) for _ in range(shuffles))
    return torch.tensor([mutual_information(labels[order], slots) for order in orders])


def readback_error(reads: Tensor, states: Tensor, fitted: bool = False) -> float:
    """Squared error of states [n, d] recovered from reads [n, d] ÷ that of guessing the mean state.

    The probe takes the read as the state, up to one gain and an offset, so it measures what the slots hold. A `fitted`
    probe is a ridge regression instead, which can learn what each slot stands for, and so measures only addressing.
    Either is set on the first half and scored on the second, and is damped so that it cannot blow up a still read.
    """
    (fit_reads, reads), (fit_states, states) = reads.cpu().double().chunk(2), states.cpu().double().chunk(2)
    x, y = fit_reads - fit_reads.mean(0), fit_states - fit_states.mean(0)
    damping, identity = 1e-3 * y.square().sum() / y.shape[1], torch.eye(x.shape[1], dtype=x.dtype)
    if fitted:
        probe = torch.linalg.solve(x.T @ x + damping * identity, x.T @ y)
    else:
        probe = (x * y).sum() / (x.square().sum() + damping) * identity
    truth = states - fit_states.mean(0)
    return float((truth - (reads - fit_reads.mean(0)) @ probe).square().sum() / truth.square().sum())
