"""A MODEL becomes an `Encoder`."""
