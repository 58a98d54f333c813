"""The student, its teacher, and their health."""
