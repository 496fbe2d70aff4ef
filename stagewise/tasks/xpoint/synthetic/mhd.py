"""Incompressible 2-D magnetohydrodynamics in a periodic box of side 2π, solved pseudo-spectrally.

    ∂ψ/∂t + u·∇ψ = η∇²ψ            B = B₀ + (∂ψ/∂y, −∂ψ/∂x)
    ∂ω/∂t + u·∇ω = B·∇Jz + η∇²ω    u = (∂φ/∂y, −∂φ/∂x),  ω = −∇²φ

B is in units of the Alfvén speed. A state is the Fourier modes of (ψ, φ), (2, n, n // 2 + 1).
"""

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from stagewise.tasks.xpoint.field.frame import Array

State = NDArray[np.complexfloating]

COURANT = 2.0  # Runge-Kutta 4 is stable to 2.8


class Solver:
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
