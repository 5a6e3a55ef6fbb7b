"""The graph that both IRs share, and what every op on it needs: promotion, scalars, source lines and checks."""
