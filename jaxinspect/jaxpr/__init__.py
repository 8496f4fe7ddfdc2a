"""Reading, rewriting, interpreting and analysing jaxprs.

What is known about the primitives that hold jaxprs comes from one table, in `model.primitives`.

    bodies       The jaxprs inside an equation, and how they are connected to it
    paths        The path to a nested equation
    rewriter     A copy of a jaxpr with equations replaced, made without tracing
    interpreter  Evaluation under a trace, with a rule for each equation
    dataflow     Forward and backward analysis
"""
