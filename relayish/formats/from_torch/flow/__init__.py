"""Python's loops and branches in `forward`, as loops and branches of the model.

A first trace runs the code as it is. If Python needs a size or an element in some function, later
traces run that function rewritten, so that its control flow goes through `Flow`. A loop's body is
traced once, on stand-ins; the loop then runs untraced, for the example's result. What cannot be
kept is noted in `Plans`, and the trace starts again with a humbler plan for it.
"""
