"""Sources and files that releases read otherwise than today. It runs beside any release."""

import hashlib
import json

import numpy as np
import tifffile
from PIL import Image, ImageCms
from pydicom import Dataset, uid

NOISE = np.random.RandomState(0).randint(256, size=(16, 16, 3)).astype(np.uint8)
MASK = np.pad(np.full((6, 6), 255, np.uint8), 5)
RAMP = np.arange(256, dtype=np.uint16).reshape(16, 16) * 257


def tags(**values):
    made = Dataset()
    made.update(values)
    return made


def table(entries, first=0, bits=16, dtype="<u2"):
    made = Dataset()
    made.add_new("LUTDescriptor", "US", [len(entries) % 65536, first, bits])
    made.add_new("LUTData", "OW", np.asarray(entries, dtype).tobytes())
    return [made]


def write_scan(path, stored=RAMP, kind="MONOCHROME2", **values):
    made = tags(SOPClassUID=uid.CTImageStorage, SOPInstanceUID="1.2.3")
    made.set_pixel_data(stored, kind, 16)
    made.update(values)
    if "PixelPaddingValue" in values:
        for name in values.keys() & {"PixelPaddingValue", "PixelPaddingRangeLimit"}:
            made[name].VR = "SS" if values[name] < 0 else "US"
    path.parent.mkdir(parents=True, exist_ok=True)
    made.save_as(path, enforce_file_format=True)
    return path


def write_images(folder, *patterns):
    """Three for each pattern. One that starts with ! is of masks."""
    for pattern in patterns:
        for n in range(3):
            path = folder / pattern.lstrip("!").format(n)
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(MASK if pattern[0] == "!" else NOISE).save(path)
    return folder


def _with(name, content):
    def write(folder):
        write_images(folder, "a/a{}.png", "b/b{}.png")
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))

    return write


def _scans(folder):
    write_images(folder, "a/{}.png", "b/{}.png")
    for n in range(12):
        name = f"{'ab'[n % 2]}/{n}.{'IMA' if n > 9 else 'dcm'}"
        patient = "ANON" if n < 4 else f"P{n // 2}"
        write_scan(folder / name, PatientID=patient, StudyInstanceUID=f"1.{n}")


def _images(*patterns):
    return lambda folder: write_images(folder, *patterns)


_NAMES = [f"{kind}/{kind}{n}" for kind in "ab" for n in range(3)]
FOLDERS = {
    "masks beside images": _images("a/{}.png", "!a/{}_mask.png", "b/{}.png"),
    "a folder of masks": _images("normal/{}.png", "abnormal/{}.png", "!mask/{}.png"),
    "masks beside a folder of images": _images("a/images/{}.png", "!a/masks/{}.png", "b/{}.png"),
    "MVTec": _images(
        "train/good/{}.png", "test/good/{}.png", "test/cut/{}.png", "!ground_truth/cut/{}_mask.png"
    ),
    "normal tests": _images("normal/{}.png", "abnormal/{}.png", "normal_test/{}.png"),
    "pools": _images("a/{}.png", "b/{}.png", "_unlabeled/{}.png", "no_label/{}.png"),
    "scans": _scans,
    "labels.json": _with("labels.json", {"labels": {x: x[-1] for x in _NAMES}}),
    "Windows": _with(
        "labels.csv",
        "file,label\n" + "".join(f"/d/?d={x.replace('/', '%5C')}.png,{x[-1]}\n" for x in _NAMES),
    ),
    "a label that says there is none": _with(
        "labels.csv",
        "file,label,patient\n"
        + "".join(f"{x}.png,{['x', 'y', 'unlabeled'][int(x[-1])]},P{x[0]}\n" for x in _NAMES),
    ),
}


def write_files(folder):
    """Each of 16x16 pixels, and decoded in a way that some release changed."""
    window = tags(WindowCenter=9000, WindowWidth=9000)
    shared = [tags(FrameVOILUTSequence=[window])]
    write_scan(folder / "enhanced.dcm", SharedFunctionalGroupsSequence=shared)
    write_scan(
        folder / "padded.dcm", np.where(RAMP > 999, RAMP // 16 + 30000, 0), PixelPaddingValue=0
    )
    write_scan(folder / "table.dcm", VOILUTSequence=table(range(65536)))
    write_scan(folder / "window.dcm", kind="MONOCHROME1", WindowCenter=9000, WindowWidth=9000)
    Image.fromarray(np.dstack([0 * NOISE + 255, MASK])).save(folder / "icon.png")
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    Image.fromarray(NOISE // 128 * 255).save(folder / "profile.png", icc_profile=swapped)
    tifffile.imwrite(folder / "inverted.tif", RAMP, photometric="miniswhite")
    tifffile.imwrite(folder / "colour.tif", NOISE * np.uint16(256) + 255, photometric="rgb")


def digest(content):
    return hashlib.sha256(content).hexdigest()[:12]


def reading_of(source):
    """A digest of all that a split depends on: ids, labels and the order of groups."""
    facts = []
    for split, raw in sorted(source.splits.items()):
        groups = getattr(raw, "groups", None)
        ranks = [] if groups is None else np.unique(groups, return_inverse=True)[1].tolist()
        facts.append([split, [*raw.images.ids], raw.labels.tolist(), ranks])
    return digest(json.dumps(facts).encode())
