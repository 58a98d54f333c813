"""Sources, decoding, sampling and views."""
