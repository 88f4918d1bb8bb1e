"""A row's images: finding, checking and keeping them. Outside this module an image is the bytes of its file."""

import base64
import io
import re
import reprlib
import zlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from hybridrl.data.errors import DataError, column_error, file_of, first_line
from hybridrl.data.messages import IMAGE
from hybridrl.data.spool import Place, Spool
from hybridrl.errors import import_extra

MAX_IMAGES = 64
MAX_IMAGE_BYTES = 64 * 2**20
MAX_IMAGE_PIXELS = 64 * 2**20
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow hands some others to outside programs.

_ORIENTATION = 0x0112  # EXIF's tag.
_IMAGE_FILE = re.compile(r"(?i)data:|[^<\n]*\.(png|jpe?g|webp|gif|bmp|tiff?)$")
_SIZE_KEYS = {"min_pixels", "max_pixels", "resized_height", "resized_width"}


class RowImage(NamedTuple):
    source: bytes | Path
    size: tuple[int, int]  # Width and height.
    checksum: int


def open_image(data: bytes) -> Any:
    """Only the header is read."""
    import_extra("PIL", "vision")
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is not a {', '.join(FORMATS[:-1])} or {FORMATS[-1]} file.") from None
    except Image.DecompressionBombError:
        image = None
    if image is None or image.width * image.height > MAX_IMAGE_PIXELS:
        raise ValueError(f"an image may have {MAX_IMAGE_PIXELS:,} pixels.")
    return image


def decode_image(data: bytes) -> Any:
    """Upright, if the camera noted that it was turned."""
    image = open_image(data)
    from PIL import ImageOps

    return _on_white(ImageOps.exif_transpose(image))


def _on_white(image: Any) -> Any:
    """Processors and servers each have their own way with transparency."""
    if not image.has_transparency_data:
        return image
    from PIL import Image

    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def upright_size(data: bytes) -> tuple[int, int]:
    """That of `decode_image`."""
    image = open_image(data)
    return image.size[::-1] if _orientation(image, data) in (5, 6, 7, 8) else image.size


def _orientation(image: Any, data: bytes) -> int:
    # Pillow decodes a whole PNG to look for a note behind its pixels.
    if image.format == "PNG" and not any(mark in data for mark in (b"eXIf", b"type exif", b"adobe.xmp")):
        return 1
    return image.getexif().get(_ORIENTATION, 1)


@lru_cache(maxsize=16)  # A group's requests follow one another.
def data_url(data: bytes) -> str:
    """Upright and without transparency, as the trainer's processor sees it, whatever a server would make of either."""
    image = open_image(data)
    is_plain = image.mode == "RGB" and not image.has_transparency_data and image.format in ("PNG", "JPEG")
    if not is_plain or _orientation(image, data) != 1:
        data = image_file(decode_image(data))
    return f"data:{open_image(data).get_format_mimetype()};base64,{base64.b64encode(data).decode()}"


def image_file(image: Any) -> bytes:
    """From a Pillow image, or the bytes of a file. Raises ValueError or OSError for one that cannot be used."""
    if hasattr(image, "getexif"):
        _on_white(image).convert("RGB").save(file := io.BytesIO(), "PNG")
        image = file.getvalue()
    if not isinstance(image, bytes):
        raise ValueError(f"expected a Pillow image or the bytes of a file, got {reprlib.repr(image)}.")
    decode_image(_content(image))
    return image


def is_about_images(slots: list[Any], columns: Mapping[str, Any], names: Iterable[str]) -> bool:
    """Whether a row's `<image>` asks for one. In a file with nothing like a column of images it is text, as in SVG."""
    values = (value[0] if isinstance(value, list) and value else value for value in columns.values())
    return bool(slots) and (
        any(slots)
        or any(re.search("imag|img|picture|photo", name.lower()) for name in names)
        or any(isinstance(source := _source_in(x), bytes) or _IMAGE_FILE.match(str(source)[:4096]) for x in values)
    )


