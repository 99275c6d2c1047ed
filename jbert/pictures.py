"""A Matplotlib figure that a notebook shows whether or not pyplot has been used."""

import io

from matplotlib.figure import Figure


class Picture(Figure):
    """A `Figure` that a notebook shows as a PNG image."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()
