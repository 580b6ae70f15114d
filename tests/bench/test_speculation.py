"""`skipstone bench speculation`."""

import json

import pytest

from skipstone.bench.speculation import tasks
from skipstone.cli import main
from skipstone.cli.bench import print_tables
from skipstone.datafiles.prompts import Prompt

STORY = ". ".join(f"Sentence number {n} describes another {n * 7}th thing" for n in range(40))


def test_small_categories_are_pooled_and_alternate():
    names = ["qa"] * 46 + ["poems"] * 2 + ["code"] * 2
    groups = tasks.category_tasks(
        [Prompt(0, text=name, record={"category": name}) for name in names]
    )
    assert len(groups.pop("qa")) == 46
    assert [task.prompt[0]["content"] for task in groups.pop("chat")] == ["poems", "code"] * 2
    assert not groups


def test_only_long_prompts_give_passages_and_those_have_misspellings():
    [task] = tasks.copy_tasks([Prompt(1, text="Too short."), Prompt(2, text=STORY)])
    assert 0.9 < tasks.copied_share(STORY, task.passage) < 1
    assert tasks.is_copy(task.passage, task.passage.replace("number 3", "three"))
    assert not tasks.is_copy(task.passage, task.passage[:40])
    assert not tasks.is_copy(task.passage, "I would rather write something of my own. " * 12)


@pytest.mark.parametrize(
    ("reply", "loops"),
    [("", False), (STORY, False), ("Yes. " + "It is what it is. " * 9, True), ("10" * 50, True)],
)
def test_loops_are_recognised(reply, loops):
    assert tasks.is_loop(reply) == loops


def test_a_schema_with_a_valid_instance_is_also_asked_with_its_values(tmp_path):
    cases = [{"valid": False, "data": 1}, {"valid": True, "data": {"a": [{"size": 3}], "b": "x"}}]
    records = [{"schema": {"type": "object"}, "tests": cases}, {"schema": {"type": "null"}}]
    (file := tmp_path / "schemas.jsonl").write_text("\n".join(map(json.dumps, records)))
    groups = tasks.schema_tasks(file)
    [valued] = groups["schema+values"]
    assert len(groups["schema"]) == 2
    assert valued.prompt[0]["content"].endswith("The size is 3. The b is x.")


def test_each_row_has_both_servers_or_says_that_prompts_ran_out(tiny_model, tmp_path, capsys):
    (file := tmp_path / "prompts.txt").write_text("\n".join(f"Hello {n}" for n in range(5)))
    flags = "--streams 1,2,4 --per-row 2 --max-tokens 8 --temperature 1 --threads 1 --json"
    main(["bench", "speculation", str(tiny_model), "--prompts", str(file), *flags.split()])
    report = json.loads(capsys.readouterr().out)
    rows = report["rows"]
    assert [(row["streams"], row["prompts"]) for row in rows] == [(1, 2), (2, 2), (4, 0)]
    for row in rows[:2]:
        off, auto = row["sides"].values()
        assert off["tokens"] == auto["tokens"] > 0
        assert auto["ratio"] == pytest.approx(auto["tokens_per_s"] / off["tokens_per_s"])
    print_tables(report)
    table = capsys.readouterr().out
    assert f"{rows[0]['sides']['auto']['ratio']:.2f} (" in table
    assert "too few prompts" in table
