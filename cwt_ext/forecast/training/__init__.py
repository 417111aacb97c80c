"""The training loop, and what spreads it over ranks and lets it resume."""
