"""Phase retrieval from streaking traces: the error on clean and on perturbed traces."""

from ... import data
from ...config import Config
from ...tasks.supervised import attacks, perturbations
from ...tasks.supervised.metrics import compute_metrics
from ...tasks.supervised.task import SupervisedTask
from ..fitting import Scores, fit_supervised_task

PERTURBATION_LEVELS: dict[str, list[float]] = {
    "noise": [0.2, 0.5],
    "shift": [0.1],
    "rescale": [0.5, 1.5, 2],
    "pgd": [0.01],
}


def run_trial(config: Config, disturbed: int, attacked: int, start: str | None = None) -> Scores:
    """Train a regressor, and measure the phase's MSE over its variance at each perturbation level.

    Args:
        disturbed: The number of test samples for each perturbation other than PGD.
        attacked: The number of test samples for PGD.
        start: The scheme of `reinitialize_weights`, if any.
    """
    task = SupervisedTask(config, data.load_dataset(config))
    model, scores = fit_supervised_task(task, initialization=start)
    test_split = task.splits["test"]
    scores["clean"] = compute_metrics(model, test_split)["mse_over_variance"]
    available_perturbations = perturbations.build_perturbations(model, {"pgd": attacks.run_pgd})
    for name, (_, make_perturbation) in available_perturbations.items():
        for level in PERTURBATION_LEVELS[name]:
            samples = test_split.subsample_evenly(attacked if name == "pgd" else disturbed)
            metrics = compute_metrics(model, samples, make_perturbation(level))
            scores[f"{name} {level}"] = metrics["mse_over_variance"]
    return scores
