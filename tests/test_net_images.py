import struct

import numpy as np
import pytest
from net_helpers import fails, load, soag, succeeds, train_args, write_set
from PIL import Image

import soag_net
from soag_net import images
from soag_net.errors import SoagError
from soag_net.images import read_image
from soag_net.preparation import Preparation

PIXELS = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
GREY = PIXELS[:, :, :1].repeat(3, 2)


def read(path):
    return read_image(str(path), Preparation(8))


def with_palette(pixels):
    """Keeps every colour, which Pillow's quantisers do not promise."""
    colours, indices = np.unique(pixels.reshape(-1, 3), axis=0, return_inverse=True)
    image = Image.fromarray(indices.reshape(pixels.shape[:2]).astype(np.uint8))
    image.putpalette(colours.tobytes())
    return image


@pytest.mark.parametrize(
    ("name", "image", "want"),
    [
        ("rgba.png", Image.fromarray(PIXELS).convert("RGBA"), PIXELS),
        ("palette.png", with_palette(PIXELS), PIXELS),
        ("cmyk.tif", Image.fromarray(PIXELS).convert("CMYK"), PIXELS),
        ("grey.png", Image.fromarray(GREY[:, :, 0]), GREY),
        ("grey16.png", Image.fromarray(GREY[:, :, 0].astype(np.uint16) * 257), GREY),
        ("grey16.pgm", Image.fromarray(GREY[:, :, 0].astype(np.uint16) * 257), GREY),
        ("clear.png", Image.new("RGBA", (8, 8), (9, 9, 9, 0)), np.full((8, 8, 3), 255)),
        ("wide.bmp", Image.new("RGB", (50, 3), (1, 2, 3)), np.full((8, 8, 3), (1, 2, 3))),
    ],
)
def test_image_modes_read_as_the_clean_image(tmp_path, name, image, want):
    image.save(tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path / name), want)


