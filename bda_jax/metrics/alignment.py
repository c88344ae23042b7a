"""How alike two pictures are, whatever their pose and exposure: in outline, and in detail."""

from functools import cache, lru_cache

import numpy as np
import scipy
from jaxtyping import Float, Int, UInt8

from bda_jax.nets.token_features import pooling_matrix

Planes = Float[np.ndarray, "B S S"]

SIDE = 32
"""A thumbnail's, unless the image is smaller."""
LAG = 2
"""Pixels between the two ends of a difference, in `agreement`."""

_ANTIALIASING = 0.7
"""The deviation of the blur before shrinking, in a thumbnail's pixels."""
_HIGHEST_WAVENUMBER = 11
"""In radians for each radius, which is 3.5 cycles across the image."""
_WHITENING = 0.4
_ANGLES = 24
_SHIFT = 0.06
_POSE_PENALTY = 1.4
"""A factor on the distance. The best of many poses is nearer by chance than a single pose."""
_SCALES, _STEPS, _STEP_SIZE = (1.5, 0.7), 3, 1.3
_INNER_RADIUS = 0.42
"""Alignment ignores what lies further from the centre, such as a turned picture's black corners."""
_FLAT = 0.01
_SAME_OUTLINE, _MOST_LEFT_OUT = 0.003, 0.97


def thumbnails(images: UInt8[np.ndarray, "B H W C"]) -> Planes:
    """Average the images down to grey squares, so that a quarter turn keeps the shape."""
    _, height, width, channels = images.shape
    down, across = (_shrinking(length, min(height, width, SIDE)) for length in (height, width))
    across = across.repeat(channels, axis=1).T / channels
    return down @ (images.reshape(len(images), height, -1).astype(np.float32) @ across)


class Outlines:
    """The thumbnails' lowest frequencies on their inscribed disc, which a turn maps linearly.

    They are partly whitened by the set's own spectrum, and have unit length.

    Attributes:
        keys: The frequencies' amplitudes, which no turn or mirror changes.
    """

    def __init__(self, spectra: Float[np.ndarray, "N D"], side: int) -> None:
        amplitudes = np.hypot(spectra[:, 0::2], spectra[:, 1::2])
        scales = (np.sqrt(np.mean(amplitudes**2, axis=0)) + 1e-3) ** -_WHITENING
        self.keys = _unit(amplitudes * scales)
        scales = scales.repeat(2)
        self._vectors = _unit(spectra * scales)
        self._maps = _pose_maps(side) * scales / scales[:, None]

    def distances(self, rows: Int[np.ndarray, " B"]) -> Float[np.ndarray, "B B"]:
        """Return 1 less the cosine of each pair, in its best pose."""
        own = self._vectors[rows]
        upright = own @ own.T
        best = upright.copy()
        for posed in _unit(own @ self._maps[1:]):
            np.maximum(best, posed @ own.T, out=best)
        return np.minimum(1 - upright, _POSE_PENALTY * (1 - np.maximum(best, best.T)))

    def best_poses(
        self, fixed: Int[np.ndarray, " B"], moving: Int[np.ndarray, " B"]
    ) -> tuple[Float[np.ndarray, "B 2 3"], Float[np.ndarray, " B"]]:
        """Return the affine map under which each moving row is nearest, and that distance."""
        distances = 1 - np.vecdot(_unit(self._vectors[moving] @ self._maps), self._vectors[fixed])
        distances[1:] *= _POSE_PENALTY
        return _poses()[distances.argmin(axis=0)], distances.min(axis=0)


def spectra(planes: Planes) -> Float[np.ndarray, "B D"]:
    """Project the thumbnails on the disc's lowest standing waves, for `Outlines`."""
    return planes.reshape(len(planes), -1) @ _basis(planes.shape[1])


def aligned(fixed: Planes, moving: Planes, poses: Float[np.ndarray, "B 2 3"]) -> Planes:
    """Warp `moving` by the affine map that best fits `fixed`, with NaN where it has no pixel.

    The map starts at `poses`, and takes Lucas-Kanade steps from coarse to fine.
    """
    count, side, _ = fixed.shape
    grid, affine = _grid(side), poses.copy()
    is_even = (np.indices((side, side)) % 2 == 0).all(axis=0).ravel()
    chosen = np.flatnonzero(is_even & (np.hypot(*grid[:2]) < _INNER_RADIUS))
    points = grid[:, chosen]
    for scale in _SCALES:
        target, source = _band(fixed, scale).reshape(count, -1), _band(moving, scale)
        slopes = np.stack([target[:, chosen + n] - target[:, chosen - n] for n in (side, 1)], 1)
        jacobian = (side / 2 * slopes[:, :, None] * points).reshape(count, 6, -1)
        solver = np.linalg.inv(jacobian @ jacobian.mT + 10 * np.eye(6, dtype=np.float32)) @ jacobian
        for _ in range(_STEPS):
            error = np.nan_to_num(_sampled(source, affine @ points) - target[:, chosen])
            step = (solver @ error[..., None]).reshape(count, 2, 3)
            affine -= _STEP_SIZE * poses[:, :, :2] @ step
    return _sampled(moving, affine @ grid).reshape(fixed.shape)


