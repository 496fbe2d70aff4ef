"""Whether `load(…).predict` equals the command. It runs by itself too, with only stagewise."""

import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from PIL import Image

import stagewise

SCRIPT = Path(__file__)


def xpoint(root, command):
    file = next(root.glob("data/simulated/run_000/*.npz"))
    arrays, rng = dict(np.load(file)), np.random.default_rng(0)
    bx, by = (
        it + 0.15 * it.std() * rng.normal(size=it.shape) for it in map(arrays.get, ("bx", "by"))
    )
    np.savez("noisy.npz", bx=bx, by=by, x=arrays["x"], y=arrays["y"])
    expected = pd.read_csv(command("noisy.npz", "out.csv"))
    assert 0 < expected.score.min() < 1  # so the network has run
    return (bx, by, arrays["x"], arrays["y"]), expected.assign(file="arrays")


def table(root, command):
    file = root / "data/simulated.csv"
    written = pd.read_csv(command(file, "out.csv"), dtype={"outside": "str"})
    return (pd.read_csv(file),), written.fillna({"outside": ""})


def tags(root, command):
    lines = (root / "data/documents/test.jsonl").read_text().splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    Path("texts.jsonl").write_text("".join(json.dumps({"text": it}) + "\n" for it in texts))
    lines = command("texts.jsonl", "out.jsonl").read_text().splitlines()
    assert any(json.loads(line)["tags"] for line in lines)
    return (texts,), pd.DataFrame(map(json.loads, lines))


def particles(root, command):
    file = root / "data/trajectories/valid.h5"
    with h5py.File(file) as given, h5py.File(command(file, "out.h5")) as rolled:
        name = next(iter(given))
        parts = [given[name][it][()] for it in ("positions", "particle_type", "material_property")]
        return parts, rolled[name]["positions"][()]


def masks(root, command):
    files = sorted(root.glob("data/simulated/images/*.png"))
    folder = command(files[0].parent, "out")
    given, found = (
        [np.array(Image.open(at / it.name)) for it in files] for at in (files[0].parent, folder)
    )
    assert set(np.unique(found)) == {0, 255}
    return (np.array(given),), np.array(found)


def blank(_root, command):
    np.save("signals.npy", signals := np.random.default_rng(0).normal(size=(70, 64)))
    return (signals,), pd.read_csv(command("signals.npy", "out.csv")).prediction.to_numpy("f4")


def assert_agreement(task, root):
    path = root / "models/model.pt"

    def command(given, out):
        program = Path(sys.executable).with_name("stagewise")
        subprocess.run(
            [program, "predict", path, given, "--out", out], check=True, capture_output=True
        )
        return Path(out)

    data, expected = globals()[task](root, command)
    model = stagewise.load(path)
    first, second = model.predict(*data), model.predict(*data)
    assert len(expected)
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(first, expected, rtol=1e-7, atol=0)  # a CSV has 8 digits
        pd.testing.assert_frame_equal(first, second, check_exact=True)
    else:
        np.testing.assert_allclose(first, expected, rtol=1e-7)
        np.testing.assert_array_equal(first, second)


if __name__ == "__main__":
    assert_agreement(sys.argv[1], Path(sys.argv[2]))
    print(stagewise.__file__)
