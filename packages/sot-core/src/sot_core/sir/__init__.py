"""SIR: the graph of tensor work that the tracer captures and the backends run."""
