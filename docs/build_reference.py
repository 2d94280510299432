"""Generates the API reference from the docstrings: `python docs/build_reference.py OUTPUT_DIRECTORY`."""

import importlib
import sys
from pathlib import Path

from torch import nn

import sinbasis
import sinbasis_kernels

PUBLIC_NAMES = {
    "sinbasis_kernels": sinbasis_kernels.__all__,
    "sinbasis_kernels.neuralop": ["SonicSpectralConv"],
    "sinbasis": sinbasis.__all__,
    "sinbasis.models.resnets": ["sonic_resnet18", "sonic_resnet50"],
    "sinbasis.models.sonicnet": ["SonicNet"],
    "sinbasis.profiling.profile": ["profile"],
    "sinbasis.runs": ["load"],
    "sinbasis.streaking": ["trace", "Xuv", "Infrared", "EV", "FS", "MICRON", "W_PER_CM2"],
}
PUBLIC_LAYER_MEMBERS = ["__init__", "forward", "modes", "frequency_response", "spatial_kernel"]


def build_reference(output_directory: Path) -> None:
    """Write one HTML page for each module in `PUBLIC_NAMES`, with only the listed names."""
    # The tests read PUBLIC_NAMES in environments without pdoc.
    import pdoc

    for module_name, names in PUBLIC_NAMES.items():
        module = importlib.import_module(module_name)
        # pdoc reads `__all__` and the module's dict, and so would miss the names behind `__getattr__`.
        vars(module).update({name: getattr(module, name) for name in names}, __all__=names)
        for member in pdoc.doc.Module.from_name(module_name).members.values():
            if isinstance(member, pdoc.doc.Class) and issubclass(member.obj, nn.Module):
                # pdoc would omit members inherited from an internal class, such as `Sonic2d.spatial_kernel`.
                member.own_members = [
                    member.members[name] for name in PUBLIC_LAYER_MEMBERS if name in member.members
                ]
    pdoc.render.configure(docformat="google")
    pdoc.pdoc(*PUBLIC_NAMES, output_directory=output_directory)


if __name__ == "__main__":
    build_reference(Path(sys.argv[1]))
