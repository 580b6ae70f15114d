"""Real guidance programs on its `VLLMModel`. Runs in guidance's own environment."""

import json
import re
import sys

import guidance
from guidance import assistant, gen, select, user
from guidance.models.experimental import VLLMModel

url, name = sys.argv[1:]
base = VLLMModel(name, base_url=f"{url}/v1", api_key="none", echo=False)


def answer(question, program):
    with user():
        lm = base + question
    with assistant():
        lm += program
    return lm


capital = "What is the capital of France?"
lm = answer(capital, gen("text", max_tokens=20, temperature=0, stop=".") + ".")
assert lm["text"] == "The capital of France is Paris", lm["text"]
assert lm._get_usage().forward_passes == 7, lm._get_usage()
# The client finds captures by parsing the reply, which it cannot do past a stop that is hidden.
lm = answer(capital, gen(max_tokens=20, temperature=0, stop=" is") + "!")
assert "The capital of France!" in str(lm), str(lm)
lm = answer(capital, gen("text", max_tokens=3, temperature=0))
assert lm["text"] == "The capital of", lm["text"]

lm = answer(capital, "🦊 It is " + select(["Rome", "Paris"], name="city") + ".")
assert lm["city"] in ("Rome", "Paris")
assert f"🦊 It is {lm['city']}." in str(lm), str(lm)

schema = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
program = guidance.json("person", schema=schema, temperature=0)
lm = answer("Ada is 36. Describe her in JSON.", program)
assert json.loads(lm["person"]) == {"name": "Ada", "age": 36}, lm["person"]

item = "- " + gen("fruits", regex="[A-Za-z]{3,9}", list_append=True) + "\n"
lm = answer("List three fruits.", item + item + item)
assert lm["fruits"] == re.findall(r"- (\w+)\n", str(lm)), str(lm)
assert len(lm["fruits"]) == 3
print("passed")
