"""The transform from audio clips to log-mel spectrograms of a fixed size."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ... import InputError
from ...config import Config
from ..readers.audio import MIN_SAMPLE_RATE
from ..sample import RawSample, SampleFormatError, SampleMetadata
from .windows import Window, tile_windows

MIN_BANDWIDTH_FRACTION = 0.9  # A 44.1 kHz clip suits a model of 48 kHz.
SILENCE_POWER_RATIO = 1e-3  # A window is silent 30 dB below the loudest one.
MAX_DEFAULT_SECONDS = 60  # of one model input
MAX_BAND_COUNT = 1024


@dataclasses.dataclass(frozen=True)
class MelTransform:
    """Converts a clip to log-mel spectrograms of shape (1, band_count, frame_count)."""

    kinds: ClassVar = ("audio",)

    sample_rate: int  # in Hz; clips are resampled to it
    frame_count: int
    band_count: int = 40
    window_seconds: float = 0.032
    hop_seconds: float = 0.016
    range_db: float = 80.0
    bandwidth: float = 0  # in Hz: the Nyquist frequency that nine in ten training clips reach
    fft_length: int | None = None  # by default, the length of the STFT window
    downmix: bool = False  # whether the channels' waveforms are averaged, rather than their powers
    crops: bool = False  # whether only the loudest `frame_count` frames of a long clip are used

    @classmethod
    def fit(cls, metadata_list: Sequence[SampleMetadata], config: Config) -> Self:
        """Select the median sample rate and a frame count that fits 99% of the clips, unless they are set."""
        rates = sorted(int(metadata.sample_rate) for metadata in metadata_list)
        sample_rate = config.sample_rate or statistics.median_low(rates)
        if sample_rate < MIN_SAMPLE_RATE:
            raise InputError(f"--sample-rate must be at least {MIN_SAMPLE_RATE} for audio; got {sample_rate}")
        durations = sorted(metadata.shape[-1] / metadata.sample_rate for metadata in metadata_list)
        duration = min(durations[len(durations) * 99 // 100], MAX_DEFAULT_SECONDS)
        hop_length = round(sample_rate * cls.hop_seconds)
        size = config.size or (cls.band_count, 8 * math.ceil(duration * sample_rate / hop_length / 8))
        if size[0] > MAX_BAND_COUNT:
            raise InputError(f"--size must give at most {MAX_BAND_COUNT} mel bands; got {size[0]}")
        bandwidth = min(sample_rate, rates[len(rates) // 10]) / 2
        transform = cls(sample_rate, frame_count=size[-1], band_count=size[0], bandwidth=bandwidth)
        # Zero padding refines the bins until the narrowest band contains one.
        narrowest_band_width = transform._band_edges[2]
        if (fft_length := math.ceil(1.25 * sample_rate / narrowest_band_width)) > transform._stft_length:
            return dataclasses.replace(transform, fft_length=1 << (fft_length - 1).bit_length())
        return transform

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, self.band_count, self.frame_count

    @property
    def _stft_length(self) -> int:
        return round(self.sample_rate * self.window_seconds)

    @property
    def _hop_length(self) -> int:
        return round(self.sample_rate * self.hop_seconds)

    @property
    def _band_edges(self) -> np.ndarray:
        """In Hz, evenly spaced on the mel scale, log(1 + f / 700 Hz)."""
        return np.geomspace(700, 700 + self.sample_rate / 2, self.band_count + 2) - 700

    @functools.cached_property
    def _filterbank(self) -> Tensor:
        """Triangular filters (band_count, bin_count)."""
        frequencies = np.fft.rfftfreq(self.fft_length or self._stft_length, 1 / self.sample_rate)
        edges = self._band_edges
        filters = [
            np.interp(frequencies, edges[band : band + 3], [0, 1, 0]) for band in range(self.band_count)
        ]
        return torch.from_numpy(np.stack(filters)).float()

    def describe(self) -> str:
        """Return the bands and the time scale, for the log."""
        seconds = self.frame_count * self._hop_length / self.sample_rate
        return f"{self.band_count} mel bands up to {self.sample_rate / 2:g} Hz, for each {seconds:.3g} s"

    def __call__(self, sample: RawSample) -> list[Window]:
        waveforms = torch.from_numpy(self._resample(sample))
        return [
            Window(
                self.compute_spectrogram(waveforms[:, samples]).numpy(),
                (samples.start / self.sample_rate, samples.stop / self.sample_rate),
                is_silent,
            )
            for samples, is_silent in self._locate_windows(waveforms)
        ]

    def _resample(self, sample: RawSample) -> np.ndarray:
        """Return the waveforms (channels, length) at `sample_rate`."""
        import soxr

        waveforms, sample_rate = sample.values[:, 0], sample.metadata.sample_rate
        if sample_rate / 2 < MIN_BANDWIDTH_FRACTION * self.bandwidth:
            raise SampleFormatError(
                f"has a sample rate of {sample_rate} Hz, so it lacks the frequencies from "
                f"{sample_rate / 2:g} to {self.bandwidth:g} Hz that the model uses; replace it, or train "
                f"with --sample-rate {sample_rate}"
            )
        if sample_rate != self.sample_rate:
            waveforms = soxr.resample(waveforms.T, sample_rate, self.sample_rate).T
        # Downsampling a very short clip can leave no values.
        return waveforms if waveforms.size else np.zeros((1, 1), np.float32)

    def _locate_windows(self, waveforms: Tensor) -> list[tuple[slice, bool]]:
        """Return each window's samples, and whether it is silent.

        One window is the loudest segment of the clip, so that an isolated sound is not divided.
        """
        length, window_length = waveforms.shape[1], self.frame_count * self._hop_length
        if self.crops or length <= window_length:
            return [(slice(0, length), False)]
        hops = waveforms.unfold(1, self._hop_length, self._hop_length)
        hop_energies = hops.var(2, correction=0).sum(0).double()  # The variance excludes a constant offset.
        energies = hop_energies.unfold(0, self.frame_count, 1).sum(1)
        silence_energy = SILENCE_POWER_RATIO * energies.max()
        return [
            (samples, bool(energies[samples.start // self._hop_length] < silence_energy))
            for samples in tile_windows(length, window_length, int(energies.argmax()) * self._hop_length)
        ]

    def compute_spectrogram(self, waveforms: Tensor) -> Tensor:
        """Return the channels' mean power in decibels, scaled so that the peak is 1 and `range_db` less is 0.

        Long `waveforms` are cropped to their loudest `frame_count` frames, and short ones are centered.
        """
        spectra = torch.stft(
            F.normalize(waveforms, p=math.inf, dim=(0, 1)),
            n_fft=self.fft_length or self._stft_length,
            hop_length=self._hop_length,
            win_length=self._stft_length,
            window=torch.hann_window(self._stft_length),
            pad_mode="constant",
            return_complex=True,
        )
        power = self._filterbank @ spectra.abs().square().mean(0)
        if power.shape[1] > self.frame_count:
            start = int(power.sum(0).unfold(0, self.frame_count, 1).sum(1).argmax())
            power = power[:, start : start + self.frame_count]
        else:
            padding = self.frame_count - power.shape[1]
            power = F.pad(power, (padding // 2, padding - padding // 2))
        decibels = 10 * (power / power.max().clamp(min=1e-30)).log10()
        return (1 + decibels / self.range_db).clamp(min=0)[None]
