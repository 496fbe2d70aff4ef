"""A small model of three classes in colour, from training to predictions."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from sklearn.metrics import f1_score

import stagewise as interface
from benchmarks.measuring import plain_project
from tests.masks.pictures import labels, paletted, save
from tests.projects import Project, refusal, stagewise

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PALETTE = [(0, 0, 0), (200, 0, 0), (0, 0, 200)]


def photo(seed):
    noise = np.random.default_rng(seed).normal(100, 35, (36, 44, 3))
    return (noise + np.array(PALETTE)[labels(seed, 3)] / 4).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    for n in range(24):
        save(folder / f"in/images/{n}.png", photo(n))
        save(folder / f"in/masks/{n}.png", paletted(labels(n, 3), PALETTE))
    settings = {"convert.source": str(folder / "in"), "patchify.size": 16, "model.depth": 2}
    settings |= {"patchify.max_patches": 240, "runtime.workers": 0}
    settings |= {"convert.classes": {"rest": 0, "red": 1, "blue": 2}}
    project = Project(plain_project(folder / "project", "masks", settings))
    for module in ("masks.convert", "masks.patchify", "train", "evaluate"):
        project.log = project.run_here(module).stderr
    project.data, project.model = folder / "in", project.root / "models/model.pt"
    return project


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_scores_are_those_of_the_masks_that_predict_writes(project):
    assert "passed over 24 masks" in stagewise("predict", project.model, project.data).stderr
    tested = [
        row.split(",")[0]
        for row in (project.root / "data/split.csv").read_text().split()
        if ",test," in row
    ]
    found = [Image.open(f"predicted/{name}.png") for name in tested]
    true = np.ravel([labels(int(name), 3) for name in tested])
    expected, scores = (
        f1_score(true, np.ravel(found), average=None),
        project.json("metrics/eval.json"),
    )
    assert [scores["class"][name]["dice"] for name in ("rest", "red", "blue")] == pytest.approx(
        expected, abs=1e-5
    )
    assert scores["dice"] == pytest.approx(expected[1:].mean(), abs=1e-5)
    assert min(scores["dice"], scores["rival"]["dice"]) > 0.85 > 0.1 > scores["baseline"]["dice"]
    assert "its rival on dice" in project.log
    assert found[0].getpalette()[:9] == np.ravel(PALETTE).tolist()
    assert Image.open(f"predicted/overlays/{tested[0]}.png").size == (44, 36)


def with_network(project, folder, layers):
    """Copy the project, and have its task build a network of these layers."""
    other = project.copy(folder / "other")
    other.edit("stages/masks/task.py", "super().build_model()", f"nn.Sequential({layers})")
    other.set("evaluate.rival", False)
    return other


def test_a_plain_network_of_the_projects_own_trains_evaluates_and_predicts(project, tmp_path):
    other = with_network(  # which takes only even sides, and has no stride or reach
        project,
        tmp_path,
        "nn.Conv2d(self.channels, 16, 4, 2, 1), nn.ReLU(), "
        "nn.ConvTranspose2d(16, self.classes, 4, 2, 1)",
    )
    other.set("train.lr", 0.03)
    other.run_here("train")
    other.run_here("evaluate")
    assert other.json("metrics/eval.json")["dice"] > 0.85
    path, odd = other.root / "models/model.pt", photo(99)[:35, :43]
    mask = interface.load(path, project=other.root).predict(odd)
    assert np.mean(mask == labels(99, 3)[:35, :43]) > 0.94  # all background would give 0.87
    save("odd.png", odd)
    stagewise("predict", path, "odd.png", "--project", other.root)
    np.testing.assert_array_equal(Image.open("predicted/odd.png"), mask)


def test_a_network_with_one_output_is_told_what_to_give_before_it_trains(project, tmp_path):
    other = with_network(project, tmp_path, "nn.Conv2d(self.channels, 1, 1)")
    told = other.run_here("train", status=2).stderr
    assert "gives (4, 1, 16, 16)" in told
    assert "must give a tensor of logits of the shape (4, 3, 16, 16)" in told


def test_python_takes_a_picture_in_any_form(project):
    model, path, pixels = interface.load(project.model), project.data / "images/0.png", photo(0)
    expected = model.predict(pixels)
    assert np.mean(expected == labels(0, 3)) > 0.97
    deep, first = pixels.astype(np.uint16) * 257, np.moveaxis(pixels, -1, 0)
    for given in (path, str(path), Image.open(path).convert("RGBA"), pixels / 255, deep, first):
        np.testing.assert_array_equal(model.predict(given), expected, strict=True)
    np.testing.assert_array_equal(model.predict([photo(1), pixels])[1], expected)
    assert model.predict(pixels[:1, :1]).shape == (1, 1)
    assert model.predict(pixels[..., 0]).shape == (36, 44)
    assert model.predict(pixels, threshold=0).all()
    assert model.predict(pixels // 100).shape == (36, 44)  # dark, but in the units of training
    assert model.predict(pixels.astype(float), any_scale=True).shape == (36, 44)
    for given, message in [
        (np.ones((36, 44, 5)), "has 5 channels, and the model learned from 3"),
        (pixels.astype(float), "times those that the model learned from"),
        (pixels.astype(np.uint16), "times those that the model learned from"),
        (np.ones(9), r"is float64 of shape \(9,\)"),
        (project.data, "give one of them"),
    ]:
        with pytest.raises(interface.Error, match=message):
            model.predict(given)


def test_predict_replaces_its_own_files_and_never_anothers(project, tmp_path):
    shutil.copytree(project.data, "in")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.png")}
    told = refusal("predict", project.model, "in/images", "--out", "in/masks")
    assert "in/masks/0.png: exists, and is not as stagewise wrote it" in told
    assert "name a folder" in refusal("predict", project.model, "in/images", "--out", "a.png")
    save("other/0.png", photo(0))
    assert "rename one" in refusal("predict", project.model, "in/images/0.png", "other/0.png")
    (tmp_path / "other/1.png").write_text("damaged")
    assert "other/1.png: cannot be read" in refusal("predict", project.model, "other")
    assert {path: path.read_bytes() for path in tmp_path.glob("[!o]*/**/*.png")} == before
    for threshold in (0.5, 0):
        stagewise("predict", project.model, "in/images/0.png", "--threshold", threshold, "--plot=p")
    assert np.array(Image.open("predicted/0.png")).all()
    assert (tmp_path / "p/0.png").exists()
    with Image.open("predicted/0.png") as corrected:
        (info := PngInfo()).add_text("Software", corrected.info["Software"])
        corrected.putpixel((0, 0), 0)
        corrected.save("predicted/0.png", pnginfo=info)
    assert "is not as stagewise wrote" in refusal("predict", project.model, "in/images/0.png")


def test_a_photograph_is_predicted_even_if_it_is_named_like_a_mask(project):
    for name in ("img_3.png", "target_3.png"):
        save(f"in/{name}", photo(0))
    assert "predict: 2 masks" in stagewise("predict", project.model, "in").stderr


def test_init_takes_a_colour_as_typed():
    stagewise("init", "new", "--task=masks", "--set=convert.foreground=#c80000")
    assert "foreground: '#c80000'" in Path("new/params.yaml").read_text().replace('"', "'")


def test_a_picture_in_other_units_stops_predict_until_the_flag_accepts_it(project, tmp_path):
    np.save(tmp_path / "a.npy", photo(0).astype(float))
    arguments = "predict", project.model, tmp_path / "a.npy", "--out", tmp_path / "out"
    assert "--any-scale" in refusal(*arguments)
    assert not (tmp_path / "out/a.png").exists()
    assert "warning" not in stagewise(*arguments, "--any-scale").stderr
    assert (tmp_path / "out/a.png").exists()
