"""Streamed files against the safetensors library's reader and writer."""

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
import pytest
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from skipstone.storage.safetensors import TensorSpec, encode_header

SPECS = {
    "ids": TensorSpec("I64", (3,)),
    "offsets": TensorSpec("I32", (2,)),
    'a "name"/é': TensorSpec("F32", (2, 3, 1)),
    "empty": TensorSpec("F32", (0, 4)),
    "scalar": TensorSpec("F32", ()),
    "half": TensorSpec("F16", (5,)),
    "brain": TensorSpec("BF16", (1, 7)),
    "codes": TensorSpec("U8", (3, 3)),
}
ARRAYS = {
    name: np.arange(1, np.prod(spec.shape) + 1).reshape(spec.shape).astype(spec.numpy_type)
    for name, spec in SPECS.items()
}
DATA = b"".join(array.tobytes() for array in ARRAYS.values())


@pytest.mark.parametrize("metadata", [None, {"version": "1"}])
@pytest.mark.parametrize("options", [{}, {"compact": True}, {"alignment": 64}], ids=str)
def test_the_library_reads_what_was_streamed(tmp_path, metadata, options):
    header, file = encode_header(SPECS, metadata, **options), tmp_path / "file"
    file.write_bytes(header + DATA)
    assert len(header) % options.get("alignment", 8) == 0
    assert (b": " in header) != options.get("compact", False)
    with safe_open(file, "numpy") as opened:
        assert opened.metadata() == metadata
        assert {name: opened.get_slice(name).get_dtype() for name in SPECS} == {
            name: spec.dtype for name, spec in SPECS.items()
        }
    for name, array in load_file(file).items():
        np.testing.assert_array_equal(array, ARRAYS[name], strict=True)


@pytest.mark.parametrize("name", [name for name in SPECS if name.isascii()])
def test_a_compact_file_has_the_librarys_very_bytes(name):
    header = encode_header({name: SPECS[name]}, {"version": "1"}, compact=True)
    assert header + ARRAYS[name].tobytes() == save({name: ARRAYS[name]}, {"version": "1"})


@pytest.mark.parametrize("data", [b"", DATA[:-1], DATA + b"\0"], ids=["none", "short", "long"])
def test_a_stream_of_another_length_is_not_a_valid_file(tmp_path, data):
    (tmp_path / "file").write_bytes(encode_header(SPECS) + data)
    with pytest.raises(SafetensorError):
        load_file(tmp_path / "file")
