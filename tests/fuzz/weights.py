"""Targets that read weights as other tools store them. They need torch, to write the files."""

import shutil
import zipfile

from tests.fuzz.folders import SMALL, answer
from tests.fuzz.mutate import mutate_bytes, mutate_file
from tests.tiny import write_tiny_model

OPCODES = [bytes([code]) for code in b"()NKMJ]}0tRQbhqrsuae.\x85\x86\x87\x88\x8a\x93\x94"]
OPCODES += [b"J\xff\xff\xff\x7f", b"K\0", b"K\1", b"h\2", b"ctorch\nByteStorage\n"]


def _copy(source, folder):
    shutil.rmtree(folder, ignore_errors=True)
    return shutil.copytree(source, folder)


def _mutate_part(rng, file):
    """The file stays valid safetensors, with one tensor changed, added or removed."""
    import torch
    from safetensors.torch import load_file, save

    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name, other = rng.sample([name for name in sorted(tensors) if "proj" in name], 2)
    tensor = tensors.pop(name)
    raw = tensor.reshape(-1).view(torch.uint8)
    match rng.randrange(6):
        case 0:
            tensors[name] = tensors[other].clone()
        case 1:
            tensor = torch.atleast_1d(tensor)
            shapes = [tensor[None], tensor[:0], tensor[:-1], tensor[..., :-1], tensor[0]]
            tensors[name] = rng.choice([*shapes, tensor.transpose(0, -1)]).contiguous()
        case 2:
            kinds = [torch.uint8, torch.int8, torch.int32, torch.float16, torch.float8_e4m3fn]
            tensors[name] = tensor.float().to(rng.choice(kinds))
        case 3:
            raw[rng.choice([slice(None), rng.randrange(len(raw))])] = rng.choice([0, 127, 128, 255])
            tensors[name] = tensor
        case 4:
            layer, part = name.rpartition(".")[0], other.rpartition(".")[2]
            part = rng.choice([part, "weight", "weight_packed", "weight_zero_point", "g_idx"])
            tensors |= {name: tensor, f"{layer}.{part}": tensors[other].clone()}
    file.write_bytes(save(tensors))


def quantized_safetensors(folder):
    from tests.checkpoint.test_schemes import SCHEMES

    sizes = SMALL | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    sources = {}

    def case(rng):
        if (name := rng.choice(sorted(SCHEMES))) not in sources:
            sources[name] = write_tiny_model(folder / name, **sizes)
            SCHEMES[name][0](sources[name])
            assert answer(sources[name], quantization=None)
        model = _copy(sources[name], folder / "model")
        if rng.random() < 0.4:
            mutate_file(rng, model / "config.json")
        else:
            _mutate_part(rng, model / "model.safetensors")
        answer(model, quantization=None if rng.random() < 0.1 else "none")

    return case


def pickles(folder):
    import torch
    from safetensors.torch import load

    model = write_tiny_model(folder / "model", **SMALL)
    weights, file = load((model / "model.safetensors").read_bytes()), model / "pytorch_model.bin"
    (model / "model.safetensors").unlink()
    torch.save(weights, file, _use_new_zipfile_serialization=False)
    legacy = file.read_bytes()
    torch.save(weights, file)
    zipped = file.read_bytes()
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert answer(model)

    def case(rng):
        match rng.randrange(4):
            case 0:  # Its pickles come first.
                file.write_bytes(mutate_bytes(rng, legacy[:3000], OPCODES) + legacy[3000:])
            case 1:  # The archive's directory comes last.
                tail = bytearray(zipped[-2500:])
                for _ in range(rng.choice([1, 2, 10])):
                    tail[rng.randrange(len(tail))] = rng.choice([0, 1, 8, 127, 128, 255])
                file.write_bytes(zipped[:-2500] + tail)
            case _:
                with zipfile.ZipFile(file, "w") as archive:
                    for name, data in members.items():
                        is_pickle = name.endswith(".pkl")
                        archive.writestr(
                            name, mutate_bytes(rng, data, OPCODES) if is_pickle else data
                        )
        answer(model)

    return case
