"""The EAGLE-3 head of `models/eagle3.py` in torch, arranged to avoid repeated matmuls."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from skipstone.checkpoint.config import Config
from skipstone.models.blocks import GraphBuilder
from skipstone.train.eagle3.batch import PackedBatch

LAYER, ATTENTION, MLP = "layers.0", "layers.0.self_attn", "layers.0.mlp"
# The inputs of these norms are constants, so freezing the norms saves the inputs' gradients. The
# matrix after each norm can learn the same scaling.
_FROZEN = ("embed_tokens", "lm_head", "fc_norm", "input_norm", f"{LAYER}.input_layernorm")
# Replies cost more to generate than to train on, so each is seen often, and could be memorised.
_STATE_DROPOUT, _MLP_DROPOUT, _DROPOUT_MASKS = 0.1, 0.1, 61


@dataclass(frozen=True)
class DraftStep:
    """One draft position, for all the drafts that have been correct so far."""

    origins: Tensor  # The batch row at which each draft began.
    rows: Tensor  # The batch row that each has reached.
    logits: Tensor
    correct: Tensor  # Whether the head's top token is the target's.


class Eagle3Head:
    def __init__(
        self,
        config: dict[str, Any],
        weights: dict[str, Tensor],
        token_ids: Tensor,
        target_embedding: Tensor,
        device: torch.device,
    ) -> None:
        """`weights` have the checkpoint's names, less `.weight`. `token_ids` is its vocabulary."""
        self.config, self.device, self.token_ids = config, device, token_ids.to(device)
        self.weights = {
            name: weight.to(device, torch.float32).requires_grad_(not name.startswith(_FROZEN))
            for name, weight in weights.items()
        }
        self.embedding = self.weights.get("embed_tokens", target_embedding.to(device))
        self.flags = Config(config)
        sizes = self.flags.section("transformer_layer_config")
        self.sizes = GraphBuilder(sizes, None)
        sliding = sizes.items("layer_types", str)[:1] == ["sliding_attention"]
        self.window = sizes.size("sliding_window") if sliding else 0

    def unroll(
        self,
        batch: PackedBatch,
        depth: int,
        dtype: torch.dtype,
        rng: torch.Generator | None = None,  # For dropout, which is off without it.
    ) -> Iterator[DraftStep]:
        """Draft from every row at once, for as long as each draft is right.

        Nothing after a wrong guess is ever accepted, so those steps are neither run nor learnt.
        """
        net = _ForwardPass(self, batch, dtype, rng)
        origins = torch.arange(len(batch.offsets), device=self.device)
        state = net.prefill()
        for step in range(depth):
            rows = origins + step
            state, logits = net.decode(state, origins, step)
            correct = self.token_ids[logits.argmax(-1)] == batch.top_ids[rows, 0]
            yield DraftStep(origins, rows, logits, correct)
            alive = (correct & (batch.remaining[rows] > 0)).nonzero()[:, 0]
            if not len(alive):
                return
            origins, state = origins[alive], state.index_select(0, alive)
            net.keep(alive)


