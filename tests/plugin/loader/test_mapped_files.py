import pytest
import torch
from safetensors.torch import save_file

from vllm_piton.errors import StartupError
from vllm_piton.plugin.loader.mapped_files import MappedFiles
from vllm_piton.quant.checkpoint import Checkpoint


def mapped(tensors, file):
    save_file(tensors, file)
    files = MappedFiles()
    files.add([file])
    return files, Checkpoint([file]).tensors


def test_tensors_read_the_same_after_a_release(tmp_path):
    tensors = {
        "matrix": torch.randn(300, 300).bfloat16(),
        "mask": torch.tensor([True, False, True]),
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 4),
    }
    files, entries = mapped(tensors, tmp_path / "model.safetensors")
    read = {name: files.tensor(entry) for name, entry in entries.items()}
    for name, entry in entries.items():
        files.release(entry)
        torch.testing.assert_close(read[name], tensors[name], rtol=0, atol=0)


def test_a_file_that_is_saved_over_while_it_loads_is_refused(tmp_path):
    files, entries = mapped({"a": torch.ones(4)}, file := tmp_path / "model.safetensors")
    save_file({"a": torch.ones(2)}, file)
    for late in (lambda: files.tensor(entries["a"]), files.close):
        with pytest.raises(StartupError, match=f"{file} changed while it was being loaded"):
            late()