def agreement(a: Planes, b: Planes, distances: Float[np.ndarray, " B"]) -> Float[np.ndarray, " B"]:
    """Return arcsin of the mean product of the signs of the mixed differences, d^2 / dx dy.

    Signs give a strong edge no more weight than faint texture, and bars and stripes have none. A
    flat place counts as 0, so that two digits or plain shapes never share much. It is left out if
    the outlines' `distances` say that the two coincide, as a drawing and its JPEG do. The arcsine
    gives a high mean the same standard error as a low one.
    """
    a, b = (planes[:, LAG:] - planes[:, :-LAG] for planes in (a, b))
    a, b = ((planes[..., LAG:] - planes[..., :-LAG]).reshape(len(planes), -1) for planes in (a, b))
    is_cast = (abs(a) > _FLAT) & (abs(b) > _FLAT)
    cast, total = np.count_nonzero(is_cast, axis=1), a.shape[1]
    agreeing = np.count_nonzero(is_cast & (a * b > 0), axis=1)
    left_out = _MOST_LEFT_OUT * (total - cast) * np.exp(-distances.clip(0) / _SAME_OUTLINE)
    return np.arcsin((2 * agreeing - cast) / (total - left_out))


def _unit(vectors: Float[np.ndarray, "*A D"]) -> Float[np.ndarray, "*A D"]:
    return vectors / np.sqrt(np.vecdot(vectors, vectors) + 1e-12)[..., None]


@lru_cache(maxsize=8)
def _shrinking(length: int, side: int) -> Float[np.ndarray, "side length"]:
    """Return the matrix that blurs and averages. Aliased lines would agree only at equal shifts."""
    pooling = pooling_matrix(length, side)
    if length == side:
        return pooling
    deviation = _ANTIALIASING * np.sqrt((length / side) ** 2 - 1)
    return scipy.ndimage.gaussian_filter1d(pooling, deviation, axis=1)


@cache
def _grid(side: int) -> Float[np.ndarray, "3 _"]:
    """Return each pixel's y and x, from -1/2 to 1/2, and a 1 for affine maps."""
    y, x = (np.indices((side, side)).reshape(2, -1) + 0.5) / side - 0.5
    return np.stack([y, x, np.ones_like(x)], dtype=np.float32)


@cache
def _poses() -> Float[np.ndarray, "_ 2 3"]:
    """Return affine maps: the identity, every turn with and without a mirror, and small shifts."""
    angles = 2 * np.pi * np.arange(_ANGLES) / _ANGLES
    waves = list(zip(np.cos(angles), np.sin(angles), strict=True))
    turns = [[[c, s, 0], [-flip * s, flip * c, 0]] for flip in (1, -1) for c, s in waves]
    shifts = [[[1, 0, _SHIFT * s], [0, 1, _SHIFT * c]] for c, s in waves[:: _ANGLES // 8]]
    return np.array(turns + shifts, np.float32)


@cache
def _basis(side: int) -> Float[np.ndarray, "_ D"]:
    """Return the waves J_m(k r) cos(m t) and J_m(k r) sin(m t) in turn, less their means."""
    y, x, _ = _grid(side)
    radius, angle = 2 * np.hypot(y, x), np.arctan2(y, x)
    columns, is_inside = [], radius < 1
    for order in range(_HIGHEST_WAVENUMBER):
        wavenumbers = scipy.special.jnp_zeros(order, _HIGHEST_WAVENUMBER)
        for wavenumber in wavenumbers[wavenumbers < _HIGHEST_WAVENUMBER]:
            wave = scipy.special.jv(order, wavenumber * radius) * np.exp(1j * order * angle)
            wave = np.where(is_inside, wave - wave[is_inside].mean(), 0)
            columns += [wave.real, wave.imag]
    return _unit(np.array(columns)).T.astype(np.float32)


@cache
def _pose_maps(side: int) -> Float[np.ndarray, "_ D D"]:
    """Return the matrix that takes a picture's spectrum to the posed picture's, for each pose."""
    waves = _basis(side).T.reshape(-1, side, side)
    maps = []
    for pose in _poses():
        points = np.broadcast_to(pose @ _grid(side), (len(waves), 2, side**2))
        maps.append(np.nan_to_num(_sampled(waves, points)) @ _basis(side))
    return np.stack(maps)


@cache
def _blur(side: int, scale: float) -> Float[np.ndarray, "S S"]:
    identity = np.eye(side, dtype=np.float32)
    return scipy.ndimage.gaussian_filter1d(identity, scale * side / SIDE, axis=0)


def _blurred(planes: Planes, scale: float) -> Planes:
    blur = _blur(planes.shape[1], scale)
    return blur @ planes @ blur.T.copy()


def _band(planes: Planes, scale: float) -> Planes:
    """Divide one band of frequencies by its local contrast, so that exposure does not matter."""
    band = _blurred(planes, scale) - _blurred(planes, 2.7 * scale)
    return band / np.sqrt(_blurred(band**2, 3 * scale) + 0.1)


def _sampled(planes: Planes, points: Float[np.ndarray, "B 2 P"]) -> Float[np.ndarray, "B P"]:
    """Interpolate bilinearly at points from -1/2 to 1/2, with NaN outside."""
    count, side, _ = planes.shape
    y, x = (((points[:, axis] + 0.5) * side - 0.5).clip(0, side - 1.001) for axis in (0, 1))
    top, left, flat = np.floor(y), np.floor(x), planes.ravel()
    corner = (top * side + left).astype(int) + side**2 * np.arange(count)[:, None]
    upper, lower = (flat[n] + (x - left) * (flat[n + 1] - flat[n]) for n in (corner, corner + side))
    return np.where((abs(points) < 0.5).all(axis=1), upper + (y - top) * (lower - upper), np.nan)
