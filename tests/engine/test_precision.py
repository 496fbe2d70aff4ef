import pytest
import torch
from torch import nn

from stagewise.tasks.xpoint.model.marking import UNet
from stagewise.tasks.xpoint.model.method import Model
from stagewise.training import precision

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_unets_activations_have_the_dtype(dtype, device):
    model, seen = UNet(Model(width=4, denoising=3.5, winding=True)).to(device), set()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d | nn.ReLU) and layer is not model.head:
            layer.register_forward_hook(lambda _layer, _inputs, output: seen.add(output.dtype))
    with precision.computing(dtype, torch.device(device)):
        logits = model(torch.randn(2, 3, 16, 16, device=device))
    assert seen == {getattr(torch, dtype)}
    assert logits.dtype == torch.float32


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_widened_kernels_compute_what_torchs_own_do(dtype, monkeypatch):
    monkeypatch.setattr(precision, "is_emulated", lambda *_: True)
    torch.manual_seed(0)
    layer, x = nn.Conv2d(4, 4, 3, bias=False), torch.randn(2, 4, 12, 12)

    def forward(context):
        with context:
            return layer(x)

    widened = forward(precision.computing(dtype, CPU))
    stock = forward(torch.autocast("cpu", getattr(torch, dtype)))
    rounded_last = layer(x).to(stock.dtype)
    assert (widened == stock).float().mean() > 0.98
    assert (rounded_last == stock).float().mean() < 0.8

    (gradient,) = torch.autograd.grad(widened.float().square().sum(), layer.weight)
    assert torch.equal(gradient, gradient.to(stock.dtype).float())
