"""Inputs for batch jobs, and the command as a process that can be killed."""

import json
import random
import subprocess
import sys
import time

from skipstone.batch.journal import partial_of


def write_lines(file, records):
    lines = [each if isinstance(each, str) else json.dumps(each) for each in records]
    file.write_text("".join(f"{line}\n" for line in lines))
    return file


def rows_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def text_of(row):
    choice = row["response"]["body"]["choices"][0]
    return choice["text"] if "text" in choice else choice["message"]["content"]


def mixed_records(count):
    """Sampled and without seeds, of every route, with a bad row among each twenty."""
    rng = random.Random(0)
    for number in range(count):
        text = rng.choice(["apple pie and ", "Hello the user, ", "x"]) * 4 + str(rng.random())
        chat = {"messages": [{"role": "user", "content": text}]}
        yield {
            0: {"custom_id": f"r{number}", "url": "/v1/completions", "body": {"prompt": text}},
            1: {"body": chat | {"n": 2, "logprobs": True, "max_tokens": 3}},
            2: {"body": chat | {"guided_regex": "[a-c]{3}"}},
            3: {"url": "/v1/responses", "body": {"input": text}},
            4: {"turns": [text, "and"]},
            5: rng.choice(['{"prompt": "cut sh', {"body": chat | {"top_p": 7}}]),
        }.get(number % 20, {"prompt": text})


def command(*argv):
    return [sys.executable, "-m", "skipstone", "batch", *map(str, argv)]


def kill_after(rows, output, argv, env=None):
    """Kill a job once it has that many rows, and tear its last line as a power cut would."""
    partial = partial_of(output)
    with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not partial.exists() or partial.read_bytes().count(b"\n") <= rows:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
        finally:
            process.kill()
    assert not output.exists()
    partial.write_bytes(partial.read_bytes()[:-40])
    return partial.read_bytes().count(b"\n") - 1