def test_a_large_rotated_cmyk_jpeg_reads_upright(tmp_path):
    upright = Image.fromarray(PIXELS).resize((400, 300), Image.Resampling.BILINEAR)
    upright.save(tmp_path / "clean.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).convert("CMYK").save(tmp_path / "photo.jpg", exif=exif, quality=98)
    got, want = (read(tmp_path / name).astype(int) for name in ("photo.jpg", "clean.png"))
    assert abs(got - want).max() <= 3


def test_broken_images_are_all_named(tmp_path):
    folder = write_set(tmp_path / "set") / "train" / "red"
    (folder / "empty.jpg").touch()
    (folder / "cut.png").write_bytes((folder / "0-0.png").read_bytes()[:100])
    Image.new("F", (8, 8)).save(folder / "float.tif")
    message = fails(*train_args(tmp_path / "set", tmp_path / "run"))
    assert all(str(folder / name) in message for name in ("empty.jpg", "cut.png", "float.tif"))


def exif_block(*tags):
    """Written by hand, as Pillow writes no tag with the wrong type."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in sorted(tags))
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    "tag",
    [(0x011A, 2, 3, b"72"), (0x010F, 11, 1, struct.pack("<f", 1.5)), (0x0128, 2, 2, b"2"), (0x8825, 2, 2, b"N")],
    ids=["resolution as text", "make as a float", "unit as text", "GPS as text"],
)
def test_a_mistyped_exif_tag_leaves_the_orientation_in_force(tmp_path, suffix, tag):
    rotated = (0x0112, 3, 1, b"\6")
    Image.fromarray(PIXELS).save(tmp_path / f"clean.{suffix}", exif=exif_block(rotated))
    Image.fromarray(PIXELS).save(tmp_path / f"odd.{suffix}", exif=exif_block(rotated, tag))
    Image.fromarray(PIXELS).save(tmp_path / f"plain.{suffix}", exif=b"Exif\0\0not a TIFF header")
    clean, odd, plain = (read(tmp_path / f"{name}.{suffix}") for name in ("clean", "odd", "plain"))
    np.testing.assert_array_equal(odd, clean)
    np.testing.assert_array_equal(np.rot90(plain, -1), clean)


def test_a_200_megapixel_photo_is_read_and_a_larger_claim_is_refused(tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    images.configure_pillow()
    Image.new("L", (16320, 12240), 77).save(tmp_path / "phone.jpg")
    assert (read(tmp_path / "phone.jpg") == 77).all()
    (tmp_path / "huge.pgm").write_bytes(b"P5 30000 30000 255\n")
    with pytest.raises(SoagError, match="more than 500,000,000 pixels, which is the limit"):
        read(tmp_path / "huge.pgm")


def write_greys(folder, encode, suffix="png"):
    """Classes that differ only in brightness, so that a scale for each image would make them alike."""
    random = np.random.default_rng(0)
    for name, top in {"dim": 64, "bright": 256}.items():
        (folder / name).mkdir(parents=True)
        for index in range(10):
            pixels = random.integers(top, size=(8, 8))
            pixels[0, :2] = 0, top - 1
            Image.fromarray(encode(pixels)).save(folder / name / f"{index}.{suffix}")
    return folder


@pytest.mark.parametrize(
    ("factor", "offset", "suffix", "grey_range"),
    [
        (1, 0, "png", (0, 256)),
        (4, 0, "pgm", (0, 1024)),
        (16, 0, "tif", (0, 4096)),
        (257, 0, "png", (0, 65536)),
        (1, 30000, "tif", (30000, 30256)),
    ],
)
def test_16_bit_grey_reads_as_the_8_bit_set_whatever_range_it_fills(tmp_path, factor, offset, suffix, grey_range):
    clean = load(write_greys(tmp_path / "clean", lambda pixels: pixels.astype(np.uint8)))
    deep = load(write_greys(tmp_path / "deep", lambda pixels: (pixels * factor + offset).astype(np.uint16), suffix))
    assert (deep.fingerprint, deep.preparation.grey_range) == (clean.fingerprint, grey_range)


def test_a_hot_pixel_does_not_darken_the_set(tmp_path):
    pixels = np.random.default_rng(0).integers(4096, size=(64, 64), dtype=np.uint16)
    pixels[5, 5] = 65535
    Image.fromarray(pixels).save(write_greys(tmp_path, lambda pixels: pixels.astype(np.uint16) * 16) / "dim/hot.png")
    assert load(tmp_path).preparation.grey_range == (0, 4096)


def test_a_run_keeps_its_grey_scale_for_later_images(tmp_path):
    clean = write_greys(tmp_path / "clean", lambda pixels: pixels.astype(np.uint8))
    deep = write_greys(tmp_path / "deep", lambda pixels: pixels.astype(np.uint16) * 16)
    assert "from 0 (black) to 4095 (white)" in succeeds(*train_args(deep, tmp_path / "run"))
    printed = [succeeds("predict", tmp_path / "run", data / "dim/0.png").split(": ")[1] for data in (clean, deep)]
    assert printed[0] == printed[1]
    model = soag_net.load(tmp_path / "run")
    assert model.prepare(deep / "dim/0.png").equal(model.prepare(clean / "dim/0.png"))
    full = write_greys(tmp_path / "full", lambda pixels: pixels.astype(np.uint16) * 257)
    assert "hold 0 to 65535, and the run reads 0 as black and 4095" in soag("predict", tmp_path / "run", full).err


def test_16_bit_colour_that_pillow_would_read_as_black_is_refused(tmp_path):
    import zlib

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
    for index, path in enumerate(write_set(tmp_path).rglob("*.png")):
        rows = b"".join(b"\0" + (row.astype(int) * 15 + index).astype(">u2").tobytes() for row in PIXELS)
        path.write_bytes(header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))
    with pytest.raises(SoagError, match=r"nearly black.*16-bit colour"):
        load(tmp_path)
