"""Reads the description of a streaking experiment: from a YAML file, from Python, or from config.json."""

import difflib
import functools
import os
import re
import statistics
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import InputError
from ..config import make_integer_parser, parse_options, read_yaml_mapping
from ..streaking.experiment import DEFAULT_BANDWIDTH, DEFAULT_MAX_DISPERSION, Experiment, Range
from ..streaking.spectrum import Spectrum
from . import readers
from .sample import ReadOptions

EV_NANOMETERS = 1239.841984  # a photon's energy times its wavelength
GASES = {  # the symbol, and the first ionization potential in eV
    "helium": ("he", 24.587),
    "neon": ("ne", 21.565),
    "argon": ("ar", 15.760),
    "krypton": ("kr", 14.000),
    "xenon": ("xe", 12.130),
}
_SPECTRUM_READ_OPTIONS = ("key", "axes", "skip_lines", "decimal")
_QUANTITY_PATTERN = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*([^\d\s.,].*)?")

# Each unit's size as a power of ten of the first, which is the unit of a bare number.
_ENERGY_UNITS = {"eV": 0, "meV": -3, "keV": 3}
_TIME_UNITS = {"fs": 0, "as": -3, "ps": 3}
_LENGTH_UNITS = {"μm": 0, "um": 0, "nm": -3}
_INTENSITY_UNITS = {"W/cm^2": 0, "GW/cm^2": 9, "TW/cm^2": 12, "W/m^2": -4}


def _normalize_unit(unit: str) -> str:
    return re.sub(r"[\s^]", "", unit).lower()


class Quantity(NamedTuple):
    """The units of a key, and its plausible values in the first unit."""

    units: Mapping[str, int]
    minimum: float
    maximum: float

    def _split_unit(self, value: Any) -> tuple[float, str | None]:
        text = unicodedata.normalize("NFKC", str(value)).replace("−", "-").strip()
        text = re.sub(r"\s*[×x*·]\s*10\^?(?=[+-]?\d)", "e", text)  # 2×10¹¹ is 2×1011 after normalization.
        if not (match := _QUANTITY_PATTERN.fullmatch(text)):
            hint = "; the decimal mark is a point, and a range is [LOW, HIGH]" if "," in text else ""
            raise InputError(f"must be a number, such as 1.5 or 2e11; got {value!r}{hint}")
        return float(match[1]), match[2]

    def parse_number(self, value: Any, default_unit: str | None = None) -> float:
        """Parse a number with an optional unit."""
        number, unit = self._split_unit(value)
        base_unit = next(iter(self.units))
        unit = unit or default_unit or base_unit
        exponents = {_normalize_unit(name): exponent for name, exponent in self.units.items()}
        if (exponent := exponents.get(_normalize_unit(unit))) is None:
            raise InputError(f"has the unit {unit!r} in {value!r}; expected {' or '.join(self.units)}")
        if self.minimum <= (converted := self._scale(number, exponent)) <= self.maximum:
            return converted
        suggestions = [
            f"`{number:g} {name}`"
            for name, exponent in self.units.items()
            if self.minimum <= self._scale(number, exponent) <= self.maximum
        ]
        hint = f". If it has another unit, write it, as in {suggestions[0]}" if suggestions else ""
        raise InputError(
            f"must be from {self.minimum:g} to {self.maximum:g} {base_unit}; got {number:g} {unit}{hint}"
        )

    @staticmethod
    def _scale(number: float, exponent: int) -> float:
        """Scale without a rounding error, so that `1680 nm` equals `1.68 um`."""
        return float(f"{number * 10.0**exponent:.15g}") if exponent else number

    def parse_range(self, value: Any) -> Range:
        """Parse [LOW, HIGH], or one number for both. A unit after HIGH also applies to a bare LOW."""
        bounds = value if isinstance(value, list | tuple) else [value, value]
        if len(bounds) != 2:
            raise InputError(f"must be [LOW, HIGH], with a point as the decimal mark; got {value!r}")
        low, high = (self.parse_number(bound, self._split_unit(bounds[1])[1]) for bound in bounds)
        if low > high:
            raise InputError(f"must be [LOW, HIGH], in ascending order; got {value!r}")
        return low, high

    def parse_axis_range(self, value: Any) -> Range:
        """Parse [LOW, HIGH] with distinct bounds."""
        low, high = self.parse_range(value)
        if low == high:
            raise InputError(f"must be [LOW, HIGH], with LOW below HIGH; got {value!r}")
        return low, high


