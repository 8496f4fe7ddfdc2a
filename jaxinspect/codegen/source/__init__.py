"""A program as a readable, runnable Python module.

`lowering` turns equations into statements, nested as the user's calls were. `interfaces` works out
what those calls pass and save, `naming` finds the user's names, and `printing` writes the text.
"""

from .module import GeneratedModule, python_source

__all__ = ["GeneratedModule", "python_source"]
