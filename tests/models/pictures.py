"""Real pictures that the test packages ship, and a screenshot, each with a question about it."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = {
    "china": "Describe this picture.",
    "flower": "What is this, and what colour is it?",
    "portrait": "What is this person wearing?",
    "screenshot": "What does the error message say?",
}


def real_picture(name):
    if name == "screenshot":
        return _screenshot()
    if name == "portrait":
        import matplotlib

        file = Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")
    else:
        import sklearn

        file = Path(sklearn.__file__).parent / "datasets" / "images" / f"{name}.jpg"
    return Image.open(file).convert("RGB")


def _screenshot():
    image = Image.new("RGB", (1000, 480), "#f3f3f3")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 1000, 56), "#24466e")
    draw.text((20, 12), "Backup Manager", "white", ImageFont.load_default(28))
    draw.rectangle((120, 130, 880, 400), "white", "#999999", 2)
    draw.text((160, 170), "Error 507: The disk is full.", "#b00020", ImageFont.load_default(40))
    draw.text((160, 245), "Free 12 GB and try again.", "black", ImageFont.load_default(28))
    draw.rounded_rectangle((700, 325, 850, 380), 8, "#24466e")
    draw.text((740, 336), "Retry", "white", ImageFont.load_default(28))
    return image