def _parse_gas(value: Any) -> float:
    for name, (symbol, ionization_potential) in GASES.items():
        if str(value).lower() in (name, symbol):
            return ionization_potential
    raise InputError(f"must be one of {', '.join(GASES)}; got {value!r}. Or set ionization_potential")


def _parse_max_dispersion(value: Any) -> tuple[float, ...]:
    if not (isinstance(value, list | tuple) and len(value) == len(DEFAULT_MAX_DISPERSION)):
        raise InputError(f"must be a list of four limits, for the orders 2 to 5; got {value!r}")
    limits = tuple(
        Quantity({f"fs^{order}": 0, f"as^{order}": -3 * order}, 0, 1e15).parse_number(limit)
        for order, limit in enumerate(value, 2)
    )
    if not any(limits):
        raise InputError("must have a limit above 0, or every simulated pulse has the same phase")
    return limits


def _normalize_keys(mapping: Mapping[str, Any], known_names: Collection[str]) -> dict[str, Any]:
    """Return the values that are not None. A name may use any case, and `-` or a space for `_`."""
    values = {}
    for raw_name, value in mapping.items():
        name = re.sub("[- ]", "_", str(raw_name).lower()).replace("ionisation", "ionization")
        if name not in known_names:
            (closest_name,) = difflib.get_close_matches(name, known_names, n=1, cutoff=0)
            raise InputError(f"has the unknown key {raw_name!r}; the closest match is {closest_name}")
        if name in values:
            raise InputError(f"sets {name} twice")
        values[name] = value
    return {name: value for name, value in values.items() if value is not None}


def _read_spectrum_file(options: dict[str, Any], directory: Path) -> tuple[np.ndarray, np.ndarray]:
    path = directory / os.path.expanduser(str(options["file"]))
    if not path.is_file():
        raise InputError(f"names {path}, which is not a file")
    try:
        read_options = parse_options({name: options.get(name) for name in _SPECTRUM_READ_OPTIONS})
        sample = readers.read_sample(path, ReadOptions(**read_options))
    except InputError as error:
        message = re.sub(r"--(key|axes|skip-lines|decimal)\b", r"the xuv_spectrum key \1", str(error))
        raise InputError(f"is invalid: {message}") from None
    if sample.metadata.kind != "spectrum" or (axis := sample.axes[1]) is None:
        raise InputError(f"names {path}, which must have two columns: photon energy and intensity")
    return axis, sample.values.ravel().astype(np.float64)


