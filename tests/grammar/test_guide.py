"""The guide's examples run in order, and print what it says they print."""

import re


def test_the_examples_run(pytestconfig, smol_135m, capsys):
    guide = (pytestconfig.rootpath / "docs/structured-output.md").read_text()
    examples = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", guide, re.DOTALL)
    assert len(examples) >= 5
    names = {}
    for code, printed in examples:
        exec(code, names)
        out = capsys.readouterr().out
        assert out == printed if printed else out
    names["llm"].close()
