import contextlib

import numpy as np
import pytest

from gradwatch.events.block import ABSENT, GRADIENT_DETAIL, STEP, WEIGHT_DETAIL, Block
from gradwatch.events.damage import MalformedError
from gradwatch.events.packing import HEADER, SECTION, pack_block
from gradwatch.events.unpacking import PackedBlock, norms_along


def random_block(random):
    """A block whose stages need each kind of section, with NaN, Inf, zero and ABSENT among them."""
    count, variables = random.integers(1, 12, 2)
    norms = 10 ** random.uniform(-3, random.choice([3, 60]), (count, variables))
    odd = random.random(norms.shape) < 0.1
    norms[odd] = random.choice([np.nan, np.inf, 0, ABSENT], odd.sum())
    positions = [norms]
    for kind in random.integers(5, size=4):
        before, some = positions[-1], random.random(variables) < 0.6
        shape = [(1, 1), (1, variables), (count, 1), (count, variables), (1, 1)][kind]
        after = before * (random.uniform(0.1, 2, shape) if kind else 1)
        after = np.where((before == ABSENT) | (kind == 4), ABSENT, after)
        positions.append(np.where(some, after, before))
    steps = np.zeros(count, STEP)
    steps["step"], steps["loss"] = np.arange(count), random.random(count)
    steps["detail"] = random.random(count) < 0.5
    shape = (steps["detail"].sum(), variables)
    gradients, weights = np.zeros(shape, GRADIENT_DETAIL), np.zeros(shape, WEIGHT_DETAIL)
    gradients["max_abs"], weights["update_norm"] = random.random((2, *shape))
    gradients["histogram"] = random.integers(4096, size=(*shape, 32))
    return Block(7, steps, positions, {0: gradients, 4: gradients.copy()}, weights)


def test_a_packed_block_comes_back_as_it_was():
    random = np.random.default_rng(0)
    for _ in range(300):
        block = random_block(random)
        packed = PackedBlock(pack_block(block))

        assert packed.steps().tobytes() == block.steps.tobytes()
        np.testing.assert_allclose(list(packed.norms()), block.norms, rtol=5e-7)
        if block.steps["detail"].any():
            found = packed.details(4, ["max_abs", "histogram"])
            for name, values in found.items():
                np.testing.assert_allclose(values, block.gradient_details[4][name], rtol=1e-7)
            updates = packed.details(0, ["update_norm"])["update_norm"]
            np.testing.assert_allclose(updates, block.weight_details["update_norm"], rtol=1e-7)
            assert len(found) == 2


def test_neighbours_unpack_together_as_they_were_written():
    random = np.random.default_rng(3)
    blocks = [random_block(random) for _ in range(300)]
    for variables in (2, 3, 9):
        alike = [b for b in blocks if b.norms[0].shape[1] == variables for _ in range(2)]
        written = np.concatenate([block.norms for block in alike], axis=1)
        for columns in (None, np.array([1])):
            packed = [PackedBlock(pack_block(block), columns) for block in alike]
            for first, _ in enumerate(expected := written[..., 1:2] if columns else written):
                found = list(norms_along(packed, first))
                np.testing.assert_allclose(found, expected[first:], rtol=5e-7)


def test_a_section_of_an_unknown_kind_is_passed_over():
    block = random_block(np.random.default_rng(1))
    packed = PackedBlock(pack_block(block) + SECTION.pack(200, 0, 3) + b"new")
    np.testing.assert_allclose(next(packed.norms()), block.norms[0], rtol=1e-7)


def test_nonsense_raises_nothing_but_malformed():
    random = np.random.default_rng(2)
    for _ in range(1000):
        data = bytearray(pack_block(random_block(random)))
        data[random.integers(random.choice([30, len(data)]))] = random.integers(256)
        with contextlib.suppress(MalformedError):
            packed = PackedBlock(
                bytes(data[: random.choice([len(data), random.integers(len(data))])])
            )
            packed.steps()
            list(packed.norms())
            packed.details(4, GRADIENT_DETAIL.names)
            packed.details(0, WEIGHT_DETAIL.names)


def test_a_block_that_claims_billions_of_values_is_refused():
    with pytest.raises(MalformedError, match="limits"):
        PackedBlock(HEADER.pack(0, 60_000, 0, 4_000_000, 1))