def _parse_spectrum(value: Any, directory: Path) -> Spectrum:
    """Parse a path, a mapping with "file" and its read options, or one with "energies" and "intensities"."""
    options = _normalize_keys(
        value if isinstance(value, Mapping) else {"file": value},
        ["file", "unit", *_SPECTRUM_READ_OPTIONS, *Spectrum._fields],
    )
    if options.keys() == set(Spectrum._fields):
        try:
            axis, intensities = (np.array(options[name], np.float64).ravel() for name in Spectrum._fields)
        except (TypeError, ValueError):
            raise InputError("must have lists of numbers as energies and intensities") from None
    elif "file" in options and options.keys().isdisjoint(Spectrum._fields):
        axis, intensities = _read_spectrum_file(options, directory)
    else:
        raise InputError("must have either the key file, or only the keys energies and intensities")
    if (unit := str(options.get("unit", "eV")).lower()) not in ("ev", "nm"):
        raise InputError(f"must have the unit eV or nm; got {options['unit']!r}")
    if unit == "nm" and axis[0] > 0:  # The intensity per nm becomes an intensity per eV.
        axis, intensities = EV_NANOMETERS / axis[::-1], (intensities * axis**2)[::-1]
    return Spectrum.from_measurement(axis, intensities)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "energy_range": Quantity(_ENERGY_UNITS, 0, 5000).parse_axis_range,
    "energy_points": make_integer_parser(4, 1024),
    "energy_resolution": Quantity(_ENERGY_UNITS, 0, 100).parse_number,
    "delay_range": Quantity(_TIME_UNITS, -1000, 1000).parse_axis_range,
    "delay_points": make_integer_parser(4, 1024),
    "delay_offset": Quantity(_TIME_UNITS, -1000, 1000).parse_range,
    "gas": _parse_gas,
    "ionization_potential": Quantity({"eV": 0}, 2, 2000).parse_number,
    "infrared_wavelength": Quantity(_LENGTH_UNITS, 0.2, 20).parse_range,
    "infrared_intensity": Quantity(_INTENSITY_UNITS, 1e8, 1e14).parse_range,
    "infrared_duration": Quantity(_TIME_UNITS, 1, 1000).parse_range,
    "xuv_center": Quantity(_ENERGY_UNITS, 5, 5000).parse_range,
    "xuv_bandwidth": Quantity(_ENERGY_UNITS, 0.5, 1000).parse_range,
    "max_dispersion": _parse_max_dispersion,
    "peak_counts": Quantity({"counts": 0}, 1, 1e6).parse_range,
}


def _parse_experiment(mapping: Mapping[str, Any], directory: Path) -> Experiment:
    parsers = _PARSERS | {"xuv_spectrum": functools.partial(_parse_spectrum, directory=directory)}
    try:
        values = _normalize_keys(mapping, parsers)
    except InputError as error:
        raise InputError(f"the experiment {error}") from None
    for first, second in (
        ("gas", "ionization_potential"),
        ("xuv_spectrum", "xuv_center"),
        ("xuv_spectrum", "xuv_bandwidth"),
    ):
        if first in values and second in values:
            raise InputError(f"{first} determines {second}; set only one of them")
    fields: dict[str, Any] = {}
    for name, value in values.items():
        try:
            fields["ionization_potential" if name == "gas" else name] = parsers[name](value)
        except InputError as error:
            raise InputError(f"{name} {error}") from None
    if spectrum := fields.get("xuv_spectrum"):
        center, bandwidth = spectrum.compute_center_and_bandwidth()
        fields |= {"xuv_center": (center, center), "xuv_bandwidth": (bandwidth, bandwidth)}
    # By default, the phase varies as much across the spectrum as in the default experiment.
    scale = DEFAULT_BANDWIDTH / statistics.fmean(fields.get("xuv_bandwidth", Experiment.xuv_bandwidth))
    limits = (float(f"{limit * scale**order:.3g}") for order, limit in enumerate(DEFAULT_MAX_DISPERSION, 2))
    fields.setdefault("max_dispersion", tuple(limits))
    return Experiment(**fields)


def load_experiment(option: str | Mapping[str, Any] | None, size: Sequence[int] | None = None) -> Experiment:
    """Read and validate an experiment.

    Args:
        option: the path of a YAML file, a mapping with its keys, or None for the default experiment.
        size: --size, which replaces the point counts.

    Raises:
        InputError: a key or a value is invalid, or the values are inconsistent.
    """
    try:
        if isinstance(option, str):
            if not os.path.isfile(option):
                raise InputError("is not a file")
            experiment = _parse_experiment(read_yaml_mapping(Path(option), "gas: neon"), Path(option).parent)
        else:
            experiment = _parse_experiment(option or {}, Path())
        experiment = experiment.resize(size) if size else experiment
        experiment.check_consistency()
    except InputError as error:
        raise InputError(f"{option if isinstance(option, str) else '--experiment'}: {error}") from None
    return experiment


def embed_experiment(options: dict[str, Any]) -> dict[str, Any]:
    """Replace the option "experiment" by its complete content, so that a run needs none of its files."""
    if "experiment" not in options:
        return options
    if options.get("data", "streaking") != "streaking":
        raise InputError(f"--experiment is for --data streaking, not {options['data']}")
    return options | {"experiment": load_experiment(options["experiment"], options.get("size")).to_json()}
