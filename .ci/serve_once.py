"""Runs `make serve` as a new user would, and has it answer one chat.

This goes before the tests' packages are installed. Their pins can move a dependency to another
version than the base install gets, and they bring imports that the base install lacks.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import urllib.request

COMMAND = ["make", "serve", "MODEL=HuggingFaceTB/SmolLM2-135M-Instruct", "ARGS=--port 0"]
QUESTION = {"role": "user", "content": "What is the capital of France?"}


def ask(url: str) -> str:
    body = json.dumps({"messages": [QUESTION], "temperature": 0, "max_tokens": 20}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as cache,
        subprocess.Popen(
            COMMAND, stdout=subprocess.PIPE, text=True, env={**os.environ, "SKIPSTONE_CACHE": cache}
        ) as make,
    ):
        try:
            for line in make.stdout:
                print(line, end="", flush=True)
                if url := re.search(r"http://127\.0\.0\.1:\d+", line):
                    answer = ask(url[0])
                    break
            else:
                sys.exit("make serve ended without serving.")
        finally:
            make.send_signal(signal.SIGTERM)  # make passes it on to the server.
            make.communicate()
    print(answer)
    if "Paris" not in answer:
        sys.exit("make serve gave a wrong answer.")


if __name__ == "__main__":
    main()
