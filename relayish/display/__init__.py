"""How values, programs and functions look: on a terminal, as a drawing and in a notebook."""
