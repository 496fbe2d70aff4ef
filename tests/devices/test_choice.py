"""Choosing and readying a GPU, on mocks of what torch and the driver report."""

import os
import re
import warnings
from collections import namedtuple
from functools import partial
from unittest import mock

import pytest
import torch

from stagewise.core.console import UserError
from stagewise.nn.tiling import tiles_at_once
from stagewise.training import devices, launch, ranks
from stagewise.training.devices import Runtime, choose_devices, count_workers, named_device
from stagewise.training.precision import Kernels, using
from stagewise.training.sampling import seed_dropout, to_device
from tests.devices.mock_cuda import mock_machine
from tests.projects import refusal, stagewise

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def forget():
        devices.why_unusable.cache_clear()
        devices._has_usable_gpu.cache_clear()

    forget()
    with warnings.catch_warnings(action="ignore"), mock.patch.dict(os.environ):
        yield partial(mock_machine, monkeypatch, tmp_path)
    forget()


@pytest.mark.parametrize(
    ("gpu", "driver", "build", "told"),
    [
        ("V100", 580, "13.0", r"capability 7\.0 of this V100; .*make setup TORCH=cu126"),
        ("B200", 575, "12.6", r"capability 10\.0 of this B200; .*make setup TORCH=cu129"),
        ("K80", 580, "13.0", "no build suits it"),
    ],
)
def test_a_gpu_without_kernels_is_refused_with_the_build_for_it(machine, gpu, driver, build, told):
    machine(gpu, driver, build)
    for choose in (lambda: choose_devices(Runtime()), lambda: named_device("auto")):
        with pytest.raises(UserError, match=told):
            choose()
    assert choose_devices(Runtime(accelerator="cpu")) == [named_device("cpu")] == [CPU]


@pytest.mark.parametrize(("gpu", "build"), [("V100", "12.6"), ("L40", "13.0"), ("T4", "13.0")])
def test_a_gpu_with_kernels_is_taken_in_silence(machine, gpu, build, capsys):
    machine(gpu, build=build, visible="ab")
    assert choose_devices(Runtime()) == [GPU, named_device("cuda:1")]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("gpu", "driver", "build", "told"),
    [
        ("V100", 535, "13.0", r"driver is 535\.54\.03 .*too old.*TORCH=cu126"),
        ("L40", 550, "13.0", "TORCH=cu129"),
        ("T4", 470, "13.0", "have the driver updated to 525 or newer"),
        ("L40", 580, "", "lacks CUDA, which this L40 needs; .*TORCH=cu130"),
    ],
)
def test_the_cpu_is_never_taken_in_silence_beside_a_gpu(machine, gpu, driver, build, told, capsys):
    machine(gpu, driver, build)
    assert choose_devices(Runtime()) == choose_devices(Runtime()) == [CPU]
    assert re.fullmatch(f"warning: this runs on the CPU, as .*{told}.*\n", capsys.readouterr().err)
    with pytest.raises(UserError, match=f"runtime.accelerator is cuda, but .*{told}"):
        choose_devices(Runtime(accelerator="cuda"))


def test_a_gpu_that_the_user_hid_gets_no_warning(machine, capsys):
    machine(build="")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert (choose_devices(Runtime()), capsys.readouterr().err) == ([CPU], "")


@pytest.mark.parametrize(
    ("visible", "others", "told"),
    [("abc", "bc", None), ("a", "bc", None), ("a", "aa", "3 processes .* with 1 GPU among them")],
)
def test_each_rank_gets_a_gpu_of_its_own_however_many_it_sees(machine, visible, others, told):
    machine(visible=visible)
    hidden = len(visible) == 1
    theirs = [(rank, uuid, hidden) for rank, uuid in enumerate(others, 1)]
    first = ranks.World(choose_devices(Runtime(), launched=3), size=3)
    assert [it.index for it in first.devices] == ([0, 0, 0] if hidden else [0, 1, 2])
    with mock.patch.object(ranks.World, "gather", lambda _, own: [own, *theirs]):
        if told:
            with pytest.raises(UserError, match=told):
                ranks._settled(first, Runtime())
        else:
            assert ranks._settled(first, Runtime()).nodes == 1
            assert ("NCCL_P2P_DISABLE" in os.environ) == hidden


