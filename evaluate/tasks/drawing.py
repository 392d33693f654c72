"""What the tasks' pictures are drawn with."""

from PIL import Image, ImageDraw, ImageFont

RIGHT, WRONG, TRUTH = (0, 158, 115), (213, 94, 0), (0, 114, 255)
"""Told apart with any colour vision."""


def label(image: Image.Image, centre: tuple[float, float], text: str, ground: tuple[int, int, int] = (0, 0, 0)) -> None:
    """White text on a plate, which is moved inside the image if need be."""
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(max(20, max(image.size) // 28))
    left, top, right, bottom = draw.textbbox((0, 0), text, font, anchor="mm")
    x = min(max(centre[0], 4 - left), image.width - right - 4)
    y = min(max(centre[1], 4 - top), image.height - bottom - 4)
    draw.rectangle((x + left - 4, y + top - 4, x + right + 4, y + bottom + 4), ground)
    draw.text((x, y), text, "white", font, anchor="mm")
