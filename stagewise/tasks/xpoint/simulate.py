"""The synthetic default data: short runs of MHD turbulence and of current sheets.

Incompressible 2-D magnetohydrodynamics is solved pseudo-spectrally, in a periodic box of side 2π:

    ∂ψ/∂t + u·∇ψ = η∇²ψ            B = B₀ + (∂ψ/∂y, −∂ψ/∂x)
    ∂ω/∂t + u·∇ω = B·∇Jz + η∇²ω    u = (∂φ/∂y, −∂φ/∂x),  ω = −∇²φ

B is in units of the Alfvén speed. A state is the Fourier modes of (ψ, φ), (2, n, n // 2 + 1).
"""

import json
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator
from scipy import fft

from stagewise.core import params
from stagewise.core.console import progress
from stagewise.core.parallel import threaded_map

Array = NDArray[np.floating]
State = NDArray[np.complexfloating]

COURANT = 2.0  # Runge-Kutta 4 is stable to 2.8

# The waves whose nodes the sheets follow: two or four sheets along an axis, or two diagonal ones.
NORMALS = (0, 1), (1, 0), (0, 2), (2, 0), (1, 1)
HALF_WIDTH = 0.06, 0.16  # of a sheet, in a box of 2π
SEED_WAVENUMBER = 1.5, 10
SEED_FLUX = 0.005, 0.08
SEED_REACH = 0.2, 0.6

EDDY_SPREAD = 0.3  # of the wavenumber, from run to run


class Solver:
    """Advances states on a grid of `size` × `size`, with equal resistivity and viscosity."""

    def __init__(
        self, size: int, diffusivity: float, mean_field: tuple[float, float] = (0.0, 0.0)
    ) -> None:
        self.size, self.diffusivity, self.mean_field = size, diffusivity, mean_field
        self.kx = fft.fftfreq(size, 1 / size)[:, None]
        self.ky = fft.rfftfreq(size, 1 / size)[None, :]
        self.k2 = self.kx**2 + self.ky**2
        # The two-thirds rule: products of the kept modes cannot alias back onto them.
        self.kept = (self.k2 > 0) & (self.k2 < (size / 3) ** 2)
        inverse_k2 = self.kept / np.maximum(self.k2, 1)
        self._curl = np.stack(np.broadcast_arrays(1j * self.ky, -1j * self.kx))
        self._shear = (self.kx**2 - self.ky**2) * inverse_k2
        self._stretch = self.kx * self.ky * inverse_k2

    def state(self, psi: Array, phi: Array) -> State:
        """Make a state of the flux function and the stream function, each (size, size)."""
        return fft.rfft2(np.stack([psi, phi]), norm="forward") * self.kept

    def turbulence(self, rng: np.random.Generator, wavenumber: float) -> State:
        """Draw random B and u, each of rms 1, with energy in modes up to about `wavenumber`."""
        state = self.state(*rng.standard_normal((2, self.size, self.size)))
        state *= np.exp(-((self.k2 / wavenumber**2) ** 2) / 2) / np.sqrt(np.maximum(self.k2, 1))
        strength = np.sqrt(np.square(self.vectors(state)).sum(axis=1).mean(axis=(1, 2)))
        return state / strength[:, None, None]

    def vectors(self, state: State, size: int | None = None) -> Array:
        """Return B − B₀ and u as (2, 2, size, size); a finer grid samples the same series."""
        size = size or self.size
        modes = state[:, None] * self._curl
        if size > self.size:
            padded = np.zeros((2, 2, size, modes.shape[-1]), dtype=complex)
            padded[:, :, self.kx[:, 0].round().astype(int)] = modes
            modes = padded
        return fft.irfft2(modes, (size, size), norm="forward", overwrite_x=True)

    def advance(self, state: State, duration: float, courant: float = COURANT) -> State:
        """Advance by Runge-Kutta 4, with diffusion taken exactly by an integrating factor."""
        while duration > 0:
            fields = self._fields(state)
            fastest = np.hypot(fields[:, 0], fields[:, 1]).sum(axis=0).max()
            step = min(duration, courant / (fastest * self.size / 3))
            decay = np.exp(-self.diffusivity * self.k2 * step / 2)
            k1 = self._rates(fields)
            k2 = self._rates(self._fields(decay * (state + step / 2 * k1)))
            k3 = self._rates(self._fields(decay * state + step / 2 * k2))
            k4 = self._rates(self._fields(decay * (decay * state + step * k3)))
            state = decay * (decay * (state + step / 6 * k1) + step / 3 * (k2 + k3)) + step / 6 * k4
            duration -= step
        return state

    def _fields(self, state: State) -> Array:
        fields = self.vectors(state)
        fields[0] += np.reshape(self.mean_field, (2, 1, 1))
        return fields

    def _rates(self, fields: Array) -> State:
        """Compute the ideal terms: u × B drives ψ, and the stress uu − BB drives φ."""
        (bx, by), (ux, uy) = fields
        products = [ux * by - uy * bx, ux * uy - bx * by, uy * uy - by * by - ux * ux + bx * bx]
        electric, shear, stretch = fft.rfft2(np.stack(products), norm="forward")
        return np.stack([electric * self.kept, shear * self._shear + stretch * self._stretch])


