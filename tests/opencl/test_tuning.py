"""Tuning, with simulated timings: it keeps the bits, respects its budget, and is cached."""

import pytest

import leafsolve
from leafsolve.opencl import tuned_program
from leafsolve.opencl.tuning import Tuner
from leafsolve.opencl.variants import Variant
from tests.helpers import MLP, assert_same_bits, make_config
from tests.opencl.faulty_driver import patch_source

pytestmark = pytest.mark.thorough

NET = [MLP[0] | {"num_output": 200}, *MLP[1:]]


@pytest.fixture
def variants(monkeypatch):
    """Collect the variant of each program when it is selected."""
    selected, select_variant = [], tuned_program.TunedProgram._select_variant
    monkeypatch.setattr(
        tuned_program.TunedProgram,
        "_select_variant",
        lambda program, variant: selected.append(variant) or select_variant(program, variant),
    )
    return selected


def simulate_timings(monkeypatch, is_persistent_faster=False):
    """Make the second candidate the fastest tiling of every matmul."""
    indices = iter([1.0, 0.5, 2.0, 2.0])

    def time_launches(tuner, plan):
        seconds = next(indices)
        return [(launch, seconds) for launch in plan["phases"][0] if launch["tilings"]]

    def time_step(tuner, variant):
        return (0.5 if variant.tilings else 1) * (0.5 if variant.is_persistent == is_persistent_faster else 1)

    monkeypatch.setattr(tuned_program, "_is_gpu", lambda device: is_persistent_faster)
    monkeypatch.setattr(Tuner, "_time_matmul_launches", time_launches)
    monkeypatch.setattr(Tuner, "_time_step", time_step)


def train_weights(launch_mode, net=NET):
    config = make_config(kernels="gpu", launch_mode=launch_mode, net=net, data={"batch_size": 40})
    config["train"]["max_iter"] = 100
    return leafsolve.train(config, quiet=True).model.weights()


def test_the_fastest_tilings_are_chosen_cached_and_keep_the_bits(monkeypatch, variants):
    expected = train_weights("separate")
    simulate_timings(monkeypatch)
    assert_same_bits(train_weights("tuned"), expected)
    tuned = variants[-1]
    assert {index for _, index in tuned.tilings} == {1}
    monkeypatch.setattr(tuned_program, "Tuner", None)
    variants.clear()
    assert_same_bits(train_weights("auto"), expected)
    assert variants == [tuned]


def test_a_faster_variant_with_other_bits_is_rejected(monkeypatch, variants):
    expected = train_weights("separate", MLP)
    simulate_timings(monkeypatch, is_persistent_faster=True)
    monkeypatch.setattr(Tuner, "find_fastest_tilings", lambda tuner: ())
    monkeypatch.setattr(tuned_program, "passes_persistent_self_test", lambda runner: True)
    patch_source(monkeypatch, lambda source: source.replace("= table[1 + row", "= 1.001f * table[1 + row"))
    assert_same_bits(train_weights("tuned", MLP), expected)
    assert variants[-1] == Variant()


@pytest.mark.parametrize(("step_seconds", "is_tuned"), [(1e-3, False), (1.0, True)])
def test_auto_tunes_during_the_run_only_if_the_run_is_long(step_seconds, is_tuned, monkeypatch, variants):
    expected = train_weights("separate", MLP)
    simulate_timings(monkeypatch, is_persistent_faster=True)
    monkeypatch.setattr(Tuner, "find_fastest_tilings", lambda tuner: ())

    def measure_simulated(queue, enqueue, rounds):
        enqueue()
        return step_seconds * len(enqueue.args[0])

    monkeypatch.setattr(tuned_program, "measure_seconds", measure_simulated)
    assert_same_bits(train_weights("auto", MLP), expected)
    assert variants[-1].is_persistent == is_tuned


def test_real_timings_keep_the_bits():
    assert_same_bits(train_weights("tuned", MLP), train_weights("separate", MLP))
