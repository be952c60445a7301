"""The analysis of a message function, which a user writes for one edge.

`message` holds such a function and derives its tangent and its transpose. `hoisting` moves work from the
edges to the nodes. `batch` evaluates a message on many edges in XLA. `unrolling` turns it into operations on
vectors, and `stages` decides which of those a GPU kernel runs.
"""
