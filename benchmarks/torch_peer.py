"""`cifar100_gmcem`'s step in PyTorch, channels-last, in float32 or bfloat16."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.worker import Work, serve

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HAS_BFLOAT16 = ON_GPU or torch.cpu._is_avx512_bf16_supported()
CLASSES, NOISE = 100, 100
torch.backends.cudnn.benchmark = True


def _placed(network: nn.Module) -> nn.Module:
    return network.to(DEVICE, memory_format=torch.channels_last)


def _mixed(bfloat16: bool) -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=bfloat16 and HAS_BFLOAT16)


def _batch(data: str, size: int) -> tuple[Tensor, Tensor]:
    arrays = np.load(data)
    images = torch.from_numpy(arrays["x_train"][:size]).permute(0, 3, 1, 2) / 127.5 - 1
    return images.to(DEVICE), torch.from_numpy(arrays["y_train"][:size]).long().to(DEVICE)


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Gradients reach the optimiser's own parameters only, so no other's are computed."""
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def _work(step: Callable[[], None]) -> Work:
    if not ON_GPU:
        return Work(step)

    def run() -> None:
        for _ in range(20):
            step()
        torch.cuda.synchronize()

    return Work(run, 20, torch.cuda.max_memory_allocated)


class FastCNN(nn.Module):
    """Its frozen stem pads with zeros: `torch.compile` fails on repeated edges, channels-last."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("stem", torch.randn(12, 3, 2, 2))
        widths = [24, 32, 64, 64, 128, 128, 256]
        self.convolutions = nn.ModuleList(
            nn.Conv2d(a, b, 3, 1, 1, bias=False) for a, b in itertools.pairwise(widths)
        )
        self.norms = nn.ModuleList(map(nn.BatchNorm2d, widths[1:]))
        self.head = nn.Linear(256, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        maps = functional.conv2d(functional.pad(images, (0, 1, 0, 1)), self.stem)
        maps = functional.gelu(torch.cat([maps, -maps], 1))
        for at, (convolution, norm) in enumerate(zip(self.convolutions, self.norms, strict=True)):
            maps = convolution(maps)
            maps = functional.gelu(
                norm(functional.max_pool2d(maps, 2) if at in (0, 1, 3) else maps)
            )
        return self.head(0.25 * maps.amax((2, 3)))


class FastGenerator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.dense = nn.Embedding(CLASSES, 64), nn.Linear(NOISE + 64, 4 * 4 * 64)
        widths = [64, 32, 16]
        self.norms = nn.ModuleList(map(nn.BatchNorm2d, widths))
        self.by_class = nn.ModuleList(nn.Embedding(CLASSES, 2 * width) for width in widths)
        self.convolutions = nn.ModuleList(
            nn.Conv2d(a, b, 3, 1, 1) for a, b in itertools.pairwise([*widths, 3])
        )

    def forward(self, labels: Tensor) -> Tensor:
        code = torch.cat(
            [torch.randn(len(labels), NOISE, device=DEVICE), self.embedding(labels)], 1
        )
        maps = self.dense(code).view(-1, 4, 4, 64).permute(0, 3, 1, 2)
        for norm, by_class, convolution in zip(
            self.norms, self.by_class, self.convolutions, strict=True
        ):
            scale, shift = by_class(labels)[..., None, None].chunk(2, 1)
            maps = (norm(maps) * (1 + scale) + shift).relu_()
            maps = convolution(functional.interpolate(maps, scale_factor=2))
        return maps.float().tanh()


class SmallAuthenticator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, size in (3, 16, 5), (16, 32, 3), (32, 64, 3):
            layers += nn.Conv2d(inputs, outputs, size, 2, size // 2), nn.LeakyReLU(0.2, True)
        self.features = nn.Sequential(*layers, nn.Flatten())
        self.logit, self.embedding = nn.Linear(1024, 1), nn.Embedding(CLASSES, 1024)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        features = self.features(images)
        return self.logit(features)[:, 0] + (self.embedding(labels) * features).sum(1)


@torch.no_grad()
def _muon_step(banks: list[Tensor], momenta: list[Tensor]) -> None:
    for bank, momentum in zip(banks, momenta, strict=True):
        x = bank.grad.lerp(momentum.lerp_(bank.grad, 0.4), 0.6).flatten(1)
        x, bank.grad = x / (x.norm() + 1e-8), None
        for _ in range(3):
            gram = x @ x.T
            x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
        bank.mul_(len(bank) ** 0.5 / bank.norm()).sub_(0.08 * x.view(bank.shape))


def _cropped_and_flipped(images: Tensor, padding: int = 3) -> Tensor:
    count, _, side, _ = images.shape
    shifts = torch.randint(-padding, padding + 1, (2, count, 1), device=DEVICE)
    rows, columns = (torch.arange(side, device=DEVICE) + shifts).clamp(0, side - 1)
    columns = torch.where(torch.rand(count, 1, device=DEVICE) < 0.5, columns.flip(1), columns)
    each = torch.arange(count, device=DEVICE)[:, None, None]
    return images.permute(0, 2, 3, 1)[each, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)


def _distances(images: Tensor, others: Tensor) -> Tensor:
    return ((images - others).square().mean((1, 2, 3)) + 1e-6).sqrt()


def fast_gmcem(data: str, compiled: bool, bfloat16: bool) -> Work:
    """`cifar100_gmcem` once its samples count. It is spared our masks on the batch statistics."""
    (images, labels), count = _batch(data, 200), 50
    networks = [_placed(kind()) for kind in (FastCNN, FastGenerator, SmallAuthenticator)]
    banks = [*networks[0].convolutions.parameters()]
    momenta = [*map(torch.zeros_like, banks)]
    of_classifier, of_generator, of_authenticator = (
        torch.optim.Adam([p for p in x.parameters() if not any(p is b for b in banks)], fused=True)
        for x in networks
    )
    classifier, generator, authenticator = map(torch.compile, networks) if compiled else networks

    def step() -> None:
        sample_labels = torch.randint(CLASSES, (count,), device=DEVICE)
        with _mixed(bfloat16):
            samples = generator(sample_labels)
            both = torch.cat([_cropped_and_flipped(images), samples.detach()])
            targets = torch.cat([labels, sample_labels])
            class_loss = functional.cross_entropy(classifier(both), targets, label_smoothing=0.2)
            judged = (
                torch.cat([images[::4], samples.detach()]),
                torch.cat([labels[::4], sample_labels]),
            )
            real, synthetic = authenticator(*judged).split(count)
            loss = functional.softplus(-real).mean() + functional.softplus(synthetic).mean()
        _descend(of_authenticator, loss)
        of_classifier.zero_grad()
        class_loss.backward()
        of_classifier.step()
        _muon_step(banks, momenta)
        with _mixed(bfloat16):
            for network in networks[::2]:
                network.requires_grad_(False)
            loss = functional.cross_entropy(classifier(samples), sample_labels)
            loss = loss + 3 * functional.softplus(-authenticator(samples, sample_labels)).mean()
            with torch.no_grad():
                others, wanted = generator(sample_labels), 0.6 * _distances(samples, images[::4])
            loss = loss + 5 * (1 - _distances(samples, others) / wanted).relu().mean()
        _descend(of_generator, loss)
        for network in networks[::2]:
            network.requires_grad_(True)

    return _work(step)


if __name__ == "__main__":
    serve(fast_gmcem)
