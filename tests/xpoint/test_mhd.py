import json

import numpy as np
import pytest

from stagewise.tasks.xpoint.field.frame import current
from stagewise.tasks.xpoint.simulate import Simulate, Solver, sheets, simulate
from tests.fields import box, mesh


def energy(solver, state):
    return np.square(solver.vectors(state)).sum(axis=(0, 1)).mean() / 2


def test_an_alfven_wave_travels_at_the_alfven_speed():
    x, y = mesh(box(32, 32))
    mean_field, (kx, ky), time = (0.8, 0.3), (2, 1), 0.7
    solver = Solver(32, diffusivity=0, mean_field=mean_field)
    wave = 0.1 * np.cos(kx * x + ky * y)
    state = solver.advance(solver.state(wave, -wave), time)
    frequency = kx * mean_field[0] + ky * mean_field[1]
    by = 0.1 * kx * np.sin(kx * x + ky * y - frequency * time)
    np.testing.assert_allclose(solver.vectors(state)[0, 1], by, atol=1e-4)


def test_ideal_turbulence_keeps_its_invariants():
    def invariants(state):
        field, flow = solver.vectors(state)
        return energy(solver, state), (field * flow).mean(), np.var(np.fft.irfft2(state[0]))

    solver = Solver(48, diffusivity=0)
    start = solver.turbulence(np.random.default_rng(0), wavenumber=4)
    end = solver.advance(start, 1.0, courant=0.3)
    assert energy(solver, end - start) > energy(solver, start) / 2  # it has moved on
    assert invariants(end) == pytest.approx(invariants(start), rel=1e-5)


def test_a_force_free_mode_decays_at_the_resistive_rate():
    x, y = mesh(box(32, 32))
    solver = Solver(32, diffusivity=0.05)
    start = solver.state(np.sin(2 * x) * np.sin(y), 0 * x)
    ratio = energy(solver, solver.advance(start, 1.0)) / energy(solver, start)
    assert ratio == pytest.approx(np.exp(-2 * 0.05 * 5))


def test_a_finer_grid_samples_the_same_field():
    solver = Solver(32, diffusivity=0)
    state = solver.turbulence(np.random.default_rng(0), wavenumber=5)
    np.testing.assert_allclose(
        solver.vectors(state, 64)[..., ::2, ::2], solver.vectors(state), atol=1e-12
    )


@pytest.mark.parametrize("seed", range(5))
def test_sheets_part_fields_of_one_and_hold_the_current(seed):
    solver = Solver(128, diffusivity=0)
    bx, by = solver.vectors(sheets(solver, np.random.default_rng(seed)))[0]
    assert np.median(np.hypot(bx, by)) == pytest.approx(1, abs=0.1)
    jz = np.abs(current(bx, by, box(128, 128)))
    assert np.median(jz) < jz.max() / 10


def test_the_records_describe_the_frames_and_runs_differ(tmp_path):
    simulate(Simulate(runs=1, sheets=1, frames=2, modes=24, size=32, wavenumber=3), tmp_path)
    records = json.loads((tmp_path / "records.json").read_text())
    assert len({record["magnetic_energy"] for record in records}) == 4
    for record in records:
        with np.load(tmp_path / record["file"]) as frame:
            assert frame["time"] == record["time"]
            magnetic = np.mean(frame["bx"] ** 2 + frame["by"] ** 2) / 2
        assert magnetic == pytest.approx(record["magnetic_energy"], abs=1e-5)
