"""Compiles a large grammar in a subprocess, before this process risks it.

llguidance follows references by recursion, so a long enough chain of them overflows its stack,
which no handler can catch. The subprocess has less stack than any thread here, and a cap on its
time and memory. This file is also its program, and so imports nothing of the package.
"""

import contextlib
import json
import subprocess
import sys
import threading

_CPU_SECONDS = 5
_MEMORY_BYTES = 2**31
_STACK_BYTES = 2**20
_SURVIVED = b"survived"
# A grammar within both is too small to chain or double its references dangerously.
_TRUSTED_BYTES, _TRUSTED_LINES = 8192, 20


def needs_trial(document: str) -> bool:
    return len(document) > _TRUSTED_BYTES or (
        '"lark_grammar"' in document and document.count("\\n") > _TRUSTED_LINES
    )


def compiles_safely(document: str) -> bool:
    """Whether compiling ends within the limits, in a parser or in an ordinary error."""
    command = [sys.executable, "-P", __file__, json.dumps(sys.path)]
    try:
        done = subprocess.run(
            command, input=document.encode(), capture_output=True, timeout=20 * _CPU_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False
    return done.stdout == _SURVIVED


def _compile(document: str) -> None:
    from llguidance import LLMatcher, LLTokenizer

    # Only the first of these gets past a special token, for want of the model's vocabulary.
    LLMatcher.validate_grammar(document)
    matcher = LLMatcher(LLTokenizer("byte"), document, log_level=0)
    matcher.compute_ff_bytes()
    sys.stdout.buffer.write(_SURVIVED)


def _main() -> None:
    import resource

    sys.path[:] = json.loads(sys.argv[1])
    caps = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: _CPU_SECONDS,
        resource.RLIMIT_AS: _MEMORY_BYTES,
    }
    for kind, cap in caps.items():
        with contextlib.suppress(ValueError, OSError):  # It is lower already, or unsupported.
            resource.setrlimit(kind, (cap, cap))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()]).start()


if __name__ == "__main__":
    _main()
