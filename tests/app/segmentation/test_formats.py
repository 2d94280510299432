"""NIfTI, NRRD and MetaImage files: geometry, units, corrupt data and masks."""

import gzip
import tracemalloc
import zlib

import nibabel
import numpy as np
import pytest
import SimpleITK
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from sinbasis import InputError
from sinbasis.tasks.segmentation.scans import Scan

from .phantoms import write_scan

SUFFIXES = [".nii", ".nii.gz", ".hdr", ".nrrd", ".nhdr", ".mha", ".mhd"]
SUFFIXES += [suffix.upper() for suffix in SUFFIXES]
VALUES = np.arange(24, dtype=np.uint8).reshape(4, 3, 2)
VOXEL_BYTES = VALUES.tobytes("F")


def make_nrrd(*fields, data=VOXEL_BYTES, sizes="4 3 2", encoding="raw"):
    lines = ["NRRD0004", "type: uint8", f"dimension: {len(sizes.split())}", f"sizes: {sizes}", *fields]
    return "\n".join([*lines, f"encoding: {encoding}", "", ""]).encode() + data


def make_metaimage(*fields, data=VOXEL_BYTES, sizes="4 3 2", data_file="LOCAL"):
    lines = [f"NDims = {len(sizes.split())}", f"DimSize = {sizes}", "ElementType = MET_UCHAR", *fields]
    return "\n".join([*lines, f"ElementDataFile = {data_file}", ""]).encode() + data


def make_compressed_metaimage(data, **options):
    stream = zlib.compress(data)
    return make_metaimage(
        "CompressedData = True", f"CompressedDataSize = {len(stream)}", data=stream, **options
    )


def make_nifti(shape=VALUES.shape, data=VOXEL_BYTES, sform=None, qform=None, pixdim=None, **fields):
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype("u1")
    header.set_qform(qform)
    header.set_sform(sform)
    header["pixdim"][1:4] = pixdim or header["pixdim"][1:4]
    for name, value in {"vox_offset": 352, **fields}.items():
        header[name] = value
    return header.binaryblock + bytes(4) + data


def open_bytes(path, content):
    path.write_bytes(content)
    return Scan.open(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=6, derandomize=True)
