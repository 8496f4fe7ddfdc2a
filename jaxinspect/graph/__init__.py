"""From jaxprs to the plain model."""
