"""The SONIC paper's two tasks on colored shapes. Color, size and rotation are independent of the class."""

import math

import numpy as np
from PIL import Image, ImageDraw

CLASS_NAMES = ("circle", "triangle", "square", "cross", "star")
IMAGE_SIZE = 64
NOISE_STD = 0.2


def _make_polygon(*radii: float, vertex_count: int) -> np.ndarray:
    """Return complex vertices at evenly spaced angles, cycling through `radii`."""
    return np.resize(radii, vertex_count) * np.exp(2j * math.pi * np.arange(vertex_count) / vertex_count)


_POLYGONS = (
    _make_polygon(0.85, vertex_count=32),
    _make_polygon(1.1, vertex_count=3),
    _make_polygon(1, vertex_count=4),
    np.outer(_make_polygon(1, vertex_count=4), [1 - 0.3j, 1 + 0.3j, 0.3 + 0.3j]).ravel(),
    _make_polygon(1.1, 0.5, vertex_count=10),
)


class _Canvas:
    """Shapes on a black background, and their mask. Coordinates are complex: column + i · row."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE))
        self.mask = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE))

    def add_shape(self, class_index: int, center: complex, radius: float, rotate: bool = True) -> None:
        rotation = np.exp(2j * math.pi * self.rng.random() * rotate)
        vertices = center + radius * _POLYGONS[class_index] * rotation
        points = [(round(vertex.real), round(vertex.imag)) for vertex in vertices]
        color = self.rng.permutation([self.rng.integers(low, 256) for low in (160, 0, 0)])
        ImageDraw.Draw(self.image).polygon(points, tuple(color.tolist()))
        ImageDraw.Draw(self.mask).polygon(points, class_index + 1)

    def render_image(self, noise_std: float) -> np.ndarray:
        clean_image = np.moveaxis(np.asarray(self.image), -1, 0) / 255
        return (clean_image + self.rng.normal(0, noise_std, clean_image.shape)).astype(np.float32)


def draw_synthshape(index: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw up to five disjoint shapes. Return the image (3, 64, 64) and its mask, where 0 is background."""
    rng = np.random.default_rng([0, index])
    canvas, placed_shapes = _Canvas(rng), list[tuple[complex, float]]()
    for radius in rng.uniform(7, 11, 20):
        center = complex(*rng.uniform(radius, IMAGE_SIZE - radius, 2))
        if len(placed_shapes) < 5 and all(
            abs(center - other_center) > 1.1 * (radius + other_radius)
            for other_center, other_radius in placed_shapes
        ):
            placed_shapes.append((center, radius))
            canvas.add_shape(int(rng.integers(len(CLASS_NAMES))), center, radius)
    return canvas.render_image(NOISE_STD), np.asarray(canvas.mask)


def sample_corner_classes(rng: np.random.Generator, has_match: bool) -> np.ndarray:
    """Sample the class indices of the four corner shapes: all distinct or, with `has_match`, two equal."""
    class_indices = rng.permutation(len(CLASS_NAMES))[:4]
    if has_match:
        class_indices[0] = class_indices[1]
    return rng.permutation(class_indices)


def draw_halligalli(index: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw four corner shapes and six small distractors. Two corner shapes match if `index` is odd.

    Returns the image (3, 64, 64) and the class indices of the corner shapes (4,).
    """
    rng = np.random.default_rng([1, index])
    canvas = _Canvas(rng)
    for _ in range(6):  # Distractors lie in a horizontal or a vertical band through the center.
        longitudinal, lateral = rng.uniform(4, IMAGE_SIZE - 4), rng.uniform(25, IMAGE_SIZE - 25)
        center = complex(longitudinal, lateral) if rng.random() < 0.5 else complex(lateral, longitudinal)
        canvas.add_shape(int(rng.integers(len(CLASS_NAMES))), center, rng.uniform(2, 4))
    class_indices = sample_corner_classes(rng, has_match=index % 2 == 1)
    for class_index, corner in zip(class_indices.tolist(), (0, 1, 1j, 1 + 1j), strict=True):
        center = 11 + 11j + (IMAGE_SIZE - 23) * corner + complex(*rng.uniform(-2, 2, 2))
        canvas.add_shape(class_index, center, radius=8, rotate=False)
    return canvas.render_image(NOISE_STD / 2), class_indices
