"""The op lists that equations are lowered to. No weights are read."""

import pytest

from skipstone import _core
from skipstone.graph import ops
from skipstone.graph import values as g
from skipstone.graph.lower import lower_value
from skipstone.graph.plan import make_plan
from skipstone.models.architectures import build_graph
from skipstone.models.blocks import linear
from tests.models.catalog import GEMMA4_SMALL, SIZES
from tests.tiny import CONFIG

X = g.Embed(g.Tensor("table", (10, 8)))
HYBRID = {"model_type": "qwen3_5_text", "head_dim": 8, "linear_num_value_heads": 2}
HYBRID |= {"linear_num_key_heads": 1, "linear_key_head_dim": 5, "linear_value_head_dim": 9}


def plan_of(**changed):
    return make_plan(build_graph(CONFIG | {"num_hidden_layers": 1} | changed))


def kinds(listed):
    return " ".join(type(op).__name__.removesuffix("Op") for op in listed)


def test_a_llama_layer_is_four_fused_linear_ops_around_attention():
    plan = plan_of()
    assert kinds(plan.layer_ops) == (
        "Embedding Tap Linear StoreKV KeepOutputRows Attention Linear Linear Linear Tap"
    )
    assert [(bool(op.norm), len(op.projections), op.epilogue) for op in plan.linears] == [
        (True, 3, "store"),
        (False, 1, "add"),
        (True, 2, "gated_silu"),
        (False, 1, "add"),
        (True, 1, "store"),
    ]


def test_each_projection_starts_on_a_strip_of_the_cpus_kernels():
    assert ops.COLUMN_ALIGNMENT == _core.LANES
    plan = plan_of(model_type="qwen3", head_dim=6)  # 36 columns of queries, and 12 of keys.
    [attention] = plan.attention_ops
    assert (attention.key_column, attention.value_column) == (48, 64)
    assert attention.qkv.width >= 64 + 12
    norms = [op for op in plan.layer_ops if isinstance(op, ops.HeadNormOp)]
    assert [(op.column, op.heads) for op in norms] == [(0, 6), (48, 2)]


@pytest.mark.parametrize(
    ("layer_types", "last", "live"),
    [
        (["linear_attention", "full_attention"], ops.StoreKVOp, "qkv"),
        (["full_attention", "linear_attention"], ops.GatedDeltaOp, "delta"),
    ],
)
def test_rows_are_dropped_once_and_only_after_the_last_state_is_stored(layer_types, last, live):
    listed = plan_of(**HYBRID, num_hidden_layers=2, layer_types=layer_types).layer_ops
    [at] = (index for index, op in enumerate(listed) if isinstance(op, ops.KeepOutputRowsOp))
    assert isinstance(listed[at - 1], last)
    assert not any(isinstance(op, ops.StoreKVOp | ops.GatedDeltaOp) for op in listed[at:])
    assert [buffer.role for buffer in listed[at].buffers] == [live, "residual"]


def test_an_mtp_head_needs_neither_the_embedding_nor_the_lm_head_of_its_own():
    config = CONFIG | HYBRID | {"full_attention_interval": 1}
    plan = make_plan(build_graph(config).mtp_head)
    assert kinds(plan.feature_ops) == "Input Norm Tap"
    names = {tensor.source.name for tensor in plan.tensors()}
    assert {name for name in names if not name.startswith("mtp.")} == {"model.norm.weight"}


def test_a_buffer_is_kept_only_if_it_is_read_before_it_is_next_written():
    listed = make_plan(build_graph(SIZES | GEMMA4_SMALL | {"model_type": "gemma4_text"})).layer_ops
    [keep] = (op for op in listed if isinstance(op, ops.KeepOutputRowsOp))
    widths = [(buffer.role, buffer.width) for buffer in keep.buffers]
    assert widths == [("qkv", 288), ("residual", 96), ("embedding 2", 5 * 20)]


def overwritten():
    first, second = linear(X, "first", 8, 8), linear(X, "second", 8, 8)
    return g.Concat([first, second, first])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (g.Silu(X), "no op computes this Silu"),
        (g.Silu(linear(X, "gate", 8, 8)) * linear(g.HiddenInput(8), "up", 8, 8), "the same value"),
        (g.Attention(X, X, X, g.Heads(1, 1, 8)), "must share a RoPE"),
        (overwritten(), "after its buffer has been overwritten"),
    ],
)
def test_equations_that_no_ops_compute_are_refused(value, message):
    with pytest.raises(NotImplementedError, match=message):
        lower_value(value)
