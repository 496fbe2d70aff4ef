"""Training time in each dtype over float32's, on this project's patches and parameters."""

from dataclasses import replace
from statistics import median

from stages.console import run
from stages.engine.devices import choose_devices
from stages.engine.fit import fit
from stages.engine.precision import precision_name
from stages.engine.run import load_run
from stages.engine.world import World

DTYPES = ("float32", "bfloat16", "float16")
ROUNDS = 3  # taking turns spreads the machine's noise over all three
STEPS = 200


def main() -> None:
    job = load_run()
    job = replace(job, options=job.options.model_copy(update={"max_steps": STEPS}))
    world = World(choose_devices(job.runtime)[:1])
    rounds = [
        {dtype: fit(replace(job, dtype=dtype), world).samples_per_second for dtype in DTYPES}
        for _ in range(ROUNDS)
    ]
    for dtype in DTYPES:
        rate = median(rates[dtype] for rates in rounds)
        ratio = median(rates["float32"] / rates[dtype] for rates in rounds)
        name = precision_name(dtype, world.device)
        print(f"{name:30} {rate:6.0f} samples/s  {ratio:.2f} × float32's time")


if __name__ == "__main__":
    run(main)
