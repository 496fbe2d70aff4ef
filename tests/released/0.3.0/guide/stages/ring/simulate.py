import numpy as np

from stages.console import say

rng, time = np.random.default_rng(0), np.linspace(0, 1, 64)
for split, count in {"train": 2000, "valid": 200, "test": 400}.items():
    frequency, phase = rng.uniform(2, 10, (2, count, 1))
    signal = np.exp(-time) * np.sin(2 * np.pi * frequency * time + phase)
    np.save(f"data/{split}.npy", np.hstack([signal, frequency]).astype(np.float32))
say("simulate: synthetic signals → data")
