"""Training time in each dtype over float32's, on this project's patches and parameters."""

from statistics import median

from stages import params
from stages.console import run
from stages.engine.fit import fit
from stages.engine.options import Train
from stages.engine.precision import choose_device, is_emulated
from stages.engine.runtime import Runtime
from stages.engine.task import find_task

DTYPES = ("float32", "bfloat16", "float16")
ROUNDS = 3  # taking turns spreads the machine's noise over all three
STEPS = 200


def main() -> None:
    kind = find_task(params.load_project().task, params.PARAMS)
    task = kind(params.load("model", kind.Settings), {})
    options = params.load("train", Train).model_copy(update={"max_steps": STEPS})
    runtime = params.load("runtime", Runtime).model_copy(update={"progress": False})
    rounds = [
        {dtype: fit(task, options, dtype, runtime, 0).samples_per_second for dtype in DTYPES}
        for _ in range(ROUNDS)
    ]
    for dtype in DTYPES:
        rate = median(rates[dtype] for rates in rounds)
        ratio = median(rates["float32"] / rates[dtype] for rates in rounds)
        kernels = "float32" if is_emulated(dtype, choose_device(runtime.accelerator)) else "native"
        print(f"{dtype:9} {rate:6.0f} samples/s  {ratio:.2f} × float32's time  ({kernels} kernels)")


if __name__ == "__main__":
    run(main)
