"""The checksums that notice a changed weight."""

import itertools

import pytest

torch = pytest.importorskip("torch", reason="it needs the `torch` extra")
checksums = pytest.importorskip("flowrt.torch.checksums").checksums


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:], lambda x: x.view(3, 7).T[:, ::2]])
def test_every_byte_counts(view):
    weight = view(torch.zeros(21, dtype=torch.uint8))
    sums = checksums([weight], 1)
    for index in itertools.product(*map(range, weight.shape)):
        weight[index] = 128
        sums += checksums([weight], 1)
    assert len(set(sums)) == weight.numel() + 1


def test_moving_values_changes_the_sum():
    """A sum that is linear in the places would be the same for many of these."""
    matrices = [torch.eye(6)[list(order)] for order in itertools.permutations(range(6))]
    assert len(set(checksums(matrices, 1))) == len(matrices)


def test_threads_do_not_change_the_sums():
    weights = [torch.arange(size, dtype=torch.int32) for size in (0, 1, 3, 4_000_001)]
    assert checksums(weights, 1) == checksums(weights, 2) == checksums(weights, 3)
