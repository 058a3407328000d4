"""Identifies a file's format by its first bytes."""

import re

HEADER_BYTES = 256
CAMERA_RAW = "camera RAW"
# The first match decides. The names of the formats that Pillow reads are Pillow's.
SUPPORTED = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n(?!....CgBI)",
    "BMP": rb"BM.{13}\0\0\0",
    "GIF": rb"GIF8[79]a",
    "PPM": rb"P[1-6fy]\s",
    "WEBP": rb"RIFF....WEBP",
    "TIFF": rb"(II[*+]\0|MM\0[*+])(?!....CR\x02)",
    "JPEG2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "AVIF": rb"....ftyp(....){0,8}avi[fs]",
    "HEIC": rb"....ftyp(he[iv][cxms]|m[is]f1)",
}
UNSUPPORTED = {
    CAMERA_RAW: rb"II\*\0....CR\x02|....ftypcrx |II....HEAPCCDR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD-RAW|\0MRM|FOVb",
    "CgBI (Apple's variant of PNG)": rb"\x89PNG\r\n\x1a\n",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG XR": rb"II\xbc",
    "Photoshop": rb"8BPS",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "DICOM": rb".{128}DICM",
    "FITS": rb"SIMPLE  =",
    "ICO": rb"\0\0\x01\0",
    "PDF": rb"%PDF-",
    "PostScript": rb"%!PS",
    "HTML": rb"(?i)\s*<(!doctype html|html)",
    "SVG": rb"\s*(<.*)?<svg",
}
_PATTERNS = {name: re.compile(pattern, re.DOTALL) for name, pattern in (SUPPORTED | UNSUPPORTED).items()}


def identify(header: bytes) -> str | None:
    """Returns the name of the format, or None if it is unknown."""
    return next((name for name, pattern in _PATTERNS.items() if pattern.match(header)), None)
