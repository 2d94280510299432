"""Print this directory, which is the value for the environment variable `nnUNet_extTrainer`."""

from pathlib import Path

if __name__ == "__main__":  # nnU-Net imports every module in this directory.
    print(Path(__file__).parent)