@given(
    size=st.tuples(*[st.integers(1, 5)] * 3),
    channel_count=st.integers(1, 3),
    axes=st.permutations(range(3)),
    signs=st.tuples(*[st.sampled_from([1, -1])] * 3),
)
def test_scan_any_format_and_orientation_gives_ras_values_and_writes_source_geometry(
    tmp_path_factory, suffix, size, channel_count, axes, signs
):
    directory, values = (
        tmp_path_factory.mktemp("scan"),
        np.random.default_rng(0).integers(0, 99, (*size, channel_count), "i2"),
    )
    affine = np.eye(4)
    affine[:3] = np.c_[Rotation.from_euler("x", 18, degrees=True).as_matrix() * [0.7, 0.9, 5], [3, -4, 5]]
    stored = nibabel.Nifti1Image(values, affine).as_reoriented(np.c_[axes, signs])
    scan = Scan.open(write_scan(directory / f"scan{suffix}", np.asarray(stored.dataobj), stored.affine))
    np.testing.assert_array_equal(scan.read_values(), np.moveaxis(values, -1, 0))
    np.testing.assert_allclose(scan.affine, affine[:3], atol=1e-5)

    scan.write_mask(values[..., 0].astype("u1"), directory / f"mask{suffix}")
    mask = Scan.open(directory / f"mask{suffix}")
    np.testing.assert_array_equal(mask.file.read_array().reshape(stored.shape[:3]), stored.dataobj[..., 0])
    np.testing.assert_allclose(mask.file.affine, scan.file.affine, atol=1e-9)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_scan_converted_from_nifti_by_itk_has_same_values_and_affine(tmp_path, suffix):
    original = Scan.open(write_scan(tmp_path / "a.nii", VALUES, np.diag([-2.0, 3, 4, 1])))
    SimpleITK.WriteImage(SimpleITK.ReadImage(original.path), tmp_path / f"a{suffix}")
    converted = Scan.open(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(converted.read_values(), original.read_values())
    np.testing.assert_allclose(converted.affine, original.affine)


TRUE_AFFINE = np.diag([1.25, 1.5, 10, 1])
SHEARED_AFFINE = np.array([[1, 0, 0, 0], [0, 1, 3, 0], [0, 0, 4, 0], [0, 0, 0, 1]])
SPACE_DIRECTIONS = "space: RAS", "space directions: (500,0,0) (0,500,0) (0,0,2000)"


@pytest.mark.parametrize(
    ("name", "content", "expected_spacing"),
    [
        ("unit-sform.nii", make_nifti(sform=np.eye(4), qform=TRUE_AFFINE), (1.25, 1.5, 10)),
        ("no-qform.nii", make_nifti(sform=np.eye(4), pixdim=(1, 1, 0.98)), (1, 1, 0.98)),
        ("unit-pixdim.nii", make_nifti(sform=TRUE_AFFINE), (1.25, 1.5, 10)),
        ("qform.nii", make_nifti(qform=TRUE_AFFINE), (1.25, 1.5, 10)),
        ("pixdim.nii", make_nifti(pixdim=(2, 3, 4)), (2, 3, 4)),
        ("tilted.nii", make_nifti(sform=SHEARED_AFFINE, pixdim=(1, 1, 4)), (1, 1, 5)),
        ("meters.nii", make_nifti(pixdim=(1e-3, 1e-3, 2e-3), xyzt_units=1 + 8), (1, 1, 2)),
        ("microns.nii", make_nifti(pixdim=(500, 500, 2000), xyzt_units=3), (0.5, 0.5, 2)),
        ("unused-bit.nii", make_nifti(pixdim=(2, 3, 4), xyzt_units=130), (2, 3, 4)),
        ("invalid-unit.nii", make_nifti(pixdim=(2, 3, 4), xyzt_units=255), (2, 3, 4)),
        ("spacings.nrrd", make_nrrd("spacings: 1 1 2", 'units: "cm" "cm" "cm"'), (10, 10, 20)),
        ("microns.nrrd", make_nrrd(*SPACE_DIRECTIONS, 'space units: "µm" "µm" "µm"'), (0.5, 0.5, 2)),
        ("plane.nrrd", make_nrrd("spacings: 2 3", 'units: "cm" "cm"', sizes="4 6"), (20, 30, 10)),
        ("microns.mha", make_metaimage("ElementSpacing = 500 500 2000", "DistanceUnits = um"), (0.5, 0.5, 2)),
        ("plane.mha", make_metaimage("ElementSpacing = 2 3", sizes="4 6"), (2, 3, 1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_scan_spacing_any_header_is_in_millimeters_for_scan_and_mask(
    tmp_path, name, content, expected_spacing
):
    scan = open_bytes(tmp_path / name, content)
    scan.write_mask(scan.read_values()[0], tmp_path / f"mask-{name}")
    assert scan.spacing == pytest.approx(expected_spacing)
    np.testing.assert_allclose(Scan.open(tmp_path / f"mask-{name}").affine, scan.affine)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "scaled.nii",
            make_nifti(
                data=bytes(2 * value + 2 for value in VOXEL_BYTES),
                qform=np.eye(4),
                scl_slope=0.5,
                scl_inter=-1,
            ),
        ),
        ("zero-slope.nii", make_nifti(qform=np.eye(4), scl_slope=0)),
        (
            "members.nii.gz",
            b"".join(map(gzip.compress, (make_nifti(qform=np.eye(4), data=b""), VOXEL_BYTES))),
        ),
        (
            "text.nrrd",
            make_nrrd(*SPACE_DIRECTIONS, data=" ".join(map(str, VOXEL_BYTES)).encode(), encoding="ascii"),
        ),
        ("skip.nrrd", make_nrrd(*SPACE_DIRECTIONS, "byte skip: 50", data=bytes(50) + VOXEL_BYTES)),
        ("crlf.nrrd", make_nrrd(*SPACE_DIRECTIONS, data=b"").replace(b"\n", b"\r\n") + VOXEL_BYTES),
        ("crlf.mha", make_metaimage(data=b"").replace(b"\n", b"\r\n") + VALUES[::-1, ::-1].tobytes("F")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_values_any_encoding_gives_same_values(tmp_path, name, content):
    scan = open_bytes(tmp_path / name, content)
    np.testing.assert_array_equal(scan.read_values()[0], VALUES)
    scan.write_mask(VALUES, tmp_path / f"mask-{name}")
    np.testing.assert_array_equal(Scan.open(tmp_path / f"mask-{name}").read_values()[0], VALUES)


@pytest.mark.parametrize("name", ["channels.mha", "channels.nrrd"])
def test_read_values_fourth_axis_gives_channels(tmp_path, name):
    make_file = make_nrrd if name.endswith("nrrd") else make_metaimage
    scan = open_bytes(tmp_path / name, make_file(data=VOXEL_BYTES + bytes(24), sizes="4 3 2 2"))
    np.testing.assert_array_equal(scan.read_values(), [VALUES[::-1, ::-1], 0 * VALUES])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.nii", make_nifti((1024,) * 3)),
        ("a.nii.gz", gzip.compress(make_nifti((1024,) * 3))),
        ("a.nrrd", make_nrrd(sizes="1024 1024 1024")),
        ("gzip.nrrd", make_nrrd(sizes="1024 1024 1024", data=gzip.compress(VOXEL_BYTES), encoding="gzip")),
        ("text.nrrd", make_nrrd(sizes="1024 1024 1024", data=b"1 2 3", encoding="ascii")),
        ("a.mha", make_metaimage(sizes="1024 1024 1024")),
        ("zlib.mha", make_compressed_metaimage(VOXEL_BYTES, sizes="1024 1024 1024")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_values_header_larger_than_data_raises_before_allocating(tmp_path, name, content):
    scan = open_bytes(tmp_path / name, content)
    tracemalloc.start()
    try:
        with pytest.raises(
            InputError, match=r"has \d+ bytes of voxels, and its header .* 1,073,741,824 bytes"
        ):
            scan.read_values()
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.nii",
            make_nifti(sform=TRUE_AFFINE, pixdim=(2, 2, 2)),
            r"\[1.25, 1.5, 10.0\] in its sform and \[2.0",
        ),
        ("a.nii", make_nifti((2000,) * 3), "1 to 1,073,741,824 values"),
        ("a.hdr", nibabel.AnalyzeHeader().binaryblock, "does not record its orientation"),
        ("a.nrrd", make_nrrd("spacings: 1 1 1", 'units: "in" "in" "in"'), 'has the units "in"'),
        ("a.nrrd", make_nrrd("spacings: 1 1 1", 'units: "um" "um" "mm"'), "must have the same one"),
        ("a.mha", make_compressed_metaimage(VOXEL_BYTES[:20]), "has 20 bytes of voxels"),
        ("a.mha", make_metaimage(data=2 * VOXEL_BYTES), "has at least 48 bytes of voxels"),
        ("a.mhd", make_metaimage(data=b"", data_file="a.raw"), "a.raw, which does not exist"),
        ("a.mhd", make_metaimage(data=b"", data_file="slice%03d.raw 1 2 1"), "in several files"),
        ("a.png", b"", "has an unsupported suffix"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_scan_ambiguous_or_invalid_file_raises_with_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name} .*{message}"):
        open_bytes(tmp_path / name, content).read_values()
