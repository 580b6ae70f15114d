"""Small, seeded changes to valid input. Most keep its syntax, and so reach past the parser."""

import copy
import json

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 7, 31, 33, 64, 4096, 2**31 - 1, 2**31, 2**63, 10**30),
    *(0.0, 0.5, -0.5, 1e-45, 1e37, 1e300, float("nan"), float("inf")),
    *("", " ", "a", "0", "../x", "a\0b", "\ud800", "é" * 300, "[{", "{{"),
    *([], [0], [-1], [[]], [None], [1, "a"], ["a", "b"], [{}], [2**40], {}, {"a": None}),
]
PIECES = [
    *(
        b"\0",
        b"\xff",
        b"\xc3",
        b"\xef\xbb\xbf",
        b"\xff\xfe",
        b"\r",
        b"\n",
        b"\t",
        b" ",
        b"\xc2\xa0",
    ),
    *(b'"', b"\\", b"\\ud800", b",", b";", b":", b"[", b"]", b"{", b"}", b"<", b">", b"#", b"//"),
    *(b"NaN", b"1e999", b"9" * 5000, b"[" * 2000, b'{"a":' * 400, b"null", "²٣".encode()),
]


def mutate_bytes(rng, data, pieces=()):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randint(0, len(data))
        end = at + rng.choice([1, 1, 2, 8, 40])
        match rng.randrange(6):
            case 0:
                data[at:end] = rng.randbytes(len(data[at:end]))
            case 1:
                del data[at:end]
            case 2:
                del data[at:]
            case 3:
                to = rng.randint(0, len(data))
                data[to:to] = data[at:end]
            case _:
                data[at : rng.choice([at, end])] = rng.choice(
                    rng.choice([PIECES, pieces or PIECES])
                )
    return bytes(data)


def mutate_json(rng, value):
    holder = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(_places(holder))
        parent, key = rng.choice(places)
        old, luck = parent[key], rng.random()
        if luck < 0.15 and parent is not holder:
            del parent[key]
        elif luck < 0.3:
            other, its_key = rng.choice(places)
            parent[key] = copy.deepcopy(other[its_key])
        elif luck < 0.5 and type(old) is int:
            parent[key] = rng.choice([old + 1, old - 1, old * 2, old // 2, -old])
        else:
            parent[key] = copy.deepcopy(rng.choice(VALUES))
    return holder[0]


def mutate_file(rng, file):
    data, luck = file.read_bytes(), rng.random()
    if luck < 0.02:
        file.unlink()
    elif luck < 0.15:
        file.write_bytes(mutate_bytes(rng, data))
    elif file.suffix == ".safetensors":
        (_mutate_header if luck < 0.55 else _mutate_tensor)(rng, file)
    else:
        file.write_text(json.dumps(mutate_json(rng, json.loads(data))))


def _places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in list(keys)[:48]:  # Or a vocabulary would take nearly every change.
        yield node, key
        yield from _places(node[key])


def _header(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), end


def _mutate_header(rng, file):
    header, end = _header(data := file.read_bytes())
    if "__metadata__" in header and rng.random() < 0.4:
        # Its values are strings, some of which hold JSON.
        metadata, key = header["__metadata__"], rng.choice(sorted(header["__metadata__"]))
        inner = json.loads(metadata[key]) if metadata[key][:1] in ("[", "{") else 0
        metadata[key] = json.dumps(mutate_json(rng, inner))
    else:
        header = mutate_json(rng, header)
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)
    file.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def _mutate_tensor(rng, file):
    """The file stays valid safetensors."""
    metadata, tensors = _header(file.read_bytes())[0].get("__metadata__"), load_file(file)
    name = rng.choice(sorted(tensors))
    tensor = tensors.pop(name)
    kinds = [bool, np.uint8, np.int32, np.int64, np.float16, ml_dtypes.bfloat16, np.float64]
    with np.errstate(all="ignore"):
        match rng.randrange(6):
            case 0:
                tensors[name] = tensor.astype(np.float32).astype(rng.choice(kinds))
            case 1:
                tensors[name] = rng.choice([tensor.T, tensor[None], tensor[:0], tensor[:-1]])
            case 2:
                value = rng.choice([np.nan, np.inf, 3e38, -1, 0])
                tensors[name] = np.full(tensor.shape, value).astype(tensor.dtype)
            case 3 | 4:
                raw = bytearray(tensor.tobytes())
                for _ in range(rng.choice([1, len(raw)])):
                    raw[rng.randrange(len(raw))] = rng.choice([0x7F, 0x80, 0xFF])
                tensors[name] = np.frombuffer(raw, tensor.dtype).reshape(tensor.shape)
    save_file({name: np.ascontiguousarray(each) for name, each in tensors.items()}, file, metadata)
