"""What a few lines of scikit-learn or PyTorch score on the same rows. Their settings are chosen on validation rows."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from .tables import Row, frames_of, labels_of, mel_of

STRENGTHS = (0.001, 0.01, 0.1, 1.0)  # scikit-learn's C
MOUTH = slice(136, 192), slice(60, 132)  # in GRID's first speaker's frames of 224 x 224
Features = Callable[[Row], Tensor]


def mel_statistics(row: Row) -> Tensor:
    """Return each band's mean, deviation and change, and its mean in each quarter of the clip."""
    bands = mel_of(row).T
    quarters = F.adaptive_avg_pool1d(bands, 4).flatten()
    return torch.cat([bands.mean(1), bands.std(1), bands.diff().abs().mean(1), quarters])


def mouth_pixels(row: Row) -> Tensor:
    """Return four grey frames of the mouth, and how each differs from their mean."""
    frames = F.avg_pool2d(frames_of(row, 4)[:, :, *MOUTH].float().mean(1), 4)
    return torch.cat([frames, frames - frames.mean(0)]).flatten()


def picture_pixels(row: Row) -> Tensor:
    return F.adaptive_avg_pool2d(frames_of(row)[0].float().mean(0, keepdim=True), 8).flatten()


def logistic_regression(features: Features, train: list[Row], val: list[Row], test: list[Row]) -> float:
    """Return the test accuracy of the model, trained on `train` and `val`, whose strength is best on `val`."""
    x_train, x_val, x_test = (torch.stack([features(row) for row in rows]).numpy() for rows in (train, val, test))

    def accuracy(strength: float, x: np.ndarray, rows: list[Row], x_scored: np.ndarray, scored: list[Row]) -> float:
        model = make_pipeline(StandardScaler(), LogisticRegression(C=strength, max_iter=300))
        return float(model.fit(x, labels_of(rows)).score(x_scored, labels_of(scored)))

    best = max(STRENGTHS, key=lambda strength: accuracy(strength, x_train, train, x_val, val))
    return accuracy(best, np.concatenate([x_train, x_val]), train + val, x_test, test)


def ridge_recall(pixels: Tensor, rows: list[Row], test_pixels: Tensor, test_rows: list[Row]) -> float:
    """Return text-to-video recall at 10, by ridge regression from a clip's pixels to its words."""
    vectorizer = CountVectorizer(token_pattern=r"\w+")
    words = vectorizer.fit_transform(row["text"] for row in rows).toarray()
    model = RidgeCV(np.logspace(2, 8, 7)).fit(pixels.numpy(), words)
    guessed = F.normalize(torch.tensor(model.predict(test_pixels.numpy()) - words.mean(0)))
    asked = torch.tensor(vectorizer.transform(row["text"] for row in test_rows).toarray() - words.mean(0))
    scores = asked @ guessed.T
    return ((scores >= scores.diag()[:, None]).sum(1) <= 10).double().mean().item()


def _tower(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Dropout(0.3), nn.Linear(inputs, 128), nn.GELU(), nn.Dropout(0.3), nn.Linear(128, 32))


class TwoTowers:
    """Two small MLPs on log-Mel statistics and pixels, trained with InfoNCE on pairs without labels."""

    def __init__(self, rows: list[Row], seed: int, steps: int = 500) -> None:
        torch.manual_seed(seed)
        inputs = self._inputs(rows)
        self.scalers = [(x.mean(0), x.std(0) + 0.1 * x.std()) for x in inputs]
        self.towers = nn.ModuleList(_tower(x.shape[1]) for x in inputs)
        optimizer = torch.optim.AdamW(self.towers.parameters(), 1e-3)
        for _ in range(steps):
            batch = torch.randperm(len(rows))[:64]
            sounds, pictures = self._project([x[batch] for x in inputs])
            logits = 7 * sounds @ pictures.T
            targets = torch.arange(len(batch))
            optimizer.zero_grad()
            (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)).backward()
            optimizer.step()
        self.towers.eval()

    @torch.no_grad()
    def cosines(self, rows: list[Row]) -> Tensor:
        """Return [sounds, pictures]."""
        sounds, pictures = self._project(self._inputs(rows))
        return sounds @ pictures.T

    def _inputs(self, rows: list[Row]) -> list[Tensor]:
        return [torch.stack([features(row) for row in rows]) for features in (mel_statistics, picture_pixels)]

    def _project(self, inputs: list[Tensor]) -> list[Tensor]:
        parts = zip(self.towers, self.scalers, inputs, strict=True)
        return [F.normalize(tower((x - mean) / std)) for tower, (mean, std), x in parts]


def thresholded(scores: Tensor, truths: Tensor, val_scores: Tensor, val_truths: Tensor) -> float:
    """Return the accuracy of answering yes above the threshold that is best on the validation scores."""
    hits = ((val_scores >= val_scores[:, None]) == val_truths).sum(1)
    return ((scores >= val_scores[hits.argmax()]) == truths).double().mean().item()
