import numpy as np
import pytest

from stagewise.tasks.particles.simulate import Sand, Simulate, collapse


def block(corner, counts, velocity=(0, 0), degrees=30):
    position = corner + (np.indices(counts).reshape(2, -1).T + 0.5) / 32
    speeds = np.zeros_like(position) + velocity
    return Sand(position, speeds, np.tan(np.radians(degrees)), cells=16)


def test_a_block_in_the_air_follows_galileos_parabola():
    sand = block((0.3, 0.6), (5, 5), velocity=(0.5, 0))
    start = sand.position
    sand.advance(0.25)
    assert np.allclose(sand.velocity, [0.5, -9.81 * 0.25], atol=1e-9)
    assert np.allclose(sand.position - start, [0.5 * 0.25, -9.81 * 0.25**2 / 2], atol=2e-3)


@pytest.mark.parametrize("velocity", [(4, 0), (-4, 0), (0, 5), (0, -4)])
def test_the_walls_stop_every_particle_before_it_leaves_the_box(velocity):
    sand = block((0.4, 0.4), (6, 6), velocity)
    for _ in range(40):
        sand.advance(0.01)
        assert 0 < sand.position.min() < sand.position.max() < 1


def test_a_column_loses_its_energy_and_rougher_sand_makes_a_higher_heap():
    heights = []
    for degrees in (20, 40):
        sand = block((0.375, 0), (8, 14), degrees=degrees)
        energies = []
        for _ in range(15):
            energies.append((9.81 * sand.position[:, 1] + (sand.velocity**2).sum(1) / 2).mean())
            sand.advance(0.1)
        assert max(energies[1:]) < energies[0]
        assert np.abs(sand.velocity).mean() < 0.01
        assert sand.position[:, 0].mean() == pytest.approx(0.5)
        heights.append(sand.position[:, 1].max())
    assert heights[0] < 0.8 * heights[1] < 0.8 * 14 / 32


def test_collapses_repeat_and_differ_in_their_particle_counts():
    runs = [collapse(Simulate(steps=8), 0, index) for index in (0, 1, 2, 0)]
    assert len({len(run.types) for run in runs}) == 3
    assert runs[0].digest() == runs[3].digest() != collapse(Simulate(steps=8), 1, 0).digest()
