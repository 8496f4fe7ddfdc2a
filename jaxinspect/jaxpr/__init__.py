"""Reading, rewriting and interpreting jaxprs."""
