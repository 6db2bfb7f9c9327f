"""The size that is read from a header is the size of the decoded image, and a cut file never passes."""

import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from varprep.base.image_bytes import checked_size, decode, to_file_bytes, upright_size
from varprep.errors import RecordError


def saved(size, format, orientation=0, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture = Image.effect_mandelbrot(size, (-2, -1, 1, 1), 50).convert("RGB")
    picture.save(file := io.BytesIO(), format, **options, **({"exif": exif} if orientation else {}))
    return file.getvalue()


@pytest.mark.parametrize("orientation", range(9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_an_image_on_its_side_is_turned(format, orientation):
    data = saved((30, 20), format, orientation)
    assert upright_size(data) == decode(data).size == ((20, 30) if orientation > 4 else (30, 20))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"]), st.floats(0, 1), st.booleans())
def test_a_cut_file_that_passes_can_be_decoded(format, share, progressive):
    whole = saved((90, 70), format, progressive=progressive)
    data = whole[: int(share * len(whole))]
    try:
        size = upright_size(data)
    except RecordError as error:
        assert error.reason == "unreadable image" and data != whole
    else:
        assert size == decode(data).size and decode(data).tobytes() == decode(whole).tobytes()


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.sampled_from(["JPEG", "PNG"]), st.floats(0, 1), st.binary(min_size=1, max_size=20), st.booleans())
def test_a_damaged_file_that_passes_can_be_decoded(format, share, damage, is_marker):
    whole = saved((200, 170), format)
    place, damage = int(share * len(whole)), b"\xff" + damage if is_marker else damage
    data = whole[:place] + damage + whole[place + len(damage) :]
    try:
        size = upright_size(data)
    except RecordError:
        return
    assert size == decode(data).size


def test_the_end_mark_of_a_thumbnail_is_not_that_of_a_cut_jpeg():
    data = saved((300, 200), "JPEG", comment=saved((8, 8), "JPEG"))
    assert upright_size(data + b"a camera's trailer") == (300, 200)
    with pytest.raises(RecordError, match="truncated"):
        upright_size(data[:-100])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_cut_jpeg_with_an_end_mark_is_found_in_its_pixels(options):
    whole = saved((300, 200), "JPEG", **options)
    with_filling = whole[:-2] + bytes(30) + whole[-2:]  # libjpeg warns of this too
    assert upright_size(whole) == checked_size(whole) == checked_size(with_filling) == (300, 200)
    with pytest.raises(RecordError, match="premature end"):
        checked_size(whole[:-100] + whole[-2:])


def test_a_drawing_on_transparent_is_put_on_white_and_refused_if_that_hides_it():
    drawing = Image.new("RGBA", (9, 9))
    drawing.putpixel((4, 4), (0, 0, 0, 255))
    drawing.save(black := io.BytesIO(), "PNG")
    assert checked_size(black.getvalue()) == (9, 9)
    assert sorted(decode(black.getvalue()).getcolors()) == [(1, (0, 0, 0)), (80, (255, 255, 255))]
    drawing.putpixel((4, 4), (255, 255, 255, 255))
    drawing.save(white := io.BytesIO(), "PNG")
    with pytest.raises(RecordError, match="white on transparent"):
        checked_size(white.getvalue())


@pytest.mark.parametrize(("mode", "format"), [("I;16", "PNG"), ("I", "TIFF"), ("F", "TIFF")])
def test_grey_of_over_8_bits_is_refused(mode, format):
    picture = Image.new(mode, (9, 9), 1000)
    picture.save(file := io.BytesIO(), format)
    for data in (file.getvalue(), to_file_bytes(picture)):
        with pytest.raises(RecordError, match="Scale it to 8 bits"):
            upright_size(data)


def test_a_pil_image_keeps_its_file_only_while_it_is_unchanged():
    data = saved((30, 20), "JPEG", 6)
    picture = Image.open(io.BytesIO(data))
    assert to_file_bytes(picture) == data
    picture.putpixel((0, 0), (255, 0, 0))
    assert decode(to_file_bytes(picture)).getpixel((19, 0)) == (255, 0, 0)
