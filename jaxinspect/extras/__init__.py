"""Tools beside the debugger. The core imports none of them."""
