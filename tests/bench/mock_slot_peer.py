"""A peer with one slot of cached tokens, which it saves and restores as llama.cpp's server does.

Run it with `--port PORT`. `--log FILE` records its requests, and `--short` ends replies early.
"""

import argparse
import json
import os
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, '{"data": [{"id": "mock"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if args.log:
            with args.log.open("a") as log:
                print(json.dumps({"pid": os.getpid(), "path": self.path, "body": body}), file=log)
        if self.path == "/v1/completions":
            self.complete(body["prompt"], body["max_tokens"] - args.short)
            return
        file = args.slot_save_path / body["filename"]
        try:
            if self.path == "/slots/0?action=save":
                file.write_text(json.dumps(slot))
            elif self.path == "/slots/0?action=restore":
                slot[:] = json.loads(file.read_text())
        except OSError:
            self.answer(400, '{"error": {"message": "no such folder"}}')
        else:
            self.answer(200, "{}")

    def complete(self, prompt, count):
        cached = len(slot) if prompt[: len(slot)] == slot else 0
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": count,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        slot[:] = prompt
        events = [{"choices": [{"text": " word"}]}] * count + [{"choices": [], "usage": usage}]
        frames = [*map(json.dumps, events), "[DONE]"]
        self.answer(200, "".join(f"data: {frame}\n\n" for frame in frames))

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--log", type=Path)
    parser.add_argument("--slot-save-path", type=Path)
    parser.add_argument("--short", action="store_true")
    args, slot = parser.parse_args(), []
    HTTPServer(("127.0.0.1", args.port), Handler).serve_forever()
