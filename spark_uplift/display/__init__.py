"""Text, pictures and reports."""
