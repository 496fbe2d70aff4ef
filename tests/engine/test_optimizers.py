import copy

import pytest
import torch
from torch import nn

from stagewise.training.muon import build_optimizer, orthogonal, replayed
from stagewise.training.options import Train


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(2, 8, 3), nn.Flatten(), nn.Tanh(), nn.Linear(8, 1))


def optimizer(model, name):
    built = build_optimizer(model, Train(optimizer=name), torch.device("cpu"))
    for group in built.param_groups:
        group["lr"] = 0.02
    return built


def step(model, its_optimizer):
    x = torch.randn(64, 2, 3, generator=torch.Generator().manual_seed(1))
    loss = (model(x)[:, 0] - x[:, 0, 0].sin()).square().mean()
    its_optimizer.zero_grad()
    loss.backward()
    its_optimizer.step()
    return loss.item()


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_an_update_keeps_the_directions_and_evens_out_the_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonal(matrix[None])[0] @ right.T
    torch.testing.assert_close(core, torch.eye(8), atol=0.35, rtol=0)
    torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_replayed_graph_answers_each_new_input_as_the_plain_iteration_does(dtype):
    torch.manual_seed(0)
    for shape in 3 * [(2, 8, 30), (2, 30, 8), (1, 256, 2304)]:
        matrices = torch.randn(shape, dtype=dtype, device="cuda")
        torch.testing.assert_close(replayed(matrices), orthogonal(matrices))


def test_muon_moves_only_hidden_weights_otherwise_than_adamw_and_learns():
    ours, theirs = network(), network()
    muon = optimizer(ours, "muon")
    first = step(ours, muon)
    step(theirs, optimizer(theirs, "adamw"))
    same = [torch.equal(*it) for it in zip(ours.parameters(), theirs.parameters(), strict=True)]
    assert same == [False, True, True, True]
    assert [step(ours, muon) for _ in range(100)][-1] < first / 20


def test_muon_goes_on_exactly_from_its_saved_state():
    model = network()
    muon = optimizer(model, "muon")
    step(model, muon)
    twin = copy.deepcopy(model)
    resumed = optimizer(twin, "muon")
    resumed.load_state_dict(copy.deepcopy(muon.state_dict()))
    assert [step(twin, resumed) for _ in range(3)] == [step(model, muon) for _ in range(3)]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_kernels_of_one_shape_each_move_along_their_own_gradient(layout):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Conv2d(4, 4, 3, bias=False) for _ in range(4)))
    model.to(memory_format=layout)
    before, muon = copy.deepcopy(model), optimizer(model, "muon")
    for size, weight in enumerate(model.parameters()):
        weight.grad = 100**size * torch.randn_like(weight)
    muon.step()
    for layer, old in zip(model[:3], before, strict=False):
        left, _, right = torch.linalg.svd(layer.weight.grad.flatten(1), full_matrices=False)
        moved = (old.weight * (1 - 0.02 * 0.01) - layer.weight).flatten(1) / (0.02 * 0.2 * 6)
        core = left.T @ moved @ right.T
        torch.testing.assert_close(core, torch.eye(4), atol=0.35, rtol=0)
        torch.testing.assert_close(core, core.diag().diag(), atol=1e-3, rtol=0)


def test_the_stock_adamw_is_torchs():
    ours, theirs = network(), network()
    groups = [{"params": [w], "weight_decay": 0.01 * (w.ndim > 1)} for w in theirs.parameters()]
    stock, torchs = optimizer(ours, "adamw"), torch.optim.AdamW(groups, lr=0.02)
    assert [step(ours, stock) for _ in range(9)] == pytest.approx(
        [step(theirs, torchs) for _ in range(9)], rel=1e-4
    )