def read_images(slots: list[Any], listed: Any, origin: str, prompt_key: str, image_key: str) -> list[RowImage]:
    """`slots` has an entry for each placeholder of the prompt: its part, or None for one in the text."""
    listed = listed if isinstance(listed, list) else [listed] if listed else []
    open_slots = [_source_in(slot) is None for slot in slots]
    if sum(open_slots) != len(listed):
        raise column_error(
            origin,
            image_key,
            f"it has {len(listed)} images, and the prompt has {sum(open_slots)} {IMAGE} placeholders for them. "
            "data.image_key names the column.",
        )
    if len(slots) > MAX_IMAGES:
        raise column_error(origin, image_key if listed else prompt_key, f"a prompt may have {MAX_IMAGES} images.")
    images, entries = [], iter(listed)
    for number, (slot, is_open) in enumerate(zip(slots, open_slots, strict=True), 1):
        try:
            source = _resolve(next(entries) if is_open else slot, Path(file_of(origin)).expanduser().parent)
            data = _content(source)
            images.append(RowImage(source, decode_image(data).size, zlib.crc32(data)))
        except Exception as error:  # Decoders raise all kinds.
            problem = f"image {number} cannot be used: {first_line(error)}"
            raise column_error(origin, image_key if is_open else prompt_key, problem) from error
    return images


def _source_in(entry: Any) -> Any:
    """The bytes or the text in one of the dictionaries that verl, `datasets` and OpenAI's API keep an image in."""
    if not isinstance(entry, dict):
        return entry
    if isinstance(encoded := entry.get("bytes"), str) and encoded:
        return f"data:;base64,{encoded}"
    return next((_source_in(entry[k]) for k in ("bytes", "image", "path", "image_url", "url") if entry.get(k)), None)


def _resolve(entry: Any, folder: Path) -> bytes | Path:
    if isinstance(entry, dict) and (own := _SIZE_KEYS & entry.keys()):
        raise ValueError(f"it has a {min(own)} of its own. data.mm_processor_kwargs sets the size of all images.")
    source = _source_in(entry)
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str):
        raise ValueError(f"expected a path, or a dictionary with 'bytes' or 'path', got {reprlib.repr(entry)}.")
    if header := re.match(r"data:[^,]*;base64,", source):
        return base64.b64decode(source[header.end() :])
    if re.match(r"[a-zA-Z][\w+.-]*://", source := source.removeprefix("file://")):
        raise ValueError("it is a URL, and nothing is fetched for a data file. Store its bytes, or a local path.")
    places = [(base / Path(source).expanduser()).absolute() for base in (folder, Path())]
    if found := next((place for place in places if place.is_file()), None):
        return found
    raise ValueError(f"there is no file {' or '.join(dict.fromkeys(map(str, places)))}.")


def _content(source: bytes | Path) -> bytes:
    if isinstance(source, Path):
        with source.open("rb") as file:
            source = file.read(min(source.stat().st_size, MAX_IMAGE_BYTES) + 1)
    if len(source) > MAX_IMAGE_BYTES:
        raise ValueError(f"an image's file may have {MAX_IMAGE_BYTES:,} bytes.")
    return source


Shelf = tuple[Path | Place, int]  # With the checksum.


class ImageStore:
    """A data set's images, none of them in memory: those without a file of their own go into a temporary one."""

    def __init__(self) -> None:
        self._spool = Spool()

    def put(self, image: RowImage, origin: str) -> Shelf:
        place = image.source if isinstance(image.source, Path) else self._spool.put(image.source, origin)
        return place, image.checksum

    def get(self, shelf: Shelf, origin: str) -> bytes:
        place, checksum = shelf
        if not isinstance(place, Path):
            return self._spool.get(*place)
        try:
            data = _content(place)
        except (OSError, ValueError) as error:
            raise DataError(f"{origin}: {place} can no longer be read: {first_line(error)}") from error
        if zlib.crc32(data) != checksum:
            raise DataError(f"{origin}: {place} has changed since the run started.")
        return data