class _ForwardPass:
    """The head over one batch: its weights in the compute dtype, and its KV cache."""

    def __init__(
        self, head: Eagle3Head, batch: PackedBatch, dtype: torch.dtype, rng: torch.Generator | None
    ) -> None:
        self._head, self._batch, self._dtype, self._dropout_rng = head, batch, dtype, rng
        self._heads = head.sizes.heads
        self._w = {name: w.to(dtype) for name, w in head.weights.items() if name != "embed_tokens"}
        # Half of each of q, k and v depends on the token alone, and few tokens are distinct.
        tokens, self._unique_index = torch.unique(batch.tokens, return_inverse=True)
        embedded = self._norm(head.embedding[tokens].to(dtype), f"{LAYER}.input_layernorm")
        self._token_terms, self._state_weights = {}, {}
        for part in "qkv":
            token_half, state_half = self._w[f"{ATTENTION}.{part}_proj"].chunk(2, 1)
            # In float32, because a common token's gradient is a sum over hundreds of rows.
            self._token_terms[part] = linear(embedded, token_half.contiguous()).float()
            self._state_weights[part] = state_half.contiguous()
        rope = head.sizes.rope
        inv_freq = torch.tensor(rope.inv_freq, device=head.device)
        angles = batch.positions[:, None, None] * inv_freq
        self._cos = (rope.factor * torch.cat([angles.cos(), angles.cos()], -1)).to(dtype)
        self._sin = (rope.factor * torch.cat([-angles.sin(), angles.sin()], -1)).to(dtype)
        self._context: list[tuple[Tensor, Tensor]] = []  # By example: [kv heads, inputs, dim].
        self._drafted: list[tuple[Tensor, Tensor]] = []  # By step: [drafts, kv heads, dim].

    def prefill(self) -> Tensor:
        """Compute keys and values from the target's states, and return each row's hidden state."""
        batch, flags = self._batch, self._head.flags
        parts = list(batch.states.to(self._dtype).unbind(1))
        if flags.flag("fc_norm", False):
            parts = [self._norm(part, f"fc_norm.{index}") for index, part in enumerate(parts)]
        joined = torch.cat(parts, -1)
        if flags.flag("norm_before_fc", False):
            joined = self._norm(joined, "input_norm")
        state = linear(self._dropout(joined, _STATE_DROPOUT), self._w["fc"])
        normed = self._norm(state, f"{LAYER}.hidden_norm")
        inputs = torch.arange(len(state), device=state.device)
        k, v = (torch.split(self._project(part, normed, inputs), batch.lengths) for part in "kv")
        self._context = [(a.transpose(0, 1), b.transpose(0, 1)) for a, b in zip(k, v, strict=True)]
        return state.index_select(0, batch.offsets)

    def decode(self, state: Tensor, origins: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """Run one draft step, and return the next hidden state and the logits."""
        w, flags, inputs = self._w, self._head.flags, self._batch.offsets[origins] + step
        normed = self._norm(state, f"{LAYER}.hidden_norm")
        if step:
            k, v = (self._project(part, normed, inputs) for part in "kv")
            self._drafted.append((k, v))
        attended = self._attend(self._project("q", normed, inputs), origins, step)
        x = normed if flags.flag("norm_before_residual", False) else state
        x = x + linear(attended, w[f"{ATTENTION}.o_proj"])
        n = self._norm(x, f"{LAYER}.post_attention_layernorm")
        gated = silu(linear(n, w[f"{MLP}.gate_proj"])) * linear(n, w[f"{MLP}.up_proj"])
        x = x + linear(self._dropout(gated, _MLP_DROPOUT), w[f"{MLP}.down_proj"])
        n = self._norm(x, "norm")
        return n if flags.flag("norm_output", False) else x, linear(n, w["lm_head"])

    def keep(self, drafts: Tensor) -> None:
        self._drafted = [
            (k.index_select(0, drafts), v.index_select(0, drafts)) for k, v in self._drafted
        ]

    def _project(self, part: str, normed: Tensor, inputs: Tensor) -> Tensor:
        """[rows, heads, dim]"""
        from_token = self._token_terms[part].index_select(0, self._unique_index[inputs])
        x = from_token.to(self._dtype) + linear(normed, self._state_weights[part])
        x = x.view(len(inputs), -1, self._heads.dim)
        if part == "v":
            return x
        if (name := f"{ATTENTION}.{part}_norm") in self._w:
            x = self._norm(x, name)
        return x * self._cos[inputs] + x.roll(self._heads.dim // 2, -1) * self._sin[inputs]

    def _attend(self, q: Tensor, origins: Tensor, step: int) -> Tensor:
        """Each draft sees the context up to where it began, and then its own steps."""
        batch, kv, window = self._batch, self._heads.kv, self._head.window
        q = (q * self._heads.dim**-0.5).unflatten(1, (kv, -1))  # [drafts, kv heads, group, dim]
        counts = batch.example_index[origins].bincount(minlength=len(batch.lengths)).tolist()
        began = torch.split(batch.positions[batch.offsets[origins]], counts)
        own = [(q * k[:, :, None]).sum(-1, keepdim=True).split(counts) for k, _ in self._drafted]
        outputs, own_probs = [], []
        for index, (rows, (k, v)) in enumerate(zip(q.split(counts), self._context, strict=True)):
            if not (count := counts[index]):
                continue
            length = k.shape[1]
            distance = began[index][:, None] - torch.arange(1, length + 1, device=q.device)
            masked = (distance < 0) | (distance + step >= window) if window else distance < 0
            mask = torch.zeros_like(distance, dtype=q.dtype).masked_fill_(masked, -torch.inf)
            scores = rows.permute(1, 2, 0, 3).flatten(1, 2) @ k.mT
            scores = scores.unflatten(1, (-1, count)) + mask  # [kv heads, group, drafts, inputs]
            if own:
                scores = torch.cat([scores, *(s[index].permute(1, 2, 0, 3) for s in own)], -1)
            probs = scores.softmax(-1)
            if own:
                probs, last = probs.split([length, step], -1)
                own_probs.append(last.permute(2, 0, 1, 3))
            output = probs.flatten(1, 2) @ v
            outputs.append(output.unflatten(1, (-1, count)).permute(2, 0, 1, 3))
        attended = torch.cat(outputs)
        if own:
            for prob, (_, v) in zip(torch.cat(own_probs).unbind(-1), self._drafted, strict=True):
                attended = attended + prob[..., None] * v[:, :, None]
        return attended.flatten(1)

    def _dropout(self, x: Tensor, rate: float) -> Tensor:
        """Rows share a few masks, since drawing one for each would cost a quarter of the step."""
        if self._dropout_rng is None or not rate:
            return x
        kept = torch.rand(_DROPOUT_MASKS, x.shape[1], generator=self._dropout_rng) >= rate
        masks = (kept / (1 - rate)).to(x)
        return x * masks[torch.arange(len(x), device=x.device) % _DROPOUT_MASKS]

    def _norm(self, x: Tensor, name: str) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        power = length.float().square() / x.shape[-1]
        return x * (power + self._head.sizes.eps).rsqrt().to(x.dtype) * self._w[name]
