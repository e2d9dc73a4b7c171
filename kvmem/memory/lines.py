"""What a memory can read in place of one token's state: a summary of the line of text so far."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class LineSummary(nn.Module):
    """The running sum, since the line began, of normalised and whitened states. It has nothing to train.

    `ends` [vocabulary] marks the tokens that end a line. A state h counts as (rmsnorm(h) − mean) @ whitening.
    """

    mean: Tensor
    whitening: Tensor
    ends: Tensor

    def __init__(self, mean: Tensor, whitening: Tensor, ends: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("whitening", whitening)
        self.register_buffer("ends", ends)

    def forward(
        self, hidden: Tensor, skipped: Tensor, first: Tensor | None = None, carried: Tensor | None = None
    ) -> Tensor:
        """Sums [rows, tokens, width] of states of that shape.

        The sum is zero at a `skipped` token [rows, tokens], such as a line break or padding, and starts again after it.
        It also starts again at a `first` token. `carried` [rows, 1, width] is the sum before these tokens.
        """
        terms = (F.rms_norm(hidden.float(), hidden.shape[-1:]) - self.mean) @ self.whitening
        terms = terms.masked_fill(skipped[..., None], 0)
        totals = terms.cumsum(1) if carried is None else carried + terms.cumsum(1)
        restarts = skipped if first is None else skipped | first
        columns = torch.arange(terms.shape[1], device=terms.device)
        start = torch.where(restarts, columns, -1).cummax(1).values[..., None]  # −1 until the first restart
        earlier_lines = (totals - terms).take_along_dim(start.clamp_min(0), 1)
        return totals - earlier_lines.masked_fill(start < 0, 0)
