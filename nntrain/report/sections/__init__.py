"""The sections of the page. Each `build_*_section` function returns None if its section does not apply."""
