"""The tasks of VATT, MERLOT and RESERVE."""
