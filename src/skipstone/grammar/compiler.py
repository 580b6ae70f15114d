"""Compiles a request's constraint, on the caller's thread, and applies token healing."""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from llguidance import LLInterpreter, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from skipstone.engine.continuation import ContinuationTokenizer
from skipstone.engine.grammar import Grammar, Parser
from skipstone.errors import RequestError
from skipstone.grammar.lengths import MAX_ALTERNATIVES, MAX_FORCED
from skipstone.grammar.parsers import InterpreterParser, MatcherParser, first_line
from skipstone.grammar.schema import constraint_error
from skipstone.grammar.simplify.simplifier import simplify
from skipstone.grammar.source import GrammarSource, grammar_source
from skipstone.grammar.trial import compiles_safely, needs_trial
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Constraint, Request

MAX_CACHED_GRAMMARS = 32
MAX_CACHED_BYTES = 2**20  # Of their sources, to which a compiled grammar's size is roughly tied.
# Copies of a grammar share a lexer that caches states as they go, which makes later masks quick.
# After this many uses it is compiled afresh, so that its memory is bounded too.
MAX_USES = 64
_MAX_MEMOIZED_BYTES = 256


def _limits(document: str) -> LLParserLimits:
    """Room for wide objects: llguidance's defaults fail at about 500 optional properties.

    Each puts several items in a row of the parser, and a mask makes many rows. The budget of a step
    also ends text that is forced for ever, so a grammar too small to be wide keeps the default.
    """
    return LLParserLimits(
        max_items_in_row=16 * MAX_ALTERNATIVES,
        step_max_items=min(max(50_000, 100 * len(document)), 1000 * MAX_ALTERNATIVES),
        max_lexer_states=100_000,
        verbose_errors=False,
    )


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
        _, source, grammar = self._compile_constraint(constraint, request.cache_salt)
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
            inner = LLInterpreter(self._vocabulary, document, log_level=0, limits=_limits(document))
            parser = InterpreterParser(inner, self._tokenizer.token_bytes)
        else:
            parser = MatcherParser(matcher, partial(self._evict, key))
        parser.copy().open()  # A grammar that forces text without end fails here, and not later.
        return Grammar(parser.copy, self._vocabulary.eos_token, prefix.encode())

    def reader(
        self, constraint: Constraint, markers: Collection[str] = ()
    ) -> Callable[[str], int | None]:
        """A function from a text to how many of its characters fit; or to None if it is valid.

        Only those of `markers` that are special tokens are read as such.
        """
        _, source, _ = self._compile_constraint(constraint, None)
        matcher = self._matcher(_GrammarKey(None, source.document()))
        continuations = ContinuationTokenizer(self._tokenizer)
        ids = {text: id_ for id_, text in self._tokenizer.special_tokens.items() if text in markers}
        special = re.compile(f"({'|'.join(map(re.escape, ids)) or '(?!)'})")

        def read(text: str) -> int | None:
            tokens: list[int] = []
            for piece in special.split(text):
                data = piece.encode(errors="surrogatepass")
                tokens += [ids[piece]] if piece in ids else continuations.encode(data)
            trial = matcher.deep_copy()
            kept = tokens[: trial.try_consume_tokens(tokens)]
            fitted = b"".join(map(self._tokenizer.token_bytes, kept)).decode(errors="ignore")
            return None if fitted == text and trial.is_accepting() else len(fitted)

        return read

    def compilable(self, constraint: Constraint, salt: str | None = None) -> Constraint:
        """The constraint, or one that means the same and compiles; or a RequestError."""
        return self._compile_constraint(constraint, salt)[0]

    def _compile_constraint(
        self, constraint: Constraint, salt: str | None
    ) -> tuple[Constraint, GrammarSource, Grammar]:
        """A schema that llguidance refuses may still be enforced whole, in another spelling."""
        source = grammar_source(constraint)
        try:
            return constraint, source, self.compile(source, salt=salt)
        except RequestError:
            simple = None if constraint.json is None else simplify(constraint.json, exact=True)
            if simple is None or simple.losses or simple.root is False:
                raise
        constraint = replace(constraint, json=simple.standalone(simple.root))
        source = grammar_source(constraint)
        return constraint, source, self.compile(source, salt=salt)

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
        if needs_trial(document) and not compiles_safely(document):
            raise constraint_error(
                "The constraint takes too much time, memory or stack to compile. Shorten its "
                "chains of references, or make it smaller."
            )
        matcher = LLMatcher(self._vocabulary, document, log_level=0, limits=_limits(document))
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
