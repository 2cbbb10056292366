"""Tables read off fits: curves, cut-offs, effects, differences and sensitivity."""
