"""The Executable: its layout, how it is written, and the C that runs it."""
