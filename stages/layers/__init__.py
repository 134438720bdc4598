"""The parts of a decoder layer. Each takes the residual stream, [rows, hidden], and returns it updated."""
