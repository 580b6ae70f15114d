"""Compiles a request's constraint, on the caller's thread, and applies token healing."""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from llguidance import LLInterpreter, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from skipstone.engine.continuation import ContinuationTokenizer
from skipstone.engine.grammar import Grammar, Parser
from skipstone.grammar.lengths import MAX_FORCED
from skipstone.grammar.parsers import InterpreterParser, MatcherParser, first_line
from skipstone.grammar.schema import constraint_error
from skipstone.grammar.source import GrammarSource, grammar_source
from skipstone.grammar.trial import compiles_safely
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Constraint, Request

MAX_CACHED_GRAMMARS = 32
MAX_CACHED_BYTES = 2**20  # Of their sources, to which a compiled grammar's size is roughly tied.
# Copies of a grammar share a lexer that caches states as they go, which makes later masks quick.
# After this many uses it is compiled afresh, so that its memory is bounded too.
MAX_USES = 64
# A grammar within both is too small to chain or double its references dangerously.
_TRUSTED_BYTES, _TRUSTED_LINES = 8192, 20
_MAX_MEMOIZED_BYTES = 256
_LIMITS = LLParserLimits(max_lexer_states=100_000, verbose_errors=False)


class _GrammarKey(NamedTuple):
    salt: str | None
    document: str


class _Vocabulary:
    """The tokenizer for llguidance. It has the engine's bytes, so a grammar checks what is sent."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_token: int | None) -> None:
        self.eos_token_id = end_token
        # As wide as the logits: rows that only pad them have no bytes, and are never allowed.
        self.tokens = [tokenizer.token_bytes(token) for token in range(vocab_size)]
        self.special_token_ids = list(tokenizer.special_tokens)
        self._encode = ContinuationTokenizer(tokenizer).encode
        # A schema forces the same keys and punctuation again and again.
        self._encode_memoized = lru_cache(4096)(self._encode)

    def __call__(self, data: bytes) -> list[int]:
        if len(data) <= _MAX_MEMOIZED_BYTES:
            return self._encode_memoized(data)
        return self._encode(data[: 2 * MAX_FORCED])  # Enough for a parser to refuse the run.


class GrammarCompiler:
    """Compiles and caches the grammars of one model. Any thread may call it."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]
    ) -> None:
        self._tokenizer = tokenizer
        end_token = min((token for token in eos_token_ids if token < vocab_size), default=None)
        vocabulary = _Vocabulary(tokenizer, vocab_size, end_token)
        self._vocabulary = LLTokenizer(TokenizerWrapper(vocabulary))
        # Matchers, which choices copy, and their use counts. Least recently used first.
        self._cache: OrderedDict[_GrammarKey, tuple[LLMatcher, int]] = OrderedDict()
        self._lock = threading.Lock()

    def prepare(self, request: Request) -> Request:
        """A checked request, with its constraint compiled; or a RequestError."""
        constraint = request.params.constraint
        assert constraint is not None
        source = grammar_source(constraint)
        grammar = self.compile(source, salt=request.cache_salt)
        starts_at_once = not (constraint.trigger or (request.markers and request.markers.thinking))
        # With no reply, nothing would give the prompt its last token back.
        heal = request.heal and starts_at_once and request.params.max_tokens
        if heal and (last := self._last_text(request)):
            # The grammar begins with the last token's text. Unless it then forces that very token
            # again, a longer one could take its place, and the model gets to choose.
            healing = self.compile(source, last, request.cache_salt)
            if list(healing.start().open().forced[:1]) != [request.prompt[-1]]:
                return replace(request, prompt=request.prompt[:-1], grammar=healing)
        return replace(request, grammar=grammar)

    def compile(self, source: GrammarSource, prefix: str = "", salt: str | None = None) -> Grammar:
        """Only callers with the same `salt` share a cached grammar, since speed reveals a hit."""
        key = _GrammarKey(salt, document := source.document(prefix))
        # The matcher compiles without the GIL, so try it first even where an interpreter will run.
        matcher = self._matcher(key)
        parser: Parser
        if source.interpreted:
            inner = LLInterpreter(self._vocabulary, document, log_level=0, limits=_LIMITS)
            parser = InterpreterParser(inner, self._tokenizer.token_bytes)
        else:
            parser = MatcherParser(matcher, partial(self._evict, key))
        parser.copy().open()  # A grammar that forces text without end fails here, and not later.
        return Grammar(parser.copy, self._vocabulary.eos_token, prefix.encode())

    def reader(self, constraint: Constraint) -> Callable[[str], int | None]:
        """A function from a text to how many of its characters fit; or to None if it is valid."""
        source = grammar_source(constraint)
        self.compile(source)
        matcher = self._matcher(_GrammarKey(None, source.document()))
        continuations = ContinuationTokenizer(self._tokenizer)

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

    def _matcher(self, key: _GrammarKey) -> LLMatcher:
        with self._lock:
            matcher, uses = self._cache.pop(key, (None, 0))
            if matcher is not None and uses < MAX_USES:
                self._cache[key] = (matcher, uses + 1)
                return matcher
        matcher = self._build(key.document)
        with self._lock:
            self._cache[key] = (matcher, 0)
            while len(self._cache) > MAX_CACHED_GRAMMARS or self._cached_bytes() > MAX_CACHED_BYTES:
                self._cache.popitem(last=False)
        return matcher

    def _cached_bytes(self) -> int:
        return sum(len(key.document) for key in self._cache)

    def _evict(self, key: _GrammarKey) -> None:
        """A lexer that has hit a limit stays failed, for every copy."""
        with self._lock:
            self._cache.pop(key, None)

    def _build(self, document: str) -> LLMatcher:
        large = len(document) > _TRUSTED_BYTES or (
            '"lark_grammar"' in document and document.count("\\n") > _TRUSTED_LINES
        )
        if large and not compiles_safely(document):
            raise constraint_error(
                "The constraint takes too much time, memory or stack to compile. Shorten its "
                "chains of references, or make it smaller."
            )
        matcher = LLMatcher(self._vocabulary, document, log_level=0, limits=_LIMITS)
        trial = matcher.deep_copy()
        trial.compute_bitmask()  # Some grammars compile, and then allow no first token.
        if trial.is_error():
            raise constraint_error(_explain(trial.get_error()))
        for warning in matcher.get_grammar_warnings():  # Each names something that it would ignore.
            raise constraint_error(_explain(warning))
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
