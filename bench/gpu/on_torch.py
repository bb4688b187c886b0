"""GPT-2 and ResNet-50 in PyTorch, with float32 weights under bfloat16 autocast."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.gpu.sizes import GPT2, ResNet

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        widen, narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), widen, nn.GELU("tanh"), narrow)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*qkv.unbind(), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, size: GPT2) -> None:
        super().__init__()
        self.words = nn.Embedding(size.words, size.width)
        nn.init.normal_(self.words.weight, std=0.02)
        self.places = nn.Parameter(torch.zeros(size.length, size.width))
        blocks = (Block(size.width, size.heads) for _ in range(size.layers))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(size.width))

    def forward(self, ids: Tensor) -> Tensor:
        return functional.linear(self.blocks(self.words(ids) + self.places), self.words.weight)


def _conv(incoming: int, outgoing: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(incoming, outgoing, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outgoing))


class Bottleneck(nn.Module):
    def __init__(self, incoming: int, inner: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *(_conv(incoming, inner, 1), nn.ReLU()),
            *(_conv(inner, inner, 3, stride), nn.ReLU()),
            _conv(inner, 4 * inner, 1),
        )
        fits = incoming == 4 * inner
        self.shortcut = nn.Identity() if fits else _conv(incoming, 4 * inner, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.main(x) + self.shortcut(x))


def _resnet(size: ResNet) -> nn.Module:
    blocks = size.bottlenecks()
    return nn.Sequential(
        *(_conv(3, size.width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(Bottleneck(*block) for block in blocks),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * blocks[-1][1], size.classes)),
    ).to(memory_format=torch.channels_last)


class Training:
    def __init__(self, size: GPT2 | ResNet, is_compiled: bool) -> None:
        torch.manual_seed(0)
        with torch.device(_DEVICE):
            if isinstance(size, GPT2):
                self.model = Transformer(size)
                self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
                self.inputs = torch.randint(size.words, (size.batch, size.length))
                self.labels = torch.randint(size.words, (101, *self.inputs.shape)).unbind()
            else:
                self.model = _resnet(size)
                self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3, momentum=0.9)
                images = torch.randn(size.batch, size.pixels, size.pixels, 3)
                self.inputs = images.permute(0, 3, 1, 2)
                self.labels = torch.randint(size.classes, (101, size.batch)).unbind()
        self.weights = sum(parameter.numel() for parameter in self.model.parameters())
        self._loss_of = torch.compile(_loss_of) if is_compiled else _loss_of

    def stepper(self, watcher: object) -> Callable[[Tensor, Tensor], Tensor]:
        def step(inputs: Tensor, labels: Tensor) -> Tensor:
            self.optimizer.zero_grad()
            with torch.autocast(_DEVICE, torch.bfloat16):
                loss = self._loss_of(self.model, inputs, labels)
            loss.backward()
            self.optimizer.step()
            return loss

        return watcher.wrap(step) if watcher else step

    def wait(self) -> None:
        if _DEVICE == "cuda":
            torch.cuda.synchronize()


def _loss_of(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


def gpu() -> str | None:
    if _DEVICE != "cuda":
        return None
    card = torch.cuda.get_device_properties(0)
    versions = f"PyTorch {torch.__version__}, CUDA {torch.version.cuda}"
    return f"{card.name}, {card.total_memory >> 30} GB, {versions}"


def peak_bytes() -> int:
    return torch.cuda.max_memory_allocated()
