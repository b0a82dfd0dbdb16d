"""Separates the effects of settings from trials that each changed several of them.

A score is the sum of one effect for each setting, a little that they do together, and noise. Few
settings matter much, and which ones is not known. So this is a set of Gaussian processes that
differ in how much each setting matters, drawn by Gibbs sampling from what the scores allow.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from rocmtune.core.kernels.space import Space
from rocmtune.core.search.features import Floats
from rocmtune.core.session.records import Params

Positions = NDArray[np.intp]
"""Each row is a point, as the position of each of its values among that setting's choices."""

LITTLE_DOUBT, MUCH_DOUBT = 0.01, 0.7

_MODELS, _SWEEPS = 16, 20
_USUAL_GAIN = 0.03
_SIZES = np.geomspace(0.002, 0.5, 9)
"""A setting's size is the standard deviation of the log speed-up from changing it."""
_SIZE_FOR_A_GAIN = 2.0
_SPREAD_OF_LOG_SIZES = 1.1
_SIZES_OF_ANY_SETTING = np.array([[0.03], [0.07]])
"""If the space is wrong about what matters, all settings have about one of these sizes."""
_WEIGHT_OF_A_WRONG_PRIOR = 0.3
# A change is expected to lose up to half its size if less than this gain is expected of it, since
# a server's defaults are usually sound, and to gain up to as much if more is.
_GAIN_OF_AN_EVEN_CHANCE, _MOST_LEANING = 0.05, 0.5
_NOISES, _JOINT_SIZES = (0.005, 0.012, 0.025, 0.06), (0.01, 0.035, 0.12)
_LEAST_SHARE_IN_JOINT_EFFECTS, _MOST_SHARE_IN_JOINT_EFFECTS = 0.05, 0.4


