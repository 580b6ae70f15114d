"""The EAGLE-3 head of `models/eagle3.py` in torch, arranged so that training wastes no product."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from skipstone.checkpoint.config import Config
from skipstone.models.blocks import Decoder
from skipstone.train.batch import PackedBatch

LAYER, ATTENTION, MLP = "layers.0", "layers.0.self_attn", "layers.0.mlp"
# These read only constants, so holding them still spares their inputs' gradients. Each of the norms
# feeds a matrix that can learn the same.
_FROZEN = ("embed_tokens", "lm_head", "fc_norm", "input_norm", f"{LAYER}.input_layernorm")
# Replies cost more to write than to learn from, so each is seen many times, and could be memorised.
_STATE_DROPOUT, _MLP_DROPOUT, _MASKS = 0.1, 0.1, 61


@dataclass(frozen=True)
class DraftStep:
    """One depth of all the drafts that have come this far."""

    origins: Tensor  # The batch's rows that they began at.
    rows: Tensor  # And that they have reached.
    logits: Tensor
    right: Tensor  # Whether the likeliest token is the target's.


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
        self.sizes = Decoder(sizes, None)
        sliding = sizes.items("layer_types", str)[:1] == ["sliding_attention"]
        self.window = sizes.size("sliding_window") if sliding else 0

    def unroll(
        self,
        batch: PackedBatch,
        depth: int,
        dtype: torch.dtype,
        noise: torch.Generator | None = None,
    ) -> Iterator[DraftStep]:
        """Draft from every row at once, for as long as each draft is right.

        Nothing after a wrong guess is ever accepted, so those steps are neither run nor learnt.
        """
        net = _ForwardPass(self, batch, dtype, noise)
        origins = torch.arange(len(batch.offsets), device=self.device)
        state = net.prefill()
        for step in range(depth):
            rows = origins + step
            state, logits = net.decode(state, origins, step)
            right = self.token_ids[logits.argmax(-1)] == batch.top_ids[rows, 0]
            yield DraftStep(origins, rows, logits, right)
            going = (right & (batch.remaining[rows] > 0)).nonzero()[:, 0]
            if not len(going):
                return
            origins, state = origins[going], state.index_select(0, going)
            net.keep(going)


class _ForwardPass:
    """The head over one batch: its weights in the working type, and its keys and values."""

    def __init__(
        self,
        head: Eagle3Head,
        batch: PackedBatch,
        dtype: torch.dtype,
        noise: torch.Generator | None,
    ) -> None:
        self._head, self._batch, self._dtype, self._noise = head, batch, dtype, noise
        self._heads = head.sizes.heads
        self._w = {name: w.to(dtype) for name, w in head.weights.items() if name != "embed_tokens"}
        # Half of each of q, k and v depends on the token alone, and few tokens are distinct.
        tokens, self._token_of = torch.unique(batch.tokens, return_inverse=True)
        embedded = self._norm(head.embedding[tokens].to(dtype), f"{LAYER}.input_layernorm")
        self._of_token, self._of_state = {}, {}
        for part in "qkv":
            left, right = self._w[f"{ATTENTION}.{part}_proj"].chunk(2, 1)
            # In float32, because a common token's gradient is a sum over hundreds of rows.
            self._of_token[part] = linear(embedded, left.contiguous()).float()
            self._of_state[part] = right.contiguous()
        rope = head.sizes.rope
        turns = torch.tensor(rope.per_position, device=head.device)
        angles = batch.positions[:, None, None] * turns
        self._cos = (rope.factor * torch.cat([angles.cos(), angles.cos()], -1)).to(dtype)
        self._sin = (rope.factor * torch.cat([-angles.sin(), angles.sin()], -1)).to(dtype)
        self._context: list[tuple[Tensor, Tensor]] = []  # By example: [kv heads, slots, dim].
        self._drafted: list[tuple[Tensor, Tensor]] = []  # By step: [drafts, kv heads, dim].

    def read(self) -> Tensor:
        """Fill the context from the target's states, and give the rows' own."""
        batch, flags = self._batch, self._head.flags
        parts = list(batch.states.to(self._dtype).unbind(1))
        if flags.flag("fc_norm", False):
            parts = [self._norm(part, f"fc_norm.{index}") for index, part in enumerate(parts)]
        joined = torch.cat(parts, -1)
        if flags.flag("norm_before_fc", False):
            joined = self._norm(joined, "input_norm")
        state = linear(self._dropped(joined, _STATE_DROPOUT), self._w["fc"])
        normed = self._norm(state, f"{LAYER}.hidden_norm")
        slots = torch.arange(len(state), device=state.device)
        k, v = (torch.split(self._project(part, normed, slots), batch.lengths) for part in "kv")
        self._context = [(a.transpose(0, 1), b.transpose(0, 1)) for a, b in zip(k, v, strict=True)]
        return state.index_select(0, batch.offsets)

    def layer(self, state: Tensor, origins: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """The next step's state, and the logits."""
        w, flags, slots = self._w, self._head.flags, self._batch.offsets[origins] + step
        normed = self._norm(state, f"{LAYER}.hidden_norm")
        if step:
            k, v = (self._project(part, normed, slots) for part in "kv")
            self._drafted.append((k, v))
        attended = self._attend(self._project("q", normed, slots), origins, step)
        x = normed if flags.flag("norm_before_residual", False) else state
        x = x + linear(attended, w[f"{ATTENTION}.o_proj"])
        n = self._norm(x, f"{LAYER}.post_attention_layernorm")
        gated = silu(linear(n, w[f"{MLP}.gate_proj"])) * linear(n, w[f"{MLP}.up_proj"])
        x = x + linear(self._dropped(gated, _MLP_DROPOUT), w[f"{MLP}.down_proj"])
        n = self._norm(x, "norm")
        return n if flags.flag("norm_output", False) else x, linear(n, w["lm_head"])

    def keep(self, drafts: Tensor) -> None:
        self._drafted = [
            (k.index_select(0, drafts), v.index_select(0, drafts)) for k, v in self._drafted
        ]

    def _project(self, part: str, normed: Tensor, slots: Tensor) -> Tensor:
        """[rows, heads, dim]"""
        of_token = self._of_token[part].index_select(0, self._token_of[slots]).to(self._dtype)
        x = (of_token + linear(normed, self._of_state[part])).view(len(slots), -1, self._heads.dim)
        if part == "v":
            return x
        if (name := f"{ATTENTION}.{part}_norm") in self._w:
            x = self._norm(x, name)
        return x * self._cos[slots] + x.roll(self._heads.dim // 2, -1) * self._sin[slots]

    def _attend(self, q: Tensor, origins: Tensor, step: int) -> Tensor:
        """Each draft sees the context up to where it began, and then its own steps."""
        batch, kv, window = self._batch, self._heads.kv, self._head.window
        q = (q * self._heads.dim**-0.5).unflatten(1, (kv, -1))  # [drafts, kv heads, group, dim]
        counts = batch.example_index[origins].bincount(minlength=len(batch.lengths)).tolist()
        began = torch.split(batch.positions[batch.offsets[origins]], counts)
        own = [(q * k[:, :, None]).sum(-1, keepdim=True).split(counts) for k, _ in self._drafted]
        outputs, own_shares = [], []
        for index, (rows, (k, v)) in enumerate(zip(q.split(counts), self._context, strict=True)):
            if not (count := counts[index]):
                continue
            length = k.shape[1]
            back = began[index][:, None] - torch.arange(1, length + 1, device=q.device)
            unseen = (back < 0) | (back + step >= window) if window else back < 0
            mask = torch.zeros_like(back, dtype=q.dtype).masked_fill_(unseen, -torch.inf)
            scores = rows.permute(1, 2, 0, 3).flatten(1, 2) @ k.mT
            scores = scores.unflatten(1, (-1, count)) + mask  # [kv heads, group, drafts, slots]
            if own:
                scores = torch.cat([scores, *(s[index].permute(1, 2, 0, 3) for s in own)], -1)
            shares = scores.softmax(-1)
            if own:
                shares, last = shares.split([length, step], -1)
                own_shares.append(last.permute(2, 0, 1, 3))
            output = shares.flatten(1, 2) @ v
            outputs.append(output.unflatten(1, (-1, count)).permute(2, 0, 1, 3))
        attended = torch.cat(outputs)
        if own:
            for share, (_, v) in zip(torch.cat(own_shares).unbind(-1), self._drafted, strict=True):
                attended = attended + share[..., None] * v[:, :, None]
        return attended.flatten(1)

    def _dropped(self, x: Tensor, share: float) -> Tensor:
        """Dropout. Drawing a mask for each row would cost a quarter of the step, so rows share."""
        if self._noise is None or not share:
            return x
        kept = torch.rand(_MASKS, x.shape[1], generator=self._noise) >= share
        masks = (kept / (1 - share)).to(x)
        return x * masks[torch.arange(len(x), device=x.device) % _MASKS]

    def _norm(self, x: Tensor, name: str) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        power = length.float().square() / x.shape[-1]
        return x * (power + self._head.sizes.eps).rsqrt().to(x.dtype) * self._w[name]
