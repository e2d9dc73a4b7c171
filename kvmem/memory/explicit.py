"""The language model's trained slot memory. Experiments 005 and 006 are settings of this class."""

import torch
from torch import Tensor, nn

from kvmem.memory.addressing import SlotMemory, dot_scores
from kvmem.memory.lines import LineSummary


class ExplicitKVMemory(SlotMemory):
    """gate · R(softmax(Q(RMSNorm(h)) · Kᵀ / (√d · τ)) · V), to be added to a decoder layer's output.

    With a `line`, `splice` gives it that summary of the line so far as h, and not one token's state.
    """

    def __init__(
        self,
        hidden_size: int = 1024,
        num_slots: int = 128,
        key_dim: int = 128,
        value_dim: int = 512,
        temperature: float = 1.0,
        readout_init_std: float = 0.0,
        line: LineSummary | None = None,
    ) -> None:
        super().__init__()
        if temperature <= 0 or readout_init_std < 0:
            raise ValueError(f"need temperature > 0 and readout_init_std ≥ 0, not {temperature} and {readout_init_std}")
        self.hidden_size, self.temperature, self.line = hidden_size, temperature, line
        self.norm = nn.RMSNorm(hidden_size, eps=1e-6)
        self.query = nn.Linear(hidden_size, key_dim)
        self.keys = nn.Parameter(torch.randn(num_slots, key_dim) * 0.02)
        self.values = nn.Parameter(torch.randn(num_slots, value_dim) * 0.02)
        self.readout = nn.Linear(value_dim, hidden_size, bias=False)
        self.gate = nn.Parameter(torch.ones(hidden_size))
        with torch.no_grad():  # drawn even when it is zero, so that arms with one seed share their random stream
            self.readout.weight.normal_().mul_(readout_init_std)
        self._last_input: Tensor | None = None

    def address(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The queries and keys of a read, such that its scores at τ = 1 are q·k / √d."""
        return self.query(self.norm(hidden.to(self.keys.dtype))), self.keys

    def forward(self, hidden: Tensor) -> Tensor:
        self._last_input = hidden.detach()
        read = self.attend(*self.address(hidden), self.temperature) @ self.values
        return self.on_read(self.gate * self.readout(read)).to(hidden.dtype)

    def usage_probs(self, hidden: Tensor | None = None) -> Tensor:
        """The addresses [..., slots] of these states, or else of the last forward pass's, with a gradient.

        They are computed again here: reentrant checkpointing runs the forward pass without a graph, so a loss on
        addresses captured there would be a constant.
        """
        hidden = self._last_input if hidden is None else hidden
        if hidden is None:
            raise RuntimeError("usage_probs() needs a forward pass first")
        return (dot_scores(*self.address(hidden)) / self.temperature).softmax(-1)