class AdditiveModel:
    """This model predicts scores, which are logarithms. Its first known point is the baseline.

    `doubt` is the chance, before any score, that the space is wrong about which settings matter.
    """

    def __init__(
        self, space: Space, known: Sequence[Params], scores: Floats, doubt: float, seed: int
    ) -> None:
        from scipy.linalg import block_diag

        self._choices = space.choices
        gains = np.array([space.importance.get(name, _USUAL_GAIN) for name in space.choices])
        kinds = [tuple(isinstance(v, str | bool) for v in each) for each in space.choices.values()]
        self._offsets = np.cumsum([0, *map(len, kinds)])[:-1]
        self._basis = block_diag(*[_basis_of(each) for each in kinds])
        self._owners = np.repeat(np.arange(len(kinds)), [len(each) - 1 for each in kinds])
        shares = (_MOST_SHARE_IN_JOINT_EFFECTS * (gains / _USUAL_GAIN) ** 2).clip(
            _LEAST_SHARE_IN_JOINT_EFFECTS, _MOST_SHARE_IN_JOINT_EFFECTS
        )
        self._log_likeness = block_diag(
            *[np.log1p(s * (_likeness_of(k) - 1)) for s, k in zip(shares, kinds, strict=True)]
        )
        self.known = self.positions(known)
        self._known, self._level = self._marks(self.known), float(scores[0])
        self._features, centred = self._features_of(self._known), scores - self._level

        leanings = _MOST_LEANING * (np.log2(_GAIN_OF_AN_EVEN_CHANCE / gains) / 2).clip(-1, 1)
        self._leaning = leanings[self._owners] * (np.linalg.pinv(self._basis) @ self._known[0])

        grid = np.array([(noise, joint) for noise in _NOISES for joint in _JOINT_SIZES]) ** 2
        together = self._together(self._known, self._known)
        rests = grid[:, 0, None, None] * np.eye(len(known)) + grid[:, 1, None, None] * together
        self._variances, rest = self._draw(gains, doubt, centred, rests, seed)
        self._joint = grid[rest, 1, None, None]
        self._loadings = self._variances[:, :, None] * self._features.T
        self._inverses = np.linalg.inv(self._features @ self._loadings + rests[rest])
        self._means = self._means_of(self._variances)
        self._pulls = self._inverses @ (centred - self._means @ self._features.T)[:, :, None]

    def positions(self, points: Sequence[Params]) -> Positions:
        choices = self._choices.items()
        return np.array([[each.index(p[name]) for name, each in choices] for p in points], np.intp)

    def predict(self, points: Positions) -> tuple[Floats, Floats]:
        """Returns the scores' means and standard deviations, with a row for each model."""
        marks = self._marks(points)
        means, sds = self._moments(self._features_of(marks), self._together(marks, self._known), 1)
        return self._level + means, sds

    def gains(self, points: Positions, others: Positions) -> tuple[Floats, Floats]:
        """Returns the same for what each point gains over its counterpart among the others."""
        ours, theirs = self._marks(points), self._marks(others)
        return self._moments(
            self._features_of(ours) - self._features_of(theirs),
            self._together(ours, self._known) - self._together(theirs, self._known),
            2 - 2 * np.exp(((ours @ self._log_likeness) * theirs).sum(axis=1)),
        )

    def _moments(
        self, features: Floats, together: Floats, own: Floats | float
    ) -> tuple[Floats, Floats]:
        between = features @ self._loadings + self._joint * together
        before = self._variances @ np.square(features).T + self._joint[:, 0] * own
        variances = before - ((between @ self._inverses) * between).sum(axis=2)
        means = self._means @ features.T + (between @ self._pulls)[:, :, 0]
        return means, np.sqrt(variances.clip(min=1e-10))

    def _means_of(self, variances: Floats) -> Floats:
        """Returns the features' weights before any score. The last keeps the baseline's at 0."""
        means = self._leaning * np.sqrt(variances[:, :-1])
        return np.column_stack([means, -means @ self._features[0, :-1]])

    def _draw(
        self, gains: Floats, doubt: float, scores: Floats, rests: Floats, seed: int
    ) -> tuple[Floats, Positions]:
        """Returns each model's variances of the features, and its choice among `rests`.

        Those are the covariances that the part which is not additive may have.
        """
        generator, features = np.random.default_rng(seed), self._features

        def pick(log_chances: Floats) -> Positions:
            noisy = log_chances + generator.gumbel(size=log_chances.shape)
            return np.asarray(noisy.argmax(axis=-1), np.intp)

        def variances_of(squares: Floats) -> Floats:
            return np.column_stack([squares[:, self._owners], np.ones(len(squares))])

        trusted = _SIZE_FOR_A_GAIN * gains
        excess = (trusted / _SIZES_OF_ANY_SETTING).clip(min=1) ** _WEIGHT_OF_A_WRONG_PRIOR
        centres = np.log([trusted, *(_SIZES_OF_ANY_SETTING * excess)])
        priors = -np.square((np.log(_SIZES) - centres[:, :, None]) / _SPREAD_OF_LOG_SIZES) / 2
        priors -= np.logaddexp.reduce(priors, axis=2, keepdims=True)
        beliefs = np.log([1 - doubt, doubt / 2, doubt / 2])

        # A chain would seldom move every size at once, so each starts from a belief that fits.
        typical = variances_of(np.exp(priors) @ _SIZES**2)
        whole = ((features * typical[:, None]) @ features.T)[:, None] + rests
        misfit = np.linalg.solve(whole, scores[:, None])[..., 0] @ scores
        fits = beliefs[:, None] - (misfit + np.linalg.slogdet(whole)[1]) / 2
        belief, rest = np.divmod(pick(np.tile(fits.ravel(), (_MODELS, 1))), len(rests))
        variances = typical[belief]

        whiteners = np.linalg.inv(np.linalg.cholesky(rests))
        volumes = np.log(whiteners.diagonal(axis1=1, axis2=2)).sum(axis=1)
        xs, ys = whiteners @ features, whiteners @ scores
        grams, eye = xs.transpose(0, 2, 1) @ xs, np.eye(features.shape[1])
        members = (self._owners[:, None] == np.arange(len(gains))).astype(float)
        for _ in range(_SWEEPS):
            # Solving for perturbed scores and a perturbed prior draws from the posterior.
            shaken = ys[rest] + generator.normal(size=(_MODELS, len(scores)))
            pull = (shaken[:, None] @ xs[rest])[:, 0]
            pull += generator.normal(size=variances.shape) / np.sqrt(variances)
            pull += self._means_of(variances) / variances
            precisions = grams[rest] + eye / variances[:, None]
            weights = np.linalg.solve(precisions, pull[..., None])[..., 0]
            squares = (np.square(weights[:, :-1]) @ members)[:, :, None]
            likely = -squares / (2 * _SIZES**2) - members.sum(axis=0)[:, None] * np.log(_SIZES)
            likely += (weights[:, :-1] * self._leaning @ members)[:, :, None] / _SIZES
            variances = variances_of(_SIZES[pick(priors[belief] + likely)] ** 2)
            rest = pick(volumes - np.square(ys[..., None] - xs @ weights.T).sum(axis=1).T / 2)
        return variances, rest

    def _marks(self, points: Positions) -> Floats:
        """Returns a column for each setting's every value, with 1 for the points that have it."""
        marks = np.zeros((len(points), len(self._basis)))
        np.put_along_axis(marks, points + self._offsets, 1.0, axis=1)
        return marks

    def _features_of(self, marks: Floats) -> Floats:
        return np.column_stack([marks @ self._basis, np.ones(len(marks))])

    def _together(self, first: Floats, second: Floats) -> Floats:
        return np.asarray(np.exp(first @ self._log_likeness @ second.T))


@cache
def _likeness_of(are_words: tuple[bool, ...]) -> Floats:
    """Returns the correlation of the effects of a setting's values. Near numbers are alike."""
    places, is_word = np.linspace(0, 1, len(are_words)), np.array(are_words)
    steps = abs(places[:, None] - places)
    return np.where(is_word[:, None] | is_word, steps == 0, np.exp(-3 * steps**1.5))


@cache
def _basis_of(are_words: tuple[bool, ...]) -> Floats:
    """Returns the features of a setting's values, in which two unlike ones are 1 apart."""
    centring = np.eye(len(are_words)) - 1 / len(are_words)
    variances, vectors = np.linalg.eigh(centring @ _likeness_of(are_words) @ centring)
    return np.asarray(vectors[:, 1:] * np.sqrt(variances[1:] / 2))
