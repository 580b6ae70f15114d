import json

import pytest

from skipstone.cli import build_parser, main
from skipstone.cli.options import export


def vllm_flags(folder, layers):
    """As speculators' launcher spells them."""
    speculative = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layers}},
    }
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": folder},
    }
    return [
        "--speculative_config",
        json.dumps(speculative),
        "--kv_transfer_config",
        json.dumps(transfer),
    ]


@pytest.mark.parametrize(
    "flags",
    [vllm_flags("a", [3, 1]), ["--hidden-states-dir", "a", "--hidden-states-layers", "3,1"]],
)
def test_both_spellings_name_the_folder_and_the_layers(flags):
    flags = [word.replace("_", "-") if word.startswith("--") else word for word in flags]
    args = build_parser(["serve"]).parse_args(["serve", *flags])
    export.translate(args)
    assert (args.hidden_states_dir, args.hidden_states_layers) == ("a", [3, 1])
    assert args.speculative_config is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (vllm_flags("a", [1])[:2], "needs a folder"),
        (vllm_flags(None, [1]), "needs a folder"),
        (["--hidden-states-budget", "1GB"], "needs a folder"),
        (["--hidden-states-dir", ""], "needs a folder"),
        (vllm_flags("a", "1"), "list of layer ids"),
        (vllm_flags("a", [4]), "from 0 to 3"),
        ([*vllm_flags("a", [1]), "--hidden-states-dir", "b"], "disagree"),
        (["--kv-transfer-config", '{"kv_connector": "Nixl"}'], "ExampleHiddenStatesConnector"),
    ],
)
def test_a_mistake_stops_the_start(tiny_model, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    assert main(["serve", str(tiny_model), "--port", "0", *flags]) == 1
    assert message in capsys.readouterr().err
