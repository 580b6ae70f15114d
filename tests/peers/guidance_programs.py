"""Real guidance programs on `skipstone.compat.guidance`. Runs in guidance's own environment."""

import json
import re
import sys
from pathlib import Path

import guidance
import numpy as np
from guidance import assistant, gen, select, user

from skipstone import LLM
from skipstone.compat.guidance import Skipstone

folder, guide = sys.argv[1:]
base = Skipstone(folder, echo=False, enable_monitoring=False, threads=1)

prompt = "The capital of France is"
lm = base + prompt + gen("text", max_tokens=12, temperature=0)
with LLM(folder, progress=False, threads=1) as llm:
    assert lm["text"] == llm.generate(prompt, max_tokens=12, temperature=0).text, lm["text"]

lm = base + prompt + " " + select(["Rome", "Paris"], name="city") + gen("rest", stop=".")
assert (lm["city"], lm["rest"]) == ("Paris", ""), str(lm)

schema = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
with user():
    lm = base + "Ada is 36. Describe her in JSON."
with assistant():
    lm += guidance.json("person", schema=schema, temperature=0)
assert json.loads(lm["person"]) == {"name": "Ada", "age": 36}, lm["person"]
assert str(lm).startswith("<|im_start|>user\nAda")
assert lm._get_usage().ff_tokens > 0

lm = base + "Fruits:\n"
for _ in range(3):
    lm += "- " + gen("fruits", regex="[A-Za-z]{3,9}", list_append=True) + "\n"
assert str(lm) == "Fruits:\n" + "".join(f"- {fruit}\n" for fruit in lm["fruits"])
assert len(lm["fruits"]) == 3

seen = []


def interject(context):
    seen.append(context["last_step_text"])
    return {"injected_text": " (note)"} if len(seen) == 1 else None


lm = base.with_step_config({"step_every_k": 4, "callback": interject})
lm += "Once upon a time" + gen("story", max_tokens=16, temperature=0)
assert " (note)" in str(lm), str(lm)
assert len(seen) > 1

# Extending, shortening, repeating and branching all give the logits of a first call.
engine = base._interpreter.engine
tokens, other = list(range(300, 400)), list(range(500, 540))
rows = engine.get_logits(tokens, True)
assert (rows["logits"].shape[0], rows["n_cached"]) == (100, 0)
for asked, cached in [(100, 100), (70, 69), (71, 70), (None, 0), (90, 89)]:
    answer = engine.get_logits(tokens[:asked] if asked else other)
    assert answer["n_cached"] == cached, (asked, answer["n_cached"])
    assert not asked or np.array_equal(answer["logits"][0], rows["logits"][asked - 1])

exec(re.search(r"```py\n(.*?)```", Path(guide).read_text(), re.DOTALL)[1])
print("passed")
