"""Video decoding and encoding, and tracking of instances across frames."""
