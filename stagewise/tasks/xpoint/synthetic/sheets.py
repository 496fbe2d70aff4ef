"""Current sheets with plasmoids, as starts for the solver."""

import numpy as np
from scipy import fft

from stagewise.tasks.xpoint.synthetic.mhd import Solver, State

# The waves whose nodes the sheets follow: two or four sheets along an axis, or two diagonal ones.
NORMALS = (0, 1), (1, 0), (0, 2), (2, 0), (1, 1)
HALF_WIDTH = 0.06, 0.16  # of a sheet, in a box of 2π
SEED_WAVENUMBER = 1.5, 10
SEED_FLUX = 0.005, 0.08
SEED_REACH = 0.2, 0.6


def sheets(solver: Solver, rng: np.random.Generator) -> State:
    """Draw Harris sheets in a field of 1, with random islands and flows around them."""

    def drawn(limits: tuple[float, float]) -> float:
        return float(np.exp(rng.uniform(*np.log(limits))))

    mx, my = NORMALS[rng.integers(len(NORMALS))]
    axis, norm = np.linspace(0, 2 * np.pi, solver.size, endpoint=False), np.hypot(mx, my)
    distance = np.sin(np.add.outer(mx * axis, my * axis) + rng.uniform(0, 2 * np.pi)) / norm
    along = fft.rfft2(np.tanh(distance / drawn(HALF_WIDTH)), norm="forward")
    across = (solver.kx * mx + solver.ky * my) / norm
    flux = along * solver.kept * -1j * across / np.maximum(solver.k2, 1)

    wavenumber = drawn(SEED_WAVENUMBER)
    seed = fft.irfft2(solver.turbulence(rng, wavenumber), (solver.size,) * 2, norm="forward")
    seed *= drawn(SEED_FLUX) * wavenumber * np.exp(-((distance / drawn(SEED_REACH)) ** 2))
    state = solver.state(*seed)
    state[0] += flux
    return state
