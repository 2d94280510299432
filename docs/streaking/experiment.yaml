energy_range: [50, 350] # kinetic energy in eV
energy_points: 64
energy_resolution: 3 eV
delay_range: [-14, 14] # fs
delay_points: 64
delay_offset: [-2, 2] # the error of the delay zero, in fs

gas: neon
infrared_wavelength: [1750, 1850 nm]
infrared_intensity: [2e12, 6e12] # W/cm²
infrared_duration: [10, 15] # fs

xuv_spectrum: spectrum.csv
peak_counts: [50, 500]
