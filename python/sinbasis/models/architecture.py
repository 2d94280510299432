"""The serializable description of a network."""

import dataclasses
from typing import Any, Self

LATEST_REVISION = 2


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that `build_network` needs to build a network. The field names are keys of config.json.

    Args:
        name: A value of `--model`, such as "sin-cnn" or "timm:resnet18".
        inputs: The shape of one input: (channels, height, width), or (channels, depth, height, width). A
            signal has height 1.
        outputs: The shape of one output: (class_count,), (value_count,) or (channels, *size).
        width: The number of output channels of the first block.
        depth: The number of blocks or layers. None selects the family's default.
        tunable: Whether the sine's A, B and φ, or the Fourier projections, are trainable.
        basis: The basis of the sine layers: "sin", "cos" or "identity".
        boundary: The boundary condition of the SONIC layers: "circular" or "zeros". None is the
            model's default.
        shifts: Whether the target is invariant to shifts along the last axis, as a spectrogram's class is to
            shifts in time. The head then averages over that axis.
        is_field: Whether the output has a value at each point of the input's grid. A field of one channel on
            a signal has the shape (width,).
        revision: The design of `sonic` and `fno`. From revision 2 they evaluate on a grid of any size. A run
            whose config.json has no revision has the first.

    Example:
        >>> architecture = Architecture("sin-cnn", inputs=(1, 128, 128), outputs=(10,))
        >>> architecture.family, architecture.block_count
        ('cnn', 4)
    """

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    width: int = 32
    depth: int | None = None
    tunable: bool = False
    basis: str = "sin"
    boundary: str | None = None
    shifts: bool = False
    is_field: bool = False
    revision: int = 1

    @property
    def family(self) -> str:
        """The name without its variant prefix: "cnn" for "sin-cnn", and "timm" for "timm:NAME"."""
        return self.name.split(":")[0].split("-")[-1]

    @property
    def rank(self) -> int:
        """The number of spatial axes: 1 for a signal, 2 for an image and 3 for a volume."""
        return 3 if len(self.inputs) == 4 else 1 if self.inputs[1] == 1 else 2

    @property
    def accepts_any_size(self) -> bool:
        """Whether the network computes one function of a continuous input on grids of all sizes."""
        return self.revision >= 2 and self.name in ("sonic", "fno")

    @property
    def has_vector_head(self) -> bool:
        """Whether the output is a linear function of a pooled feature map."""
        return len(self.outputs) == 1 and not (self.is_field and self.accepts_any_size)

    @property
    def is_operator(self) -> bool:
        """Whether the network maps a field to a field without pooling."""
        return self.accepts_any_size and not self.has_vector_head

    @property
    def block_count(self) -> int:
        """The number of blocks: `depth` if it is set.

        By default a pooling encoder has as many as halve the input to size 8 (16 if its height is 1), and at
        least 3. The other networks have 4.
        """
        if self.depth or self.is_operator or self.family not in ("cnn", "sonic", "hybrid", "capsule"):
            return self.depth or 4
        return max(3, (max(self.inputs[1:]) // (17 if self.rank == 1 else 9)).bit_length())

    @property
    def sine_options(self) -> dict[str, Any]:
        """The keyword arguments of the sine layers."""
        return {"tunable": self.tunable, "basis": self.basis}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Restore the "architecture" of config.json. A field whose key is absent takes its default."""
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
        }
        return cls(**values)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the given fields changed."""
        return dataclasses.replace(self, **changes)