def sheets(solver: Solver, rng: np.random.Generator) -> State:
    """Draw Harris sheets in a field of 1, with random islands and flows around them."""

    def log_uniform(limits: tuple[float, float]) -> float:
        return float(np.exp(rng.uniform(*np.log(limits))))

    mx, my = NORMALS[rng.integers(len(NORMALS))]
    norm = np.hypot(mx, my)
    axis = np.linspace(0, 2 * np.pi, solver.size, endpoint=False)
    distance = np.sin(np.add.outer(mx * axis, my * axis) + rng.uniform(0, 2 * np.pi)) / norm
    along = fft.rfft2(np.tanh(distance / log_uniform(HALF_WIDTH)), norm="forward")
    across = (solver.kx * mx + solver.ky * my) / norm
    flux = along * solver.kept * -1j * across / np.maximum(solver.k2, 1)

    wavenumber = log_uniform(SEED_WAVENUMBER)
    seed = fft.irfft2(solver.turbulence(rng, wavenumber), (solver.size,) * 2, norm="forward")
    height, reach = log_uniform(SEED_FLUX), log_uniform(SEED_REACH)
    seed *= height * wavenumber * np.exp(-((distance / reach) ** 2))
    state = solver.state(*seed)
    state[0] += flux
    return state


class Simulate(params.Section):
    runs: int = Field(60, ge=1, description="Runs of turbulence, each from its own random start.")
    sheets: int = Field(
        16, ge=0, description="Runs of current sheets with plasmoids, beside those."
    )
    frames: int = Field(4, ge=1, description="Frames saved from each run.")
    interval: float = Field(0.2, gt=0, description="Time between frames, in Alfvén units.")
    modes: int = Field(128, ge=16, description="Side of the grid that the equations are solved on.")
    size: int = Field(256, ge=16, description="Side of the saved frames, in cells.")
    wavenumber: float = Field(
        6.2, ge=1, description="Eddies across the box at the start; runs vary by 30% around it."
    )
    diffusivity: float = Field(0.008, ge=0, description="Resistivity and viscosity.")
    seed: int = Field(0, ge=0, description="Seed of the initial conditions.")

    @model_validator(mode="after")
    def _saves_every_mode(self) -> Self:
        if self.size < self.modes:
            raise ValueError(f"size ({self.size}) must be at least modes ({self.modes})")
        return self


def simulate_run(settings: Simulate, index: int, folder: Path) -> list[dict[str, Any]]:
    """Write one run's frames below `folder`, and return their records. Sheets come last."""
    solver = Solver(settings.modes, settings.diffusivity)
    if index < settings.runs:
        name = f"run_{index:03}"
        rng = np.random.default_rng([settings.seed, index])
        state = solver.turbulence(rng, settings.wavenumber * (1 + EDDY_SPREAD * rng.uniform(-1, 1)))
    else:
        sheet = index - settings.runs
        name = f"sheets_{sheet:03}"
        state = sheets(solver, np.random.default_rng([settings.seed, sheet, 1]))
    axis = np.linspace(0, 2 * np.pi, settings.size, endpoint=False)
    (folder / name).mkdir()
    records = []
    for number in range(1, settings.frames + 1):
        state = solver.advance(state, settings.interval)
        field, flow = solver.vectors(state, settings.size)
        file, time = f"{name}/frame_{number}.npz", round(number * settings.interval, 12)
        bx, by = field.astype(np.float32)
        np.savez(folder / file, bx=bx, by=by, x=axis, y=axis, time=time)
        record = {
            "file": file,
            "run": name,
            "frame": number,
            "time": time,
            "magnetic_energy": round(float(np.square(field).mean()), 6),
            "kinetic_energy": round(float(np.square(flow).mean()), 6),
        }
        records.append(record)
    return records


def simulate(settings: Simulate, folder: Path) -> None:
    """Write all runs below `folder`, with their frames' records in records.json."""
    count = settings.runs + settings.sheets
    runs = threaded_map(lambda index: simulate_run(settings, index, folder), range(count))
    records = []
    for run_records in progress(runs, "simulate", count, "run"):
        records += run_records
    (folder / "records.json").write_text(json.dumps(records, indent=1), encoding="utf-8")
