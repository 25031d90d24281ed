import torch
from safetensors import safe_open
from safetensors.torch import save_file

from vllm_piton.plugin.mapped import MappedFiles


def test_forgetting_a_tensor_keeps_a_change_to_its_neighbour(tmp_path):
    save_file({name: torch.ones(50_000) for name in "abc"}, file := tmp_path / "model.safetensors")
    files = MappedFiles()
    with safe_open(file, "pt") as stored:
        first, second, third = map(stored.get_tensor, "abc")
    assert files.holds(second)
    first += 1
    files.forget(third)
    assert [each.unique().item() for each in (first, second, third)] == [2, 1, 1]
