"""The Hadamard rotation is orthogonal, and spreads outliers."""

import pytest
import torch

from vllm_piton.quant import hadamard

SIZES = [1, 31, 32, 50, 64, 96, 128, 200, 576]


@pytest.mark.parametrize("k", SIZES)
def test_the_rotation_is_orthogonal_and_unrotate_is_its_inverse(k):
    identity = torch.eye(k)
    rotation = hadamard.rotate(identity)
    torch.testing.assert_close(rotation @ rotation.T, identity)
    torch.testing.assert_close(hadamard.unrotate(rotation), identity)


@pytest.mark.parametrize("k", [128, 192, 576, 960])
def test_neither_an_outlier_nor_a_mean_leaves_a_peak(k):
    assert hadamard.rotate(torch.eye(k)).abs().max() < 0.13
    assert hadamard.rotate(torch.ones(1, k)).abs().max() < 4
