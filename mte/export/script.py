"""The script that an exported classifier is given. It reads a file as `decode` does, or raises."""

# The size to which an image of `rows` and `columns` is resized, as (width, height).
FRAMINGS = {
    "whole": "size = width, height  # all of the image, stretched",
    "centre": "size = max({1}, {0} * columns // rows), max({0}, {1} * rows // columns)",
    "squash": "size = {1}, {0}",
    "border": "size = [max(1, round(n / max(rows / {0}, columns / {1}))) for n in (columns, rows)]",
}

WARNING = """
    if unfamiliar[0]:
        print(f"{path} is unfamiliar, so do not trust its class.", file=sys.stderr)"""

SCRIPT = '''\
{imports}

{load}
{constants}


def read(path):
    """The stored values, (height, width, channels). Raises for a file that it would misread."""
    with open(path, "rb") as file:
        head = file.read(132)
    if head[128:] == b"DICM":
        raise ValueError(f"{{path}} is a DICOM file. Decode it, and pass its values to `prepare`.")
    if head.startswith(b"\\x93NUMPY"):
        return bands_last(np.load(path))
    pixels, turn = read_tiff(path) if head[:2] in (b"II", b"MM") else read_picture(path, head)
    pixels = pixels.transpose(1, 0, 2) if turn in (5, 6, 7, 8) else pixels
    return pixels[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1]


def read_picture(path, head=b""):
    with open(path, "rb") as file:
        image = Image.open(file)
        image.load()  # which turns a TIFF upright
    turn = None if image.format == "TIFF" else image.getexif().get(274)
    if image.format == "PNG" and head[24] == 16 and head[25]:
        import imagecodecs  # Pillow keeps only 8 bits of these

        pixels = imagecodecs.imread(path, codec="png")
    elif image.mode in ("L", "LA", "RGB", "RGBA", "F") or image.mode[0] == "I":
        pixels = np.atleast_3d(image)
        pixels = np.uint16(pixels) if (image.format, image.mode) == ("PPM", "I") else pixels
    else:
        clear = image.mode[0] == "P" and image.has_transparency_data
        pixels = np.atleast_3d(image.convert("RGBA" if clear else "RGB"))
    return without_alpha(pixels) if pixels.shape[2] in (2, 4) else pixels, turn


def read_tiff(path):
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        series, page = tiff.series[0], tiff.pages[0]
        pages = [each for each in tiff.pages if not each.aspage().is_reduced]
        if len(pages) == 1 and (page.photometric > 2 or page.bitspersample == 1):
            return read_picture(path)
        pixels, turn, fill = series.asarray(), *map(page.tags.valueof, (274, 42113))
    usual = series.axes in ("YX", "YXS", "SYX", "CYX", "IYX", "QYX") and page.photometric <= 2
    if not usual or pixels.nbytes * 8 != len(pages) * page.size * page.bitspersample:
        raise ValueError(f"{{path}} has a mask, separate pages or an odd depth. Save it plainly.")
    pixels = pixels.transpose(1, 2, 0) if series.axes[0] in "SCI" else pixels
    pixels = bands_last(pixels) if series.axes[0] == "Q" else np.atleast_3d(pixels)
    pixels = ~pixels if page.photometric == 0 and pixels.dtype.kind == "u" else pixels
    if page.extrasamples and page.extrasamples[-1] and pixels.shape[2] != len(mean):
        if pixels.dtype != np.uint8 and not pixels[..., -1].all():
            raise ValueError(f"{{path}} marks missing data by alpha. Use a no-data value.")
        pixels = without_alpha(pixels)
    if fill is not None and pixels.dtype != np.uint8:
        fill = float(fill.replace(",", "."))  # as text, it often has too few digits
        close = 0.12 if abs(fill) > 3e38 else 5e-7 * (pixels.dtype.kind == "f")
        pixels = np.ma.masked_array(pixels, np.isclose(np.float64(pixels), fill, close, 0))
    return pixels, turn


def bands_last(array):
    first, middle, last = np.atleast_3d(array).shape
    if array.ndim == 2 or last == len(mean) != first or last < min(first, middle):
        return np.atleast_3d(array)
    if first < min(middle, last) and last > 4:
        return array.transpose(1, 2, 0)
    raise ValueError(f"An array of shape {{array.shape}} is not clearly one image.")


def without_alpha(pixels):
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if pixels.shape[2] == len(mean):
        return pixels
    if colour.min() != colour.max() or alpha.min() == alpha.max():
        return colour
    white = np.iinfo(pixels.dtype).max  # the drawing is in alpha, on a contrasting ground
    ground = white * (colour.max() < white / 2)
    return (ground + (np.float64(colour) - ground) * alpha / white).round().astype(pixels.dtype)


def scale(pixels):
    """Floats in 0 to 1, with missing values at the mean. Plain 8-bit values stay as they are."""
    kind, masked, pixels = pixels.dtype, np.ma.getmaskarray(pixels), np.asarray(pixels)
    if (pixels.shape[2], len(mean)) == (3, 1):
        pixels, masked = pixels @ [[0.299], [0.587], [0.114]], masked.any(2, keepdims=True)
        pixels = (pixels if kind.kind == "f" else pixels.round()).astype(kind)
    if pixels.shape[2] not in (1, len(mean)) or (pixels.shape[2] == 1 and len(mean) not in (1, 3)):
        raise ValueError(f"The image has {{pixels.shape[2]}} channels, and not {{len(mean)}}.")
    pixels = np.broadcast_to(pixels, (*pixels.shape[:2], len(mean)))
    if kind == np.uint8 and low is None and np.isnan(nodata):
        return pixels
    wide = kind.kind != "f" and kind.itemsize > 2  # such types only hold smaller ones
    limits = None if kind.kind == "f" else np.iinfo(np.uint8 if wide else kind)
    black, white = (limits.min, limits.max) if limits else (0, 1)
    black, white = (black, white) if low is None else (low, high)
    missing = masked | ~np.isfinite(pixels) | (np.float32(pixels) == nodata)
    shares = (np.float64(pixels) - black) / (white - black)
    if (seen := shares[~missing]).size:
        if low is None:
            ruined = np.mean(abs(seen - 0.5) > 0.6) > 0.25 or (wide and abs(seen - 0.5).max() > 0.5)
            ruined |= kind.name[-5:] == "int16" and not full_range and 0 < np.ptp(seen) < 0.1
        else:
            ruined = not window and np.median(seen) > 3
            ruined |= kind == np.uint8 and np.all(255 - low < 0.1 * (high - low))
        if ruined:
            raise ValueError(f"The model's range leaves these {{kind}} values flat or clipped.")
    return np.float32(np.where(missing, mean, shares.clip(0, 1)))


def prepare(pixels):
    """The model's input, (1, channels, height, width)."""
    pixels, (rows, columns) = scale(pixels), pixels.shape[:2]
    if (rows, columns) != (height, width):
        {framing}
        bands = [Image.fromarray(band) for band in pixels.transpose(2, 0, 1)]
        pixels = np.dstack([band.resize(size, Image.Resampling.{filter}) for band in bands])
        top, left = (max(0, round(spare / 2)) for spare in (size[1] - height, size[0] - width))
        pixels = pixels[top : top + height, left : left + width]
    pixels = pixels / 255 if pixels.dtype == np.uint8 else pixels.clip(0, 1)
    gaps = np.subtract((height, width), pixels.shape[:2])
    pixels = np.pad((pixels - mean) / std, [*zip(gaps // 2, gaps - gaps // 2), (0, 0)])
    return np.float32(pixels).transpose(2, 0, 1)[None]


def classify(path):
    images = prepare(read(path))
    {run}
    return classes[int(logits.argmax())]


if __name__ == "__main__":  # python classify.py IMAGE...
    for path in sys.argv[1:]:
        print(path, classify(path))'''
