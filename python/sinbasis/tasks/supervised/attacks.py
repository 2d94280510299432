"""L∞ adversarial attacks on classifiers and regressors.

An attack takes `(network, x, y, epsilon)`, and returns inputs that differ from `x` by at most `epsilon` in
every element.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .predictor import compute_losses

Forward = Callable[[Tensor], Tensor]
Attack = Callable[[Forward, Tensor, Tensor, float], Tensor]
STEP_COUNT = 20  # of PGD and Carlini–Wagner


def _compute_margins(output: Tensor, target: Tensor) -> Tensor:
    """Return the largest wrong logit minus the true logit or, for regression, the mean squared error."""
    if target.is_floating_point():
        return compute_losses(output, target)
    return output.scatter(1, target[:, None], -torch.inf).amax(1) - output.gather(1, target[:, None])[:, 0]


class _WorstCaseTracker:
    """Keeps the input with the largest margin so far for each sample, starting with the clean input."""

    def __init__(self, network: Forward, x: Tensor, y: Tensor) -> None:
        self.network, self.y, self.worst_inputs = network, y, x
        self.max_margins = torch.full([len(x)], -torch.inf, device=x.device)
        self.update_worst_case(x)

    def update_worst_case(self, x: Tensor) -> Tensor:
        """Return `network(x)`, and keep the samples of `x` whose margin is the largest so far."""
        output = self.network(x)
        margins = _compute_margins(output.detach(), self.y)
        is_worse = (margins > self.max_margins).view(-1, *[1] * (x.ndim - 1))
        self.worst_inputs = torch.where(is_worse, x.detach(), self.worst_inputs)
        self.max_margins = self.max_margins.maximum(margins)
        return output


def _run_signed_gradient_ascent(
    network: Forward, x: Tensor, y: Tensor, epsilon: float, step_count: int, step_size: float
) -> Tensor:
    tracker, adversarial = _WorstCaseTracker(network, x, y), x.clone()
    for _ in range(step_count):
        output = tracker.update_worst_case(adversarial.requires_grad_())
        (grad_input,) = torch.autograd.grad(compute_losses(output, y).sum(), adversarial)
        adversarial = (adversarial.detach() + step_size * grad_input.sign()).clamp(x - epsilon, x + epsilon)
    tracker.update_worst_case(adversarial)
    return tracker.worst_inputs


def run_fgsm(network: Forward, x: Tensor, y: Tensor, epsilon: float) -> Tensor:
    """Run the fast gradient sign method: one step of size `epsilon`."""
    return _run_signed_gradient_ascent(network, x, y, epsilon, step_count=1, step_size=epsilon)


def run_pgd(network: Forward, x: Tensor, y: Tensor, epsilon: float) -> Tensor:
    """Run projected gradient descent from `x`, with steps that add up to `2.5 * epsilon`."""
    return _run_signed_gradient_ascent(
        network, x, y, epsilon, STEP_COUNT, step_size=2.5 * epsilon / STEP_COUNT
    )


def run_carlini_wagner(network: Forward, x: Tensor, y: Tensor, epsilon: float) -> Tensor:
    """Maximize the margin with Adam. The perturbation is `epsilon * tanh(w)`, so it needs no projection."""
    tracker, w = _WorstCaseTracker(network, x, y), torch.zeros_like(x, requires_grad=True)
    optimizer = torch.optim.Adam([w], lr=0.4, eps=1e-20, maximize=True)
    for _ in range(STEP_COUNT):
        output = tracker.update_worst_case(x + epsilon * w.tanh())
        (w.grad,) = torch.autograd.grad(_compute_margins(output, y).sum(), w)
        optimizer.step()
    tracker.update_worst_case(x + epsilon * w.detach().tanh())
    return tracker.worst_inputs


class _SquareInputAdapter(nn.Module):
    """Makes `network` accept square inputs, because the Square attack needs enough pixels on both axes.

    An image is padded to a square. A single row is padded and reshaped into one.
    """

    def __init__(self, network: Forward, height: int, width: int) -> None:
        super().__init__()
        self.network, self.height, self.width = network, height, width
        self.side_length = max(8, max(height, width) if height > 1 else math.isqrt(width) + 1)
        self.padded_size = (self.side_length, self.side_length) if height > 1 else (1, self.side_length**2)

    def to_square(self, x: Tensor) -> Tensor:
        padded_height, padded_width = self.padded_size
        padding = 0, padded_width - self.width, 0, padded_height - self.height
        return F.pad(x, padding, "replicate").reshape(*x.shape[:2], self.side_length, self.side_length)

    def from_square(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:2], *self.padded_size)[..., : self.height, : self.width]

    def forward(self, x: Tensor) -> Tensor:
        return self.network(self.from_square(x))


def run_autoattack(network: Forward, x: Tensor, y: Tensor, epsilon: float) -> Tensor:
    """Run the Adversarial Robustness Toolbox's AutoAttack: APGD on two losses, DeepFool and Square."""
    from art.attacks.evasion import AutoAttack
    from art.estimators.classification import PyTorchClassifier

    if x.ndim == 5:  # The toolbox takes images, so the slices of a volume are stacked.
        size = x.shape[2:4]
        stacked = run_autoattack(lambda rows: network(rows.unflatten(2, size)), x.flatten(2, 3), y, epsilon)
        return stacked.unflatten(2, size)
    class_count = network(x[:1]).shape[1]
    value_range = x.min().item() - epsilon, x.max().item() + epsilon
    adapter, device_type = _SquareInputAdapter(network, *x.shape[2:]), "gpu" if x.is_cuda else "cpu"
    x = adapter.to_square(x)
    classifier = PyTorchClassifier(
        adapter,
        nn.CrossEntropyLoss(),
        x.shape[1:],
        class_count,
        clip_values=value_range,
        device_type=device_type,
    )
    ensemble = AutoAttack(classifier, eps=epsilon, eps_step=epsilon / 4, batch_size=len(x))
    if class_count < 3:  # The difference-of-logits-ratio loss divides by the gap to the third-largest logit.
        ensemble.attacks = [
            attack
            for attack in ensemble.attacks
            if getattr(attack, "loss_type", "") != "difference_logits_ratio"
        ]
    for attack in ensemble.attacks:
        attack.verbose = False
    return adapter.from_square(torch.from_numpy(ensemble.generate(x.cpu().numpy(), y.cpu().numpy())).to(x))


DEFAULT_ATTACKS: dict[str, Attack] = {"fgsm": run_fgsm, "pgd": run_pgd, "carlini_wagner": run_carlini_wagner}
