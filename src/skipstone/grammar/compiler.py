"""Compiles a request's constraint, on the caller's thread, and heals its prompt."""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from llguidance import LLInterpreter, LLMatcher, LLParserLimits

from skipstone.engine.continuation import ContinuationTokenizer
from skipstone.engine.grammar import Parser
from skipstone.grammar.parsers import InterpreterParser, MatcherParser, first_line
from skipstone.grammar.schema import refuse
from skipstone.grammar.source import GrammarSource, source_of
from skipstone.grammar.trial import survives
from skipstone.grammar.vocabulary import grammar_tokenizer
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Constraint, Request

CACHED_GRAMMARS = 32
CACHED_BYTES = 2**20  # Of their sources, to which a compiled grammar's size is roughly tied.
# A grammar's users share a lexer that learns states as they go, which makes later masks quick.
# After this many it starts afresh, so that its memory is bounded too.
USES = 64
# A grammar within both is too small to chain or double its references dangerously.
_TRUSTED_BYTES, _TRUSTED_LINES = 8192, 20
_LIMITS = LLParserLimits(max_lexer_states=100_000, verbose_errors=False)


@dataclass(frozen=True)
class CompiledGrammar:
    """An `engine.parser.Grammar`."""

    start: Callable[[], Parser]
    end_token: int
    healed: bytes


class _Key(NamedTuple):
    salt: str | None
    document: str


@dataclass
class _Cached:
    matcher: LLMatcher  # It never reads a token: replies take copies.
    uses: int = 0


class Compiler:
    """One model's. Any thread may call it."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = grammar_tokenizer(tokenizer, vocab_size, eos_token_ids)
        self._cache: OrderedDict[_Key, _Cached] = OrderedDict()  # Least recently used first.
        self._lock = threading.Lock()

    def prepare(self, request: Request) -> Request:
        """A checked request, with its constraint compiled; or a RequestError."""
        constraint = request.params.constraint
        assert constraint is not None
        source = source_of(constraint)
        grammar = self.compile(source, salt=request.cache_salt)
        at_once = not (constraint.trigger or (request.markup and request.markup.thinking))
        # With no reply, nothing would give the prompt its last token back.
        heal = request.heal and at_once and request.params.max_tokens
        if heal and (last := self._last_text(request)):
            # The grammar begins with the last token's text. Unless it then forces that very token
            # again, a longer one could take its place, and the model gets to choose.
            healing = self.compile(source, last, request.cache_salt)
            if list(healing.start().open().forced[:1]) != [request.prompt[-1]]:
                return replace(request, prompt=request.prompt[:-1], grammar=healing)
        return replace(request, grammar=grammar)

    def compile(
        self, source: GrammarSource, prefix: str = "", salt: str | None = None
    ) -> CompiledGrammar:
        """Only callers with one `salt` share the result, whose speed tells that it was used."""
        key = _Key(salt, document := source.document(prefix))
        # Even for an interpreter, which compiles under the GIL: refusals stall nobody this way.
        matcher = self._matcher(key)
        parser: Parser
        if source.interpreted:
            inner = LLInterpreter(self._vocabulary, document, log_level=0, limits=_LIMITS)
            parser = InterpreterParser(inner, self._tokenizer.token_bytes)
        else:
            parser = MatcherParser(matcher, partial(self._forget, key))
        parser.copy().open()  # A grammar that forces text without end fails here, and not later.
        return CompiledGrammar(parser.copy, self._vocabulary.eos_token, prefix.encode())

    def reader(self, constraint: Constraint) -> Callable[[str], int | None]:
        """A function that gives how far a text fits, in characters; or None if it is all valid."""
        source = source_of(constraint)
        self.compile(source)
        matcher, continuations = (
            self._matcher(_Key(None, source.document())),
            ContinuationTokenizer(self._tokenizer),
        )

        def read(text: str) -> int | None:
            tokens = continuations.encode(text.encode(errors="surrogatepass"))
            trial = matcher.deep_copy()
            kept = tokens[: trial.try_consume_tokens(tokens)]
            fitted = b"".join(map(self._tokenizer.token_bytes, kept)).decode(errors="ignore")
            return None if fitted == text and trial.is_accepting() else len(fitted)

        return read

    def _last_text(self, request: Request) -> str:
        """The prompt's last token, if it is whole characters and another token precedes it."""
        token = request.prompt[-1]
        if len(request.prompt) < 2 or token in self._tokenizer.special_tokens:
            return ""
        try:
            return self._tokenizer.token_bytes(token).decode()
        except UnicodeDecodeError:
            return ""

    def _matcher(self, key: _Key) -> LLMatcher:
        with self._lock:
            if (cached := self._cache.pop(key, None)) and cached.uses < USES:
                cached.uses += 1
                self._cache[key] = cached
                return cached.matcher
        matcher = self._build(key.document)
        with self._lock:
            self._cache[key] = _Cached(matcher)
            while len(self._cache) > CACHED_GRAMMARS or self._cached_bytes() > CACHED_BYTES:
                self._cache.popitem(last=False)
        return matcher

    def _cached_bytes(self) -> int:
        return sum(len(key.document) for key in self._cache)

    def _forget(self, key: _Key) -> None:
        """A lexer that has hit a limit stays failed, for every copy."""
        with self._lock:
            self._cache.pop(key, None)

    def _build(self, document: str) -> LLMatcher:
        large = len(document) > _TRUSTED_BYTES or (
            '"lark_grammar"' in document and document.count("\\n") > _TRUSTED_LINES
        )
        if large and not survives(document):
            raise refuse(
                "The constraint takes too much time, memory or stack to compile. Shorten its "
                "chains of references, or make it smaller."
            )
        matcher = LLMatcher(self._vocabulary, document, log_level=0, limits=_LIMITS)
        trial = matcher.deep_copy()
        trial.compute_bitmask()  # Some grammars compile, and then allow no first token.
        if trial.is_error():
            raise refuse(_explain(trial.get_error()))
        for warning in matcher.get_grammar_warnings():  # Each is of something that it would skip.
            raise refuse(_explain(warning))
        return matcher


def _explain(error: str) -> str:
    error = first_line(error)
    if keys := re.search(r"Unimplemented keys: \[(.*?)\]", error):
        names = keys[1].replace('"', "`")
        return (
            f"The schema uses {names}, which cannot be enforced. Remove it, and check afterwards."
        )
    if "oneOf" in error:
        return (
            "The schema's `oneOf` has options that may overlap, so it cannot be enforced. "
            "Use `anyOf`."
        )
    if error == "NoExtensionBias":
        return (
            "No text can meet the constraint. "
            "Look for a `$ref` or a rule that only leads to itself."
        )
    return f"The constraint cannot be enforced: {error}"
