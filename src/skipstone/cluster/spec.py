"""How many engines run on a cluster, and what each gets of its machine's cores and memory."""

import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from skipstone.backends.memory import DEFAULT_KV_BYTES, WORKING_BYTES, pages_for
from skipstone.checkpoint.hub import pinned_name
from skipstone.errors import ConfigError, OutOfMemoryError
from skipstone.loaded import LoadedModel, load_model
from skipstone.machine import default_threads


@dataclass(frozen=True)
class Node:
    host: str
    cpus: int
    memory_bytes: int
    gpus: int = 0


@dataclass(frozen=True, kw_only=True)
class ResourceShare:
    engines: int
    cpus: int  # What Ray reserves for each.
    memory_bytes: int  # What each can count on, on the machine with the least to spare.
    neighbours: Mapping[str, int]  # By host, the most engines that Ray can put there.
    gpus: int = 0  # What Ray reserves for each.


def divide_resources(
    nodes: Sequence[Node], engines: int | None, threads: int | None
) -> ResourceShare:
    """With no count, there is an engine a node, or as many as fit if `threads` is given."""

    def room(cpus: int) -> int:
        return sum(node.cpus // cpus for node in nodes)

    nodes = [node for node in nodes if node.cpus]
    engines = engines or max(1, room(threads) if threads else len(nodes))
    if room(threads or 1) < engines:
        raise ConfigError(
            f"The Ray cluster has {room(1)} CPUs, with room for {room(threads or 1)} engines of "
            f"{threads or 1} threads and not for {engines}. Add nodes, or ask for fewer."
        )
    widest = max(node.cpus for node in nodes)
    cpus = threads or max(cpus for cpus in range(1, widest + 1) if room(cpus) >= engines)
    places: Counter[str] = Counter()
    for node in nodes:
        places[node.host] += node.cpus // cpus
    neighbours = {host: min(count, engines) for host, count in places.items() if count}
    # Nodes on one machine each report all of its memory.
    slices = (node.memory_bytes // neighbours[node.host] for node in nodes if node.cpus >= cpus)
    return ResourceShare(
        engines=engines, cpus=cpus, memory_bytes=min(slices), neighbours=neighbours
    )


def divide_gpus(nodes: Sequence[Node], engines: int | None) -> tuple[ResourceShare, list[Node]]:
    """Each engine takes a GPU and one CPU. With no count, there is one for each GPU.

    Also returns what is sure to be left of the nodes, wherever Ray puts those engines.
    """
    room = sum(min(node.gpus, node.cpus) for node in nodes)
    if not 0 < (engines := engines or room) <= room:
        raise ConfigError(
            f"The Ray cluster has room for {room} engines on GPUs, and not for {max(engines, 1)}. "
            "Add nodes with GPUs, ask for fewer, or leave --device out."
        )
    left = [replace(node, cpus=node.cpus - min(node.gpus, node.cpus, engines)) for node in nodes]
    return ResourceShare(engines=engines, cpus=1, gpus=1, memory_bytes=0, neighbours={}), left


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """Plain data from which any node loads the same engine."""

    source: str
    options: Mapping[str, Any]  # For `load_model`, with the sizes fixed so that all engines agree.
    share: ResourceShare
    kv_tokens: int  # The size of each engine's KV cache.

    def load(self) -> LoadedModel:
        if self.share.gpus:  # It needs all of its machine's threads only to pack the weights.
            return load_model(self.source, **self.options)
        # Ray's CPUs are hardware threads, and an engine wants one thread a core.
        cores = default_threads() // self.share.neighbours.get(socket.gethostname(), 1)
        threads = self.options.get("threads") or max(1, min(self.share.cpus, cores))
        return load_model(self.source, **{**self.options, "threads": threads})


def make_spec(
    name: str, model: LoadedModel, options: Mapping[str, Any], share: ResourceShare
) -> EngineSpec:
    """Size the engines from `model`, which was loaded here with `name` and `options`."""
    stats = model.stats()
    kv_tokens = stats.pages_total * stats.page_size
    fixed = _fixed_options(model, options)
    if share.gpus:  # Each sizes its KV cache from its own GPU.
        options = {**options, **fixed, "device": "cuda", "backend": "native"}
        return EngineSpec(
            source=pinned_name(name), options=options, share=share, kv_tokens=kv_tokens
        )
    info, token_bytes = model.info, max(1, model.info.kv_bytes_per_token)
    spare_bytes = share.memory_bytes - info.weight_bytes - WORKING_BYTES
    if not (options.get("kv_cache_bytes") or options.get("kv_cache_tokens")):
        usual = min(spare_bytes // 2, DEFAULT_KV_BYTES) // token_bytes
        kv_tokens = max(usual, model.max_model_len)
        size = {"kv_cache_tokens": kv_tokens}
        if info.window_tokens:  # Tokens would leave its window pages to the machine's whole memory.
            whole_pages = pages_for(model.max_model_len) * stats.page_size
            size = {"kv_cache_bytes": max(usual * token_bytes, info.kv_bytes(whole_pages))}
        options = {**options, **size}
    if max(info.kv_bytes(kv_tokens), options.get("kv_cache_bytes") or 0) > spare_bytes:
        raise OutOfMemoryError(
            f"Each engine has {share.memory_bytes / 1e6:,.0f} MB of its machine, which leaves room "
            f"for {max(0, spare_bytes // token_bytes):,} tokens of KV cache and not for "
            f"{kv_tokens:,}. Run fewer engines, or lower --max-model-len or the cache's size."
        )
    return EngineSpec(
        source=pinned_name(name), options={**options, **fixed}, share=share, kv_tokens=kv_tokens
    )


def _fixed_options(model: LoadedModel, options: Mapping[str, Any]) -> dict[str, Any]:
    fixed: dict[str, Any] = {"max_model_len": model.max_model_len}
    if (drafter := options.get("speculate", "auto")) not in ("auto", "off"):
        fixed["speculate"] = pinned_name(drafter)
    if folder := options.get("prefix_cache_dir"):  # Each worker has its own working folder.
        fixed["prefix_cache_dir"] = str(Path(folder).expanduser().absolute())
    return fixed
