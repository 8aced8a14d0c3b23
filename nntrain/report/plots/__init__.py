"""Functions that plot arrays on Matplotlib axes, in the style that the `style` module defines."""
