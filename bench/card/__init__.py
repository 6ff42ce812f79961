"""`python -m bench.card`: everything that there is to check, tune and time on one card."""
