"""The same models in PyTorch, channels-last, and in bfloat16 where the device multiplies it."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.worker import Work, serve

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HAS_BFLOAT16 = ON_GPU or torch.cpu._is_avx512_bf16_supported()
BATCH, CLASSES, NOISE = 100, 100, 100
torch.backends.cudnn.benchmark = True


def _normalised(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.residual = nn.Sequential(
            _normalised(inputs, outputs, 3, stride), nn.ReLU(True), _normalised(outputs, outputs, 3)
        )
        self.shortcut = _normalised(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        return (self.residual(maps) + self.shortcut(maps)).relu_()


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = _normalised(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES)
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


def authenticator_network() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in (3, 32, 2), (32, 64, 1), (64, 128, 2), (128, 256, 1):
        layers += nn.Conv2d(inputs, outputs, 3, stride, 1), nn.LeakyReLU(0.3, True), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256 * 8 * 8, 1))


class Generator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, NOISE)
        self.dense = nn.Sequential(
            nn.Linear(NOISE, 1024), nn.ReLU(True), nn.Linear(1024, 8 * 8 * 128), nn.ReLU(True)
        )
        layers: list[nn.Module] = []
        for inputs, outputs in (128, 256), (256, 128):
            layers += (
                nn.Upsample(scale_factor=2),
                nn.Conv2d(inputs, outputs, 5, 1, 2),
                nn.ReLU(True),
            )
        self.convolutions = nn.Sequential(*layers, nn.Conv2d(128, 3, 2, padding=1))

    def forward(self, count: int) -> tuple[Tensor, Tensor]:
        labels = torch.randint(CLASSES, (count,), device=DEVICE)
        features = self.dense(torch.randn(count, NOISE, device=DEVICE) * self.embedding(labels))
        maps = self.convolutions(features.view(count, 8, 8, 128).permute(0, 3, 1, 2))
        return maps[:, :, 1:, 1:].float().tanh(), labels


def _placed(network: nn.Module) -> nn.Module:
    return network.to(DEVICE, memory_format=torch.channels_last)


def _mixed(bfloat16: bool = True) -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=bfloat16 and HAS_BFLOAT16)


def _batch(data: str, size: int) -> tuple[Tensor, Tensor]:
    arrays = np.load(data)
    images = torch.from_numpy(arrays["x_train"][:size]).permute(0, 3, 1, 2) / 127.5 - 1
    return images.to(DEVICE), torch.from_numpy(arrays["y_train"][:size]).long().to(DEVICE)


def _classifier() -> tuple[nn.Module, torch.optim.Optimizer]:
    network = _placed(resnet18())
    return network, torch.optim.Adadelta(network.parameters(), 1.0, 0.95, 1e-8, weight_decay=2e-4)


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


def plain(data: str) -> Work:
    (images, labels), (classifier, optimizer) = _batch(data, BATCH), _classifier()

    def step() -> None:
        with _mixed():
            loss = functional.cross_entropy(classifier(images), labels)
        _descend(optimizer, loss)

    return _work(step)


def gmcem(data: str, shared: bool) -> Work:
    """The authors' generator learns from 2 M fresh samples; `shared` reuses the M, as we do."""
    (images, labels), (classifier, classifier_optimizer) = _batch(data, BATCH), _classifier()
    generator, authenticator = _placed(Generator()), _placed(authenticator_network())
    generator_optimizer = torch.optim.Adam(generator.parameters(), 2e-4, (0.5, 0.999), fused=True)
    authenticator_optimizer = torch.optim.SGD(authenticator.parameters(), 0.01)

    def step() -> None:
        with _mixed():
            with torch.set_grad_enabled(shared):
                samples, sample_labels = generator(BATCH)
            both = torch.cat([images, samples.detach()])
            class_loss = functional.cross_entropy(
                classifier(both), torch.cat([labels, sample_labels])
            )
            real, synthetic = authenticator(both).split(BATCH)
            authenticator_loss = (
                functional.softplus(-real).mean() + functional.softplus(synthetic).mean()
            )
        _descend(classifier_optimizer, class_loss)
        _descend(authenticator_optimizer, authenticator_loss)
        with _mixed():
            if not shared:
                samples, sample_labels = generator(2 * BATCH)
            # Detached from frozen networks' weights, the backward pass skips their gradients.
            for network in classifier, authenticator:
                network.requires_grad_(False)
            loss = functional.cross_entropy(classifier(samples), sample_labels)
            loss = loss + functional.softplus(-authenticator(samples)).mean()
        _descend(generator_optimizer, loss)
        for network in classifier, authenticator:
            network.requires_grad_(True)

    return _work(step)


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


def tick(data: str) -> Work:
    """`mnist_tick` with whole tensors, for machines where GPflow is absent."""
    inducing, batch_size, classes = 1000, 128, 10
    images, labels = _batch(data, batch_size)
    torch.set_default_device(DEVICE)
    side = images.shape[2] - 4
    grid = torch.cartesian_prod(torch.arange(side), torch.arange(side)).float()
    values = {
        "patches": torch.rand(inducing, 25),
        "locations": side * torch.rand(inducing, 2),
        "weights": torch.ones(side**2),
        "logs": torch.tensor([0.0, 0.0, math.log(3)]),
        "mean": torch.zeros(inducing, classes),
        "factor": torch.eye(inducing).repeat(classes, 1, 1),
    }
    optimizer = torch.optim.Adam([v.requires_grad_() for v in values.values()], 1e-3, fused=True)

    def squared_distances(a: Tensor, b: Tensor) -> Tensor:
        return a.square().sum(-1)[..., None] + b.square().sum(-1)[..., None, :] - 2 * a @ b.mT

    def step() -> None:
        variance, lengthscale, location_lengthscale = values["logs"].exp()

        def rbf(a: Tensor, b: Tensor) -> Tensor:
            return torch.exp(squared_distances(a / lengthscale, b / lengthscale) / -2)

        def matern(a: Tensor, b: Tensor) -> Tensor:
            r = (3 * squared_distances(a, b)).clamp(min=1e-12).sqrt() / location_lengthscale
            return variance * (1 + r) * torch.exp(-r)

        x = functional.unfold((images + 1) / 2, 5).mT
        z, places, w = values["patches"], values["locations"], values["weights"] / side**2
        kuu = rbf(z, z) * matern(places, places) + 1e-3 * torch.eye(inducing)
        kuf = (rbf(x, z) * (w[:, None] * matern(grid, places))).sum(1).T
        kff = (rbf(x, x) * (w[:, None] * w * matern(grid, grid))).sum((1, 2))
        a = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(kuu)[0], kuf, upper=False)
        mean, factor = values["mean"], values["factor"].tril()
        spread = (kff - a.square().sum(0) + (factor.mT @ a).square().sum(1)).T.sqrt()
        logits = a.T @ mean + spread * torch.randn(16, batch_size, classes)
        log_det = factor.diagonal(dim1=1, dim2=2).abs().log().sum()
        kl = (mean.square().sum() + factor.square().sum() - mean.numel()) / 2 - log_det
        loss = functional.cross_entropy(logits.flatten(0, 1), labels.repeat(16))
        _descend(optimizer, loss + kl / 60_000)

    return _work(step)


if __name__ == "__main__":
    serve(plain, gmcem, fast_gmcem, tick)
