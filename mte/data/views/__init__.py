"""Turns images into views: crops in the workers, and all the rest on the device."""
