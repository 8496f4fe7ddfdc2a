"""A program as a readable, runnable Python module.

`lowering` turns equations into statements, nested as the user's calls were. `interfaces` works out
what those calls pass and save, `naming` finds the user's names, and `printing` writes the text.
"""

from .module import Source, python_source

__all__ = ["Source", "python_source"]