@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_is_on_for_all_products_or_for_none(machine, tf32):
    machine()
    backends = torch.backends.cuda.matmul, torch.backends.cudnn
    with using(Kernels(tf32=tf32), "float32", GPU):
        assert [it.allow_tf32 for it in backends] == [tf32, tf32]
    assert [it.allow_tf32 for it in backends] == [False, True]  # torch's own


@pytest.mark.parametrize(
    ("gpu", "dtype", "warned"),
    [("T4", "bfloat16", True), ("T4", "float16", False), ("L40", "bfloat16", False)],
)
def test_emulated_bfloat16_gets_a_warning(machine, gpu, dtype, warned, capsys):
    machine(gpu)
    with using(Kernels(), dtype, GPU):
        assert ("T4 only emulates bfloat16" in capsys.readouterr().err) == warned


@pytest.mark.parametrize(
    ("device", "settings", "processes", "workers"),
    [
        (GPU, {}, 1, 15),
        (GPU, {}, 4, 3),
        (GPU, {}, 16, 1),
        (GPU, {"workers": 0}, 1, 0),
        (CPU, {}, 1, 0),
        (CPU, {"threads": 1}, 1, 1),
        (CPU, {"threads": 14}, 1, 2),
        (CPU, {"threads": 1}, 16, 0),
    ],
)
def test_workers_get_the_cores_that_do_not_compute(device, settings, processes, workers):
    with mock.patch.object(devices, "cores", return_value=16):
        assert count_workers(Runtime(**settings), device, processes) == workers


def test_seeding_a_step_queues_nothing_for_other_kinds_of_gpu():
    with (
        mock.patch("traceback.format_stack") as traceback,
        mock.patch("torch.cuda.manual_seed") as it,
    ):
        seed_dropout(0, 5, ranks.World([GPU]))
        it.assert_called_once_with(torch.initial_seed())
        traceback.assert_not_called()
        torch.manual_seed(0)
        traceback.assert_called()


def test_predict_and_track_take_a_device(tiny):
    arguments = "predict", tiny.root / "models/model.pt", tiny.root / "data/simulated/run_000"
    assert stagewise(*arguments, "--device", "cpu").stdout.count("\n") > 2
    assert "--device cannot be 'cuda:x': give auto," in refusal(*arguments, "--device", "cuda:x")
    assert "--device is cuda:99" in refusal(*arguments, "--device", "cuda:99")
    track = "track", arguments[2], "--device", "cuda:99"
    assert "--device is cuda:99" in refusal(*track, "--model", arguments[1])
    assert "--device is for a --model" in refusal(*track)


@pytest.mark.parametrize(
    ("given", "batch_size", "ranks"),
    [(-1, 4, 1), (-1, 8, 2), (-1, 64, 8), (-1, None, 8), (8, 4, 8)],
)
def test_all_gpus_means_those_that_a_batch_can_feed(
    machine, monkeypatch, capsys, given, batch_size, ranks
):
    machine(visible="abcdefgh")
    started = []
    monkeypatch.setattr(launch, "_supervise", lambda _, each, *__: started.extend(each))
    launch.on_every_rank("stages.train", Runtime(devices=given), started.append, batch_size)
    assert len(started) == ranks
    assert (f"feeds {ranks} of the 8 GPUs" in capsys.readouterr().err) == (ranks < 8)


def test_a_gpu_takes_more_tiles_at_once_than_a_cpu(machine):
    machine()
    assert [tiles_at_once((512, 512), device) for device in (CPU, GPU)] == [1, 12]


def test_mps_gets_no_float64(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: tensor.dtype)
    batch = {"pair": [torch.zeros(1).double(), torch.zeros(1).long()]}
    assert to_device(batch, torch.device("mps")) == {"pair": [torch.float32, torch.int64]}
    assert to_device(batch, GPU) == {"pair": [torch.float64, torch.int64]}


def test_ddp_is_built_on_the_stream_that_trains(monkeypatch):
    from stagewise.training import adapter

    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr(adapter, "DistributedDataParallel", built := mock.Mock())
    strategy = adapter._Unlaunched(**adapter.DDP)
    strategy.determine_ddp_device_ids = lambda: [0]
    strategy._setup_model("model")
    built.assert_called_once_with("model", [0], **adapter.DDP)


def test_a_field_that_is_called_to_is_moved_like_any_other():
    edges = namedtuple("Edges", "source to")(torch.zeros(1), torch.ones(1))
    assert [part.is_meta for part in to_device(edges, torch.device("meta"))] == [True, True]
